"""A kernel as a C function, which each of its threads runs on a stack of its own."""

import re
from collections import Counter

import cula_core.simulator.instructions  # noqa: F401
from cula_core.simulator.in_flight import Watch
from cula_core.simulator.instruction import Instruction
from cula_core.simulator.kernel import Kernel, Step


def to_c(kernel: Kernel) -> str:
    """Registers and local memory start with every bit set, which is a NaN in each float format."""
    watch, unread = Watch(kernel), _unread_registers(kernel)
    tables = " ".join(f"sim_allow({name}, sizeof {name});" for name in kernel.tables)
    return "\n".join(
        [
            '#include "simulator.h"',
            *kernel.tables.values(),
            f"void prepare(void) {{ {tables} }}",
            "void kernel(void) {",
            *(
                f"R{bits} r{bits}[{count + 1}]; memset(r{bits}, 255, sizeof r{bits});"
                for bits, count in kernel.registers.items()
            ),
            f"u32 carry = 0; {watch.declarations()}",
            f"_Alignas(128) u8 local[{kernel.sizes['local'] + 1}]; memset(local, 255, sizeof local);",
            f"sim_thread->local = local; sim_thread->local_size = {kernel.sizes['local']};",
            *(_step(each, watch, unread) for each in kernel.steps),
            "}",
        ]
    )


def stack_size(kernel: Kernel) -> int:
    """Unoptimised C may give each statement's temporaries their own place."""
    registers = sum(bits // 4 * count for bits, count in kernel.registers.items())
    temporaries = sum(64 + 2 * len(each.statement.text) for each in kernel.steps)
    return registers + kernel.sizes["local"] + temporaries + (96 << 10)


def _step(step: Step, watch: Watch, unread: set[str]) -> str:
    statement = step.statement
    if statement.kind == "label":
        return f"{step.names[statement.opcode].code}:;"
    instruction = Instruction(step, unread)
    code = watch.around(instruction, instruction.translate())
    if "sim_" in code:
        code = f"sim_line = {statement.line}; {code}"
    return (
        f"if ({instruction.get(statement.guard, 'pred')}) {{ {code} }}"
        if statement.guard
        else f"{{ {code} }}"
    )


def _unread_registers(kernel: Kernel) -> set[str]:
    """Those that only one instruction names. Only an atomic asks."""
    if not any(each.statement.opcode.startswith("atom") for each in kernel.steps):
        return set()
    counts = Counter(re.findall(r"[%\w$]+", " ".join(each.statement.text for each in kernel.steps)))
    return {name for name, count in counts.items() if count == 1}
