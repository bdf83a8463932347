"""The causal convolution of whole sequences: `causal_conv1d`, and that of a chunked function's q, k and v."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Final

import torch

from cula_kernels.device.math import QUAD
from cula_kernels.layer.definition import Activation
from cula_kernels.layer.excess import TERM_CHANNELS
from cula_kernels.runtime.arguments import FLOATS, LIKE_Q, Arguments, Expected, Parameters
from cula_kernels.runtime.autograd import DifferentiableEntry
from cula_kernels.runtime.convolving import ConvolutionBackwardCall, ConvolutionCall, Convolving
from cula_kernels.runtime.entry import parameters_of
from cula_kernels.runtime.halo import convolve_across_ranks
from cula_kernels.runtime.launch import OutputAndState, new_output
from cula_kernels.runtime.layer import activation_of, convolution_form
from cula_kernels.runtime.operators import Given, Interface, Result


def causal_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    chunk_indices: torch.Tensor | None = None,
    cp_context: Any = None,
) -> OutputAndState:
    """Convolve each channel with its own W weights, with the arguments of fla's function. It is differentiable.

    `backend`, `cu_seqlens_cpu` and `chunk_indices` are accepted, and not needed.

    Args:
        x: `[B, T, C]` in bf16, fp16 or fp32. C is a multiple of 4.
        weight: `[C, W]`, with W from 2 to 8. Its last column multiplies the token itself.
        bias: `[C]`; zero if absent.
        residual: Like `x`. It is added after the activation.
        initial_state: `[N, C, W]`: the inputs before each sequence, oldest first; zeros if absent.
        output_final_state: Return each sequence's last W inputs.
        activation: None, or "silu", also called "swish".
        cu_seqlens: `[N + 1]`: the bounds of sequences that are packed into a batch of one.
        cp_context: Shares the tokens out among ranks. `build_cp_context` makes it.

    Returns:
        The output, like `x`; and the final states in the dtype of `x`, or None.

    Raises:
        ArgumentError: For a wrong type, dtype, shape or device. Nothing has been launched.
    """
    values = x, weight, bias, residual, initial_state, bool(output_final_state), activation, cu_seqlens
    returned: OutputAndState = (
        _ALONE.call(*values) if cp_context is None else convolve_across_ranks(_ALONE, values, cp_context)
    )
    return returned


def convolve_qkv(
    qkv: tuple[Any, ...], weight: Any, bias: Any, bounds: Any, context: Any, *, with_excess: bool
) -> Any:
    """q, k and v, and their excess or None."""
    values = *qkv, weight, bias, None, False, bounds, with_excess
    q, k, v, _, excess = (
        QKV_CONVOLUTION.call(*values)
        if context is None
        else convolve_across_ranks(QKV_CONVOLUTION, values, context)
    )
    return q, k, v, excess if excess is None else excess.detach()


def _of_qkv(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    conv_weight: torch.Tensor | None,
    conv_bias: torch.Tensor | None,
    initial_state: torch.Tensor | None,
    output_final_state: bool,
    cu_seqlens: torch.Tensor | None,
    output_excess: bool,
) -> None:
    """The parameters of that entry. Only a rank's share of a sequence has states."""


_STATES: Final = {
    "initial_state": Expected("N, C, W", FLOATS, role="conv_state"),
    "d_final": Expected("N, C, W", FLOATS),
}
_TENSORS: Final = _STATES | {
    "x": Expected("B, T, C", FLOATS),
    "dx": Expected("B, T, C", FLOATS),
    "residual": Expected("B, T, C", FLOATS),
    "weight": Expected("C, W", FLOATS, role="conv_weight"),
    "bias": Expected("C", FLOATS, role="conv_bias"),
}
_SEEDS_OF_QKV: Final = {
    "dq": Expected("..., H, K", LIKE_Q),
    "dk": Expected("..., H, K", LIKE_Q),
    "dv": Expected("..., HV, V", LIKE_Q),
}


def _take_alone(arguments: Arguments) -> Convolving:
    arguments.take(_TENSORS)
    x, residual = arguments.tensors["x"], arguments.tensors.get("residual")
    if x.ndim != 3 or x.shape[2] % QUAD or not x.shape[2]:
        arguments.refuse(f"x has shape {list(x.shape)}; pass [B, T, C] with C a multiple of {QUAD}")
    if "conv_weight" not in arguments.tensors:
        arguments.refuse("weight is None; pass [C, W]")
    if residual is not None and residual.dtype != x.dtype:
        arguments.refuse(f"residual is {residual.dtype}, but x is {x.dtype}; convert it")
    arguments.sizes |= dict(zip("BTC", x.shape, strict=True)) | {"HV": 1}
    arguments.measure_batch("x", "B, T")
    is_linear = arguments.given["activation"] is None
    return _checked(
        arguments, None if is_linear else activation_of(arguments, "activation", ("silu", "swish"))
    )


def _take_qkv(arguments: Arguments) -> Convolving:
    arguments.take(_STATES | _SEEDS_OF_QKV)
    arguments.measure_sequences()
    return _checked(arguments, "silu")


def _checked(arguments: Arguments, activation: Activation | None) -> Convolving:
    form = convolution_form(arguments)
    assert form is not None
    arguments.check_shapes()
    return Convolving(arguments, replace(form, history=form.width), activation)


def _new_like(name: str, given: Given) -> torch.Tensor:
    return new_output(given[name])


def _new_states(leader: str, weight: str, given: Given) -> torch.Tensor:
    bounds = given["cu_seqlens"]
    sequences = given[leader].shape[0] if bounds is None else bounds.shape[0] - 1
    return given[leader].new_empty(sequences, *given[weight].shape)


def new_excess(given: Given) -> torch.Tensor:
    q: torch.Tensor = given["q"]
    return q.new_empty(*q.shape[:3], q.shape[3] // TERM_CHANNELS, dtype=torch.float32)


def _entry(
    name: str, parameters: Parameters, parts: tuple[str, ...], take: Callable[[Arguments], Convolving]
) -> DifferentiableEntry[Any]:
    """The weight follows the inputs, and the initial state is the last tensor to have a gradient."""
    names = tuple(parameters)
    differentiated = names[: names.index("initial_state") + 1]
    states = Result(partial(_new_states, parts[0], names[len(parts)]), needs=("output_final_state",))
    excess = {"d_excess": Result(new_excess, needs=("output_excess",))} if "output_excess" in names else {}
    results = {f"d{part}": Result(partial(_new_like, part)) for part in parts} | {"d_final": states} | excess
    return DifferentiableEntry(
        (name, parameters),
        Interface(tuple(results.values()), differentiated=differentiated),
        lambda arguments: ConvolutionCall(
            arguments,
            take(arguments),
            arguments.given["output_final_state"],
            arguments.given.get("output_excess", False),
        ),
        lambda arguments: ConvolutionBackwardCall(
            arguments, take(arguments), arguments.roles_of(differentiated)
        ),
        seeds=tuple(results),
    )


_ALONE: Final = _entry(
    "causal_conv1d",
    parameters_of(
        causal_conv1d,
        *(
            "x",
            "weight",
            "bias",
            "residual",
            "initial_state",
            "output_final_state",
            "activation",
            "cu_seqlens",
        ),
    ),
    ("x",),
    _take_alone,
)
QKV_CONVOLUTION: Final = _entry("layer_convolution", parameters_of(_of_qkv), ("q", "k", "v"), _take_qkv)
