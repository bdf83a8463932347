"""The smallest kernel around one call of an op: operands are parameters, and results go to memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import cute

from cula_core.dsl import raw, trace
from cula_core.dsl.inline import inline_ptx
from cula_core.spec.op import Request

# Result `i` is stored at `i * RESULT_STRIDE` bytes. The gaps keep the stores apart.
RESULT_STRIDE = 16


@dataclass(frozen=True)
class Probe:
    """A kernel whose parameters are an output address and then one scalar per register of each operand.

    `body(request, operands, out)` traces it, given the operands by name.
    """

    request: Request
    body: Callable[[Request, dict[str, Any], Any], None]

    @property
    def parameters(self) -> list[tuple[str, Any]]:
        """The operand and the DSL class of each parameter after the first."""
        slots = self.request.op.form(self.request).operands
        return [(name, slot.dtype) for name, slot in slots.items() for _ in range(slot.count or 1)]

    def operands(self, scalars: Sequence[Any]) -> dict[str, Any]:
        """Group one scalar per parameter into the op's operands."""
        remaining = iter(scalars)
        return {
            name: next(remaining) if slot.count is None else tuple(next(remaining) for _ in range(slot.count))
            for name, slot in self.request.op.form(self.request).operands.items()
        }


def call(request: Request, operands: dict[str, Any]) -> tuple[Any, ...]:
    """Call the op, and return its results as a flat tuple."""
    result = request.op(**(request.arguments | operands))
    return () if result is None else result if isinstance(result, tuple) else (result,)


def store(results: Sequence[Any], out: Any) -> None:
    """Store `results` from the address `out` on."""
    values = [cutlass.Int32(value) if isinstance(value, cutlass.Boolean) else value for value in results]
    if values:
        stored = cells(out, "global", type(values[0]), len(values))
        for i, value in enumerate(values):
            stored[i] = value


def cells(address: Any, space: str, dtype: Any, count: int) -> Any:
    """A tensor of `count` elements from `address` on, `RESULT_STRIDE` bytes apart."""
    size = dtype.width // 8
    layout = cute.make_layout(count, stride=RESULT_STRIDE // size)
    return cute.make_tensor(raw.cute_pointer(address, space, dtype, size), layout)


def once(request: Request, operands: dict[str, Any], out: Any) -> None:
    """The usual body: call the op and store what it returns."""
    store(call(request, operands), out)


def launcher(probes: Sequence[Probe]) -> tuple[Any, ...]:
    """`(jit_function, *arguments)` that launches `probes`. The name of kernel `i` ends in `_i`."""

    @cute.kernel
    def probe(index: cutlass.Constexpr, out: cutlass.Int64, scalars: tuple) -> None:  # type: ignore[type-arg]
        inline_ptx("", inout=(out, *scalars))  # 4.9 removes unused parameters, which would renumber the rest
        probes[index].body(probes[index].request, probes[index].operands(scalars), out)

    @cute.jit
    def launch(out: cutlass.Int64) -> None:
        trace.compile_serially()
        for index in cutlass.range_constexpr(len(probes)):
            # A constant argument would be folded into the kernel.
            probe(index, out, _runtime_scalars(probes[index], out)).launch(grid=(1, 1, 1), block=(128, 1, 1))

    return launch, cutlass.Int64(0)


def _runtime_scalars(probe: Probe, seed: Any) -> tuple[Any, ...]:
    """Distinct values: 4.9 merges the parameters that a launch gives the same value."""
    return tuple(
        seed > i if dtype is cutlass.Boolean else dtype(seed + 1 + i)
        for i, (_, dtype) in enumerate(probe.parameters)
    )
