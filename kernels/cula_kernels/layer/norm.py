"""The gated RMSNorm of many rows, and its gradients. With n the normalised row, and a the activation of the gate:

    y = (n weight + bias) a             dgate = dy (n weight + bias) a'
    dn = dy a weight                    dx = (dn - n mean(dn n)) / rms
    dweight = sum dy a n                dbias = sum dy a

The blocks leave their own terms of the last two sums, which `terms` adds up in a fixed order.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int32, cute

from cula_kernels.device.fakes import aligned
from cula_kernels.device.flow import fold, pick, repeat
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.math import Floats, plus, times, widen
from cula_kernels.device.overlap import take_over
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.layer.definition import activated, activation_slope
from cula_kernels.layer.rows import PIECE, NormVariant, RowGroup


def _affine(row: Floats, weights: Floats, biases: Floats) -> Floats:
    row = times(row, weights) if weights else row
    return plus(row, biases) if biases else row


class NormKernel(JitFunction):
    """`y` may be `x`."""

    def __init__(self, variant: NormVariant) -> None:
        self.variant = variant

    def fake_arguments(self) -> tuple[object, ...]:
        variant = self.variant
        rows = variant.fake_rows(variant.dtype, variant.gate_dtype, variant.dtype)
        return *rows, *variant.fake_parameters(), Float32(0), Int32(0)

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        gate: cute.Tensor | None,
        y: cute.Tensor,
        weight: cute.Tensor | None,
        bias: cute.Tensor | None,
        eps: Float32,
        slices: Int32,
        stream: CUstream,
    ) -> None:
        self.normalise((x, gate, y, weight, bias, eps, slices)).launch(
            **self.variant.launch_shape(x, slices), stream=stream
        )

    @cute.kernel
    def normalise(self, arguments: Bundle) -> None:
        take_over()
        self._run(*arguments)

    def _run(self, x: Any, gate: Any, y: Any, weight: Any, bias: Any, eps: Float32, slices: Int32) -> None:
        group = RowGroup(self.variant, x, slices)
        repeat(0, group.rounds, 1, self._rounds(group, x, gate, y, weight, bias, eps))

    def _rounds(
        self, group: RowGroup, x: Any, gate: Any, y: Any, weight: Any, bias: Any, eps: Float32
    ) -> Callable[[Int32], None]:
        """What takes one of them."""
        activation, weights, biases = self.variant.activation, group.parameter(weight), group.parameter(bias)

        def take(turn: Int32) -> None:
            tokens = group.tokens(turn)
            loaded = [(group.load(x, *each), group.load(gate, *each)) for each in tokens]
            issue_loads()
            for (place, wanted), words in zip(tokens, loaded, strict=True):
                row, gates, _ = group.normalised(*words, eps)
                row = _affine(row, weights, biases)
                row = times(row, tuple(activated(activation, g) for g in gates)) if gates else row
                group.store(y, place, row, wanted)

        return take


class NormGradientKernel(JitFunction):
    def __init__(self, variant: NormVariant) -> None:
        self.variant = variant

    def fake_arguments(self) -> tuple[object, ...]:
        variant, count, heads = self.variant, cute.sym_int(), cute.sym_int()
        dtypes = variant.weight_dtype, variant.bias_dtype
        return (
            *variant.fake_rows(*[variant.dtype, variant.gate_dtype] * 2, variant.dtype),
            *variant.fake_parameters(),
            *(aligned(dtype and Float32, count, heads, variant.size) for dtype in dtypes),
            Float32(0),
            Int32(0),
        )

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        gate: cute.Tensor | None,
        dx: cute.Tensor,
        d_gate: cute.Tensor | None,
        dy: cute.Tensor,
        weight: cute.Tensor | None,
        bias: cute.Tensor | None,
        weight_terms: cute.Tensor | None,
        bias_terms: cute.Tensor | None,
        eps: Float32,
        slices: Int32,
        stream: CUstream,
    ) -> None:
        """`RowGroup.store_terms` has the shape of the terms."""
        self.differentiate(
            (x, gate, dy), (weight, bias), (dx, d_gate), (weight_terms, bias_terms), eps, slices
        ).launch(**self.variant.launch_shape(x, slices), stream=stream)

    @cute.kernel
    def differentiate(
        self, rows: Bundle, parameters: Bundle, results: Bundle, terms: Bundle, eps: Float32, slices: Int32
    ) -> None:
        take_over()
        self._run(RowGroup(self.variant, rows[0], slices), rows, parameters, results, terms, eps)

    def _run(
        self, group: RowGroup, rows: Bundle, parameters: Bundle, results: Bundle, terms: Bundle, eps: Float32
    ) -> None:
        variant, (dx, d_gate) = self.variant, results
        weights, biases = map(group.parameter, parameters)

        def load(turn: Int32) -> Any:
            loaded = tuple(tuple(group.load(tensor, *each) for tensor in rows) for each in group.tokens(turn))
            issue_loads()
            return loaded

        def take(turn: Int32, carried: Any) -> Any:
            """The next round's loads are in flight meanwhile."""
            following, (loaded, sums) = load(turn + 1), carried
            for (place, wanted), (x, gate, dy) in zip(group.tokens(turn), loaded, strict=True):
                row, gates, factor = group.normalised(x, gate, pick(wanted, eps, 1))
                seeds = widen(dy, variant.dtype)
                if gates:
                    slopes = tuple(activation_slope(variant.activation, g) for g in gates)
                    group.store(
                        d_gate, place, times(times(seeds, slopes), _affine(row, weights, biases)), wanted
                    )
                    seeds = times(seeds, tuple(activated(variant.activation, g) for g in gates))
                sums = tuple(map(plus, sums, (times(seeds, row), seeds)))
                by_row = _affine(seeds, weights, ())
                mean = group.dot(by_row, row) * (1 / variant.size)
                group.store(
                    dx,
                    place,
                    tuple((a - b * mean) * factor for a, b in zip(by_row, row, strict=True)),
                    wanted,
                )
            return following, sums

        zeros = (Float32(0),) * (PIECE * variant.pieces)
        start = load(Int32(0)), tuple(() if each is None else zeros for each in terms)
        _, totals = fold(0, group.rounds, 1, take, start)
        for parameter, tensor, total in zip(parameters, terms, totals, strict=True):
            if tensor is not None:
                group.store_terms(parameter, tensor, total)


EXAMPLE = NormVariant(4, 128, BFloat16, "sigmoid", BFloat16, BFloat16)
"""What the targets compile: heads of 128 in bf16."""


def example() -> tuple[object, ...]:
    return NormKernel(EXAMPLE).as_target()


def gradient_example() -> tuple[object, ...]:
    return NormGradientKernel(replace(EXAMPLE, is_backward=True)).as_target()
