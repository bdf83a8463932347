"""A kernel as a C function, which each of its threads runs on a stack of its own."""

import cula_core.simulator.instructions  # noqa: F401
from cula_core.simulator.instruction import Instruction
from cula_core.simulator.ptx import Kernel


def to_c(kernel: Kernel) -> str:
    """Registers and local memory start with every bit set, which is a NaN in each float format."""
    body = [
        f"{each.names[each.text[:-1]].code}:;" if each.text.endswith(":") else Instruction(each).translate()
        for each in kernel.statements
    ]
    tables = " ".join(f"sim_allow({name}, sizeof {name});" for name in kernel.tables)
    return "\n".join(
        [
            '#include "simulator.h"',
            *kernel.tables.values(),
            f"void prepare(void) {{ {tables} }}",
            "void kernel(void) {",
            f"R32 r32[{kernel.registers[32] + 1}]; R64 r64[{kernel.registers[64] + 1}]; u32 carry = 0;",
            f"_Alignas(128) u8 local[{kernel.sizes['local'] + 1}];",
            "memset(r32, 255, sizeof r32); memset(r64, 255, sizeof r64); memset(local, 255, sizeof local);",
            f"sim_thread->local = local; sim_thread->local_size = {kernel.sizes['local']};",
            *body,
            "}",
        ]
    )


def stack_size(kernel: Kernel) -> int:
    """Unoptimised C may give each statement's temporaries their own place."""
    registers = 4 * kernel.registers[32] + 8 * kernel.registers[64]
    return registers + kernel.sizes["local"] + 64 * len(kernel.statements) + (64 << 10)
