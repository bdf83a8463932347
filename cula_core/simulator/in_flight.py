"""C that watches the registers which a wgmma or a tcgen05.ld may still write or read.

Each such instruction has a ticket, and a thread knows the latest that has `arrived`. For a register, `in_flight` holds
the ticket of its writer, and `in_use` that of the wgmma which has it as its matrix A.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from cula_core.simulator.instruction import Instruction
from cula_core.simulator.kernel import Kernel, Name

_WGMMA = "wgmma.mma_async"


class Watch:
    def __init__(self, kernel: Kernel) -> None:
        self._on_use = "sim_wgmma_early" if kernel.target.startswith("sm_90") else "sim_tcgen05_used"
        self._words = kernel.registers[32]
        steps = [each for each in kernel.steps if each.statement.opcode.startswith((_WGMMA, "tcgen05.ld"))]
        writers = list(map(Instruction, steps))
        moves = (each for each in kernel.steps if writers and each.statement.opcode.startswith("mov."))
        self._targets: dict[Name, list[Name]] = defaultdict(list)
        self._sources: dict[Name, list[Name]] = defaultdict(list)
        for move in filter(_is_move, map(Instruction, moves)):
            for source in _registers(move, 1):
                self._targets[source] += _registers(move, 0)
            for target in _registers(move, 0):
                self._sources[target] += _registers(move, 1)
        products = [each for each in writers if each.statement.opcode.startswith(_WGMMA)]
        self._accumulators = {name for each in products for name in _registers(each, 0)}
        self._operands = {name for each in products for name in _matrix_a(each)}
        self._results = _reached((name for each in writers for name in _registers(each, 0)), self._targets)
        self._marked = self._operands | {each for name in self._operands for each in self._sources[name]}

    def declarations(self) -> str:
        sizes = (max(map(self._slot, names), default=0) + 1 for names in (self._results, self._marked))
        return "u32 in_flight[{}] = {{0}}, in_use[{}] = {{0}};".format(*sizes)

    def around(self, instruction: Instruction, code: str) -> str:
        """`code` is the instruction's translation."""
        if not self._results:
            return code
        if _is_move(instruction):
            return self._passing_on(instruction) + code
        before = [*map(self._reading, dict.fromkeys(instruction.read))]
        before += map(self._writing, dict.fromkeys(instruction.written))
        if instruction.statement.opcode.startswith(_WGMMA):
            marked = (each for name in _matrix_a(instruction) for each in (name, *self._sources[name]))
            code += "".join(f"in_use[{self._slot(each)}] = sim_thread->issued;" for each in marked)
        return "".join(before) + code

    def _slot(self, name: Name) -> int:
        return name.index + (self._words if name.bits == 64 else 0)

    def _reading(self, name: Name) -> str:
        return _if_pending(f"in_flight[{self._slot(name)}]", self._on_use) if name in self._results else ""

    def _writing(self, name: Name) -> str:
        flight, use = f"in_flight[{self._slot(name)}]", f"in_use[{self._slot(name)}]"
        steps = (
            (self._accumulators, _if_pending(flight, "sim_wgmma_overwritten")),
            (self._results, f"{flight} = 0;"),
            (self._operands, _if_pending(use, "sim_wgmma_overwritten")),
            (self._marked, f"{use} = 0;"),
        )
        return "".join(code for names, code in steps if name in names)

    def _passing_on(self, move: Instruction) -> str:
        """A move is no use of a result, since the assembler gives both sides one place.

        It does overwrite a matrix A, unless it brings again what it brought for that wgmma.
        """
        targets, sources = _registers(move, 0), _registers(move, 1)
        tickets = [f"in_flight[{self._slot(each)}]" for each in sources if each in self._results]
        code = "u32 latest = 0;" + "".join(f"if ({each} > latest) latest = {each};" for each in tickets)
        code = code if self._results.intersection(targets) else ""
        for target in targets:
            use = f"in_use[{self._slot(target)}]"
            if target in self._results:
                code += f"in_flight[{self._slot(target)}] = latest;"
            if target in self._operands:
                differs = [f"in_use[{self._slot(each)}] != {use}" for each in sources]
                if len(targets) == len(sources):
                    differs.append(f"{target.code}.u32 != {sources[0].code}.u32")
                code += f"if ({' || '.join(differs)}) {{ {_if_pending(use, 'sim_wgmma_overwritten')} }}"
            elif target in self._marked:
                code += f"{use} = 0;"
        return code


def _if_pending(ticket: str, function: str) -> str:
    return f"if ({ticket} > sim_thread->arrived) {function}({ticket});"


def _registers(instruction: Instruction, operand: int) -> list[Name]:
    names = map(instruction.names.get, instruction.vector(operand))
    return [each for each in names if each and each.bits in (32, 64)]


def _matrix_a(product: Instruction) -> list[Name]:
    return _registers(product, 1) if product.operands[1].startswith("{") else []


def _is_move(instruction: Instruction) -> bool:
    """Between registers alone, which it may pack into one or take apart."""
    if not instruction.statement.opcode.startswith("mov."):
        return False
    return bool(_registers(instruction, 0)) and len(_registers(instruction, 1)) == len(instruction.vector(1))


def _reached(starts: Iterable[Name], edges: Mapping[Name, list[Name]]) -> set[Name]:
    found, pending = set[Name](), list(starts)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += edges.get(name, ())
    return found
