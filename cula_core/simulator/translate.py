"""A kernel as a C function, which each of its threads runs on a stack of its own."""

from collections import defaultdict

import cula_core.simulator.instructions  # noqa: F401
from cula_core.simulator.instruction import Instruction
from cula_core.simulator.kernel import Kernel, Name, Step


def to_c(kernel: Kernel) -> str:
    """Registers and local memory start with every bit set, which is a NaN in each float format."""
    results = _asynchronous_results(kernel)
    on_use = "sim_wgmma_early" if kernel.target.startswith("sm_90") else "sim_tcgen05_used"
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
            f"u32 carry = 0, in_flight[{max((each.index for each in results), default=0) + 1}] = {{0}};",
            f"_Alignas(128) u8 local[{kernel.sizes['local'] + 1}]; memset(local, 255, sizeof local);",
            f"sim_thread->local = local; sim_thread->local_size = {kernel.sizes['local']};",
            *(_step(each, results, on_use) for each in kernel.steps),
            "}",
        ]
    )


def stack_size(kernel: Kernel) -> int:
    """Unoptimised C may give each statement's temporaries their own place."""
    registers = sum(bits // 4 * count for bits, count in kernel.registers.items())
    temporaries = sum(64 + 2 * len(each.statement.text) for each in kernel.steps)
    return registers + kernel.sizes["local"] + temporaries + (96 << 10)


def _step(step: Step, results: set[Name], on_use: str) -> str:
    statement = step.statement
    if statement.kind == "label":
        return f"{step.names[statement.opcode].code}:;"
    instruction = Instruction(step)
    code = instruction.translate()
    if results:
        code = _watching(instruction, results, on_use) + code
    if "sim_" in code:
        code = f"sim_line = {statement.line}; {code}"
    return (
        f"if ({instruction.get(statement.guard, 'pred')}) {{ {code} }}"
        if statement.guard
        else f"{{ {code} }}"
    )


def _is_move(instruction: Instruction) -> bool:
    """A move between 32-bit registers. The assembler gives both one place, so it reads nothing."""
    names = [instruction.names.get(each) for each in instruction.operands]
    return instruction.statement.opcode.startswith("mov.") and all(each and each.bits == 32 for each in names)


def _asynchronous_results(kernel: Kernel) -> set[Name]:
    """The registers that a wgmma or a tcgen05.ld writes, and those that they are moved to."""
    pending: list[Name] = []
    for step in kernel.steps:
        if step.statement.opcode.startswith(("wgmma.mma_async", "tcgen05.ld")):
            pending += map(step.names.__getitem__, step.statement.arguments[0].terms)
    moves = defaultdict(list)
    for instruction in filter(_is_move, map(Instruction, kernel.steps if pending else ())):
        moves[instruction.name(1)].append(instruction.name(0))
    found = set()
    while pending:
        found.add(name := pending.pop())
        pending += moves.pop(name, [])
    return found


def _watching(instruction: Instruction, results: set[Name], on_use: str) -> str:
    """C that calls `on_use` for each read of a result that is not known to have arrived."""
    read, written = (
        [f"in_flight[{each.index}]" for each in dict.fromkeys(names) if each in results]
        for names in (instruction.read, instruction.written)
    )
    if read and _is_move(instruction):
        return f"{written[0]} = {read[0]};"
    checks = (f"if ({each} > sim_thread->arrived) {on_use}({each});" for each in read)
    return "".join([*checks, *(f"{each} = 0;" for each in written)])
