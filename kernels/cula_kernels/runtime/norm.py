"""The gated RMSNorm: `rms_norm_gated`, the norm of a chunked function's output, and the launches of both."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Final

import torch

from cula_core.errors import ArgumentError
from cula_kernels.layer.definition import Activation
from cula_kernels.layer.norm import NormGradientKernel, NormKernel
from cula_kernels.layer.rows import PIECE, WIDEST_ROW, NormVariant
from cula_kernels.runtime.arguments import (
    ANY_SIZE,
    FLOATS,
    MAX_TOKENS,
    NUMERIC,
    Arguments,
    Expected,
    Parameters,
)
from cula_kernels.runtime.autograd import DifferentiableEntry
from cula_kernels.runtime.entry import parameters_of
from cula_kernels.runtime.launch import Tensors, new_output
from cula_kernels.runtime.layer import activation_of, norm_form
from cula_kernels.runtime.operators import Interface, Result
from cula_kernels.runtime.prepared import InOrder, Run
from cula_kernels.runtime.recurrent import aligning, numeric_of, picker
from cula_kernels.runtime.terms import Summing

_OTHERS: Final = ("output_gate", "norm_weight", "norm_bias")
_AXES: Final = {2: "T, D", 3: "B, T, D", 4: "B, T, H, D"}


def rms_norm_gated(
    x: torch.Tensor,
    g: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    activation: str = "swish",
    residual: torch.Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`(x / rms(x) * weight + bias) * activation(g)`, with the arguments of fla's function. It is differentiable.

    Args:
        x: `[..., D]` in bf16, fp16 or fp32. D is a multiple of 8, up to 1024.
        g: The gate, shaped like `x`.
        weight: `[D]`; one if None.
        bias: `[D]`; zero if None.
        activation: "sigmoid", or "silu", also called "swish".
        residual: Added to `x` first, in fp32.
        prenorm: Also return that sum, in the dtype of `residual`.
        residual_in_fp32: With no `residual`, return the second result in fp32.
        eps: Added to the mean square.

    Raises:
        ArgumentError: For a wrong type, dtype, shape or device. Nothing has been launched.
    """
    total = x if residual is None else x.float() + residual
    if isinstance(x, torch.Tensor) and isinstance(g, torch.Tensor) and x.ndim not in (0, *_AXES):
        rows = (each.reshape(-1, each.shape[-1]) for each in (total, g))
        y = _ALONE.call(*rows, weight, bias, activation, eps).view(x.shape)
    else:
        y = _ALONE.call(total, g, weight, bias, activation, eps)
    if residual is not None:
        y, total = y.to(x.dtype), total.to(residual.dtype)
    return (y, total.float() if residual_in_fp32 and residual is None else total) if prenorm else y


def normalise_output(
    v: torch.Tensor,
    output_gate: torch.Tensor | None,
    norm_weight: torch.Tensor | None,
    norm_eps: float,
    gate_activation: str,
) -> torch.Tensor:
    """`v` is the output of a recurrence."""
    y: torch.Tensor = OUTPUT_NORM.call(v, output_gate, norm_weight, norm_eps, gate_activation)
    return y


class Norming:
    """What the launches of one norm share. The arguments have been checked, and `leader` is the role of the rows."""

    def __init__(self, arguments: Arguments, leader: str, activation: Activation, eps: float) -> None:
        x, tensors = arguments.tensors[leader], arguments.tensors
        gate, weight, bias = (numeric_of(tensors.get(role)) for role in _OTHERS)
        self.variant = NormVariant(
            x.ndim, x.shape[-1], NUMERIC[x.dtype], activation, gate, weight, bias, is_backward="dy" in tensors
        )
        self.leader, self.card, self.eps = leader, arguments.card(leader), eps

    def slices(self, x: torch.Tensor, most_groups: int = MAX_TOKENS) -> int:
        """Enough for one round each, or as many as make that many groups. 0 if there is no row."""
        heads = x.shape[2] if x.ndim == 4 else 1
        tokens = x.numel() // x.shape[-1] // max(heads, 1)
        return int(min(-(-tokens // self.variant.step), max(most_groups // max(heads, 1), 1)))

    def wave(self, x: torch.Tensor, processors: int) -> int:
        """The slices whose blocks so many multiprocessors hold at once."""
        return self.slices(x, processors * self.variant.resident // self.variant.lanes)


class OutputNorm(Norming):
    """The last launch of a whole layer. It normalises an output of that `dtype`."""

    def __init__(self, arguments: Arguments, activation: Activation, dtype: torch.dtype) -> None:
        super().__init__(arguments, "v", activation, arguments.given["norm_eps"])
        self.variant = replace(self.variant, dtype=NUMERIC[dtype])
        self._launch = self.card.launcher(NormKernel, self.variant)
        self._pick = picker(arguments.tensors, _OTHERS, aligning(arguments, _OTHERS))

    def arguments(self, tensors: InOrder, o: torch.Tensor, y: torch.Tensor) -> tuple[Any, ...]:
        """The kernel's, but for the slices. `o` is aligned, and `y` may be `o`."""
        gate, weight, bias = self._pick((*tensors, None))
        return o, gate, y, weight, bias, self.eps

    def start(self, arguments: tuple[Any, ...]) -> None:
        if slices := self.slices(arguments[0]):
            self._launch(*arguments, slices)


class _ForwardCall:
    def __init__(self, arguments: Arguments, norm: Norming) -> None:
        self._norm, roles = norm, (norm.leader, *_OTHERS)
        self._launch = norm.card.launcher(NormKernel, norm.variant)
        self._pick = picker(arguments.tensors, roles, aligning(arguments, roles))

    def fill(self, tensors: Tensors) -> Run:
        return partial(self._run, self._norm.slices(_counted(tensors[self._norm.leader])))

    def _run(self, slices: int, tensors: InOrder) -> torch.Tensor:
        x, gate, weight, bias = self._pick((*tensors, None))
        y = new_output(x)
        if slices:
            self._launch(x, gate, y, weight, bias, self._norm.eps, slices)
        return y


class _BackwardCall:
    """One wave of blocks takes all the rows, so that the parameters have few terms."""

    def __init__(self, arguments: Arguments, norm: Norming) -> None:
        self._norm, roles = norm, ("dy", norm.leader, *_OTHERS)
        dtypes = [arguments.tensors[role].dtype for role in _OTHERS[1:] if role in arguments.tensors]
        self._sums = Summing(norm.card, *dtypes) if dtypes else None
        self._count = 4 if "bias" in arguments.given else 3
        self._launch = norm.card.launcher(NormGradientKernel, norm.variant)
        self._pick = picker(arguments.tensors, roles, aligning(arguments, roles))

    def fill(self, tensors: Tensors) -> Run:
        """`RowGroup.store_terms` has the shape of the terms."""
        norm, dy, weight = self._norm, tensors["dy"], tensors.get("norm_weight")
        slices, heads, size = (
            norm.wave(dy, norm.card.processors),
            dy.shape[2] if dy.ndim == 4 else 1,
            dy.shape[-1],
        )
        if weight is not None and len(weight) > size:
            return partial(self._run, slices, (slices, heads, size))
        return partial(self._run, slices, (-(-slices * heads // norm.variant.groups), 1, size))

    def _run(self, slices: int, shape: tuple[int, ...], tensors: InOrder) -> tuple[torch.Tensor | None, ...]:
        dy, x, gate, *parameters = self._pick((*tensors, None))
        results = new_output(x), None if gate is None else new_output(gate)
        terms = [None if each is None else x.new_empty(shape, dtype=torch.float32) for each in parameters]
        if slices:
            self._launch(x, gate, *results, dy, *parameters, *terms, self._norm.eps, slices)
        sums = [None if each is None else each.new_empty(each.shape) for each in parameters]
        if self._sums:
            self._sums.into(
                (total[None], each.view(-1, 1, len(total)))
                for total, each in zip(sums, terms, strict=True)
                if total is not None and each is not None
            )
        return (*results, *sums)[: self._count]


def _counted(x: torch.Tensor) -> torch.Tensor:
    if (rows := x.numel() // x.shape[-1]) > MAX_TOKENS:
        raise ArgumentError(
            f"rms_norm_gated: x has {rows} rows, but the limit is {MAX_TOKENS}; split the call"
        )
    return x


def _take_alone(arguments: Arguments) -> Norming:
    x = arguments.given["x"]
    axes = _AXES.get(getattr(x, "ndim", 0), "T, D")
    arguments.take(
        {
            "x": Expected(axes, FLOATS),
            "g": Expected(axes, FLOATS, role="output_gate"),
            "weight": Expected("D", FLOATS, role="norm_weight"),
            "bias": Expected("D", FLOATS, role="norm_bias"),
            "dy": Expected(axes, FLOATS),
        }
    )
    if not x.ndim or x.shape[-1] % PIECE or not 0 < x.shape[-1] <= WIDEST_ROW:
        arguments.refuse(
            f"x has shape {list(x.shape)}; pass [..., D] with D a multiple of {PIECE}, up to {WIDEST_ROW}"
        )
    arguments.sizes |= dict(zip(axes.split(", "), x.shape, strict=True))
    arguments.free |= dict.fromkeys(axes.split(", ")[:-1], ANY_SIZE)
    arguments.check_shapes()
    if (eps := arguments.real("eps")) is None:
        arguments.refuse("eps is None; pass a Python float")
    return Norming(arguments, "x", activation_of(arguments, "activation"), eps)


def _take_output(arguments: Arguments) -> Norming:
    rows = Expected("B, T, HV, V", FLOATS)
    arguments.take({"v": rows, "output_gate": rows, "dy": rows, "norm_weight": Expected("V", FLOATS)})
    batch, length, heads, values = arguments.tensors["v"].shape
    arguments.sizes |= {"B": batch, "T": length, "HV": heads, "V": values, "HV * V": heads * values}
    arguments.free |= dict.fromkeys("BT", ANY_SIZE)
    form = norm_form(arguments)
    assert form is not None
    arguments.check_shapes()
    return Norming(arguments, "v", form.activation, arguments.given["norm_eps"])


def _entry(
    name: str, parameters: Parameters, take: Callable[[Arguments], Norming]
) -> DifferentiableEntry[Any]:
    """All but the last two parameters are tensors, and the first has the rows."""
    tensors = tuple(parameters)[:-2]
    return DifferentiableEntry(
        (name, parameters),
        Interface((Result(lambda given: new_output(given[tensors[0]])),), differentiated=tensors),
        lambda arguments: _ForwardCall(arguments, take(arguments)),
        lambda arguments: _BackwardCall(arguments, take(arguments)),
        seeds=("dy",),
    )


_ALONE: Final = _entry(
    "rms_norm_gated",
    parameters_of(rms_norm_gated, "x", "g", "weight", "bias", "activation", "eps"),
    _take_alone,
)
OUTPUT_NORM: Final = _entry("layer_norm", parameters_of(normalise_output), _take_output)
