"""An op among other code: in a loop that carries its operands, in a branch, and with one value in two places.

These are where a compiler gives a result the register of an operand, which straight code never shows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import cute

from cula_core.binary import probe
from cula_core.dsl import raw
from cula_core.dsl.inline import inline_ptx
from cula_core.spec import Form, Slot
from cula_core.spec.op import Request


def turns(out: Any) -> Any:
    """A kernel's number of turns comes from its output address, where no compiler can know it."""
    return (out >> 29) - 1


@dataclass(frozen=True)
class Context:
    """How an op's results become its next operands.

    Operand register `i` gets result `fed[i]` if there is one, and else the kernel's parameter `parameters[i]`.
    """

    name: str
    loops: bool
    parameters: tuple[int, ...]
    fed: dict[int, int]

    def start(self, form: Form, scalars: Sequence[Any], zero: Callable[[Any], Any]) -> list[Any]:
        """The results before the first turn: each is the operand that it will replace."""
        replaced = {result: scalars[self.parameters[i]] for i, result in self.fed.items()}
        return [replaced.get(k, zero(slot.dtype)) for k, slot in enumerate(_registers([form.result]))]

    def operands(self, scalars: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """The operand registers of the turn that follows `results`."""
        return [results[self.fed[i]] if i in self.fed else scalars[p] for i, p in enumerate(self.parameters)]

    def trace(self, request: Request, operands: dict[str, Any], out: Any) -> None:
        """The body of this context's kernel."""
        form = request.op.form(request)
        scalars = [x for each in operands.values() for x in (each if isinstance(each, tuple) else (each,))]

        def turn(results: tuple[Any, ...]) -> tuple[Any, ...]:
            registers = _typed(self.operands(scalars, results), list(form.operands.values()))
            results = probe.call(request, form.deal(registers))
            # Left in the open, a recurrence such as x = max(x, y) would be solved by the compiler.
            hidden = self.loops and form.effect == "pure" and len(results) == 1
            return inline_ptx("", inout=results) if hidden else results

        start = _typed(self.start(form, scalars, lambda dtype: dtype(0)), [form.result])
        probe.store((_loop if self.loops else _branch)(turn, start, cutlass.Int32(turns(out))), out)


def contexts(form: Form) -> Iterator[Context]:
    """The contexts that differ for `form`. Addresses and operands with few allowed values are left alone.

    A form with no result has nothing for a loop to carry.
    """
    slots, results = _registers(list(form.operands.values())), _registers([form.result])
    own = tuple(range(len(slots)))
    free: dict[int, list[int]] = {}
    for i, slot in enumerate(slots):
        if slot.space is None and slot.allowed is None:
            free.setdefault(slot.dtype.width, []).append(i)
    width = results[0].dtype.width if results else 0
    takers = free.get(width, [])
    if results:
        yield Context("in a loop", True, own, dict(zip(takers, range(len(results)), strict=False)))
    if takers or not results:
        backwards = zip(takers[::-1], range(len(results)), strict=False)
        yield Context("in a branch", False, own, dict(backwards))
    if any(len(alike) > 1 for alike in free.values()):
        first = {i: alike[0] for alike in free.values() for i in alike}
        parameters = tuple(first.get(i, i) for i in own)
        yield Context("with one value in two places", bool(results), parameters, dict.fromkeys(takers, 0))


def _registers(slots: Sequence[Slot | None]) -> list[Slot]:
    return [slot for slot in slots if slot for _ in range(slot.count or 1)]


def _typed(values: Sequence[Any], slots: Sequence[Slot | None]) -> tuple[Any, ...]:
    return tuple(raw.reinterpret(x, slot.dtype) for x, slot in zip(values, _registers(slots), strict=True))


@cute.jit
def _loop(turn: Any, results: Any, count: Any) -> Any:
    for _ in cutlass.range(count, unroll=1):
        results = turn(results)
    return results


@cute.jit
def _branch(turn: Any, results: Any, count: Any) -> Any:
    if count != 0:
        results = turn(results)
    return results
