"""From torch tensors to a launch of the decode kernel or of the fused one, in as little host time as can be."""

from collections.abc import Hashable
from typing import Any, Final

import torch

from cula_core import fingerprint
from cula_kernels.recurrent.decode import DecodeKernel
from cula_kernels.recurrent.fused import Activation, ConvolutionForm, FusedDecodeKernel, NormForm
from cula_kernels.runtime.arguments import MAX_STATES, NUMERIC, Arguments
from cula_kernels.runtime.launch import Launch, card_at, card_of, mark_written, new_output, without_keywords
from cula_kernels.runtime.recurrent import Describe, Given, TokenCall, numeric_of

shortcuts: dict[Hashable, tuple[Launch, int, float, bool]] = {}
"""For the few facts that tell one model's decode calls from another's: the latest aligned kernel, the largest batch
that it takes, its default scale, and whether that call's parameters had to be flattened."""

_increment_versions = torch._C._increment_version
"""What `mark_written` comes down to, in half the time."""

_MISMATCHES = (AttributeError, TypeError, ValueError, BufferError, RuntimeError, LookupError, OverflowError)
"""What a missing shortcut or a wrong argument raises: in Python, in TVM-FFI, or as torch hands a tensor over."""

NO_LAYER: Final = (None,) * 7
"""The `layer` of a function that has no fused step."""

_LAYER: Final = ("conv_state", "conv_weight", "conv_bias", "output_gate", "norm_weight")
_ACTIVATIONS: Final[dict[str, Activation]] = {"sigmoid": "sigmoid", "silu": "silu", "swish": "silu"}
_WIDEST_CONVOLUTION: Final = 8


def run_decode(
    function: str,
    describe: Describe,
    flags: Hashable,
    tensors: tuple[Any, ...],
    scale: Any,
    constant: Any,
    null_slot: Any,
    layer: tuple[Any, ...],
) -> torch.Tensor:
    """`tensors` and `layer` are unpacked below. What a recurrence or a call lacks is None.

    A call like an earlier one takes a shortcut to that kernel, whose TVM-FFI entry checks every shape, dtype, stride,
    alignment and device in C before it launches. A call that fails there, or has no shortcut, is checked in Python.
    That names the fault, or finds that the call needs another kernel, or meets the same error again and raises it.
    """
    q, k, v, g, beta, state, indices, rates, dt_bias, out = tensors
    conv_state, conv_weight, conv_bias, gate, norm_weight, eps, activation = layer
    like = None
    try:
        if (index := state.get_device()) >= 0:
            down, across, heads, key_size = q.shape
            _, value_heads, value_size, _ = state.shape
            fused = not (conv_state is conv_weight is conv_bias is gate is norm_weight is None)
            # fmt: off
            like = (
                describe, flags, fingerprint(card_at(index).arch),
                heads, value_heads, key_size, value_size, q.dtype, state.dtype, state.stride(3),
                rates is None, dt_bias is None, constant is None, null_slot is None,
                fused and (
                    conv_state is None, conv_weight is None, conv_bias is None, gate is None, norm_weight is None,
                    activation,
                ),
            )
            launch, most, factor, flattens = shortcuts[like]
            if (across == 1 or down == 1) and 0 < down * across == indices.numel() <= most:
                o = new_output(v) if out is None else out
                factor, number = factor if scale is None else scale, 0.0 if constant is None else constant
                by_head, biases = (_flat(rates), _flat(dt_bias)) if flattens else (rates, dt_bias)
                if fused:
                    launch(
                        q, k, v, g, beta, state, indices, by_head, biases, o, factor, number, null_slot,
                        conv_state, conv_weight, conv_bias, gate, norm_weight, eps,
                    )
                else:
                    launch(q, k, v, g, beta, state, indices, by_head, biases, o, factor, number, null_slot)
                written = (state,) if out is None else (state, out)
                _increment_versions(written if conv_state is None else (*written, conv_state))
                return o
            # fmt: on
    except _MISMATCHES:
        pass  # Nothing was launched.
    required = {"q": q, "k": k, "v": v, "state": state, "indices": indices}
    optional = {"out": out, **dict(zip(_LAYER, layer, strict=False))}
    given = Given(function, required, optional, {"scale": scale, "null_slot": null_slot, "norm_eps": eps})
    return _decode_checked(describe(given, flags, g, beta, rates, dt_bias, constant), activation, like)


def _decode_checked(call: TokenCall, activation: Any, like: Hashable | None) -> torch.Tensor:
    arguments, tensors = call.arguments, call.arguments.tensors
    flattens = any(each is not None and each.ndim != 1 for each in call.parameters())
    arguments.check_decode()
    convolution, norm = _convolution_form(arguments), _norm_form(arguments, activation)
    arguments.check_devices("state")
    pool, indices = tensors["state"], tensors["indices"]
    o, variant = call.output(), call.variant()
    if len(indices) == 0:
        return o
    values = (*call.tokens(), pool, indices, *call.parameters(), o, *call.numbers(), call.null_slot())
    if convolution or norm:
        eps: Any = arguments.numbers["norm_eps"]
        launch = card_of(pool).launcher(FusedDecodeKernel, variant, convolution, norm)
        launch(*values, *map(tensors.get, _LAYER), float(eps or 0))
    else:
        launch = card_of(pool).launcher(DecodeKernel, variant)
        launch(*values)
    if variant.aligned and variant.pool.layout != "strided" and like is not None:
        most = MAX_STATES // variant.value_heads
        shortcuts[like] = without_keywords(launch), most, variant.key_size**-0.5, flattens
    mark_written(pool, tensors.get("out"), tensors.get("conv_state"))
    return o


def _convolution_form(arguments: Arguments) -> ConvolutionForm | None:
    state, weight, bias = map(arguments.tensors.get, _LAYER[:3])
    if state is weight is bias is None:
        return None
    if state is None or weight is None:
        arguments.refuse(
            "the convolution needs both conv_state and conv_weight; pass both, or no conv_ argument"
        )
    if weight.ndim != 2 or not 2 <= (width := weight.shape[1]) <= _WIDEST_CONVOLUTION:
        arguments.refuse(
            f"conv_weight has shape {list(weight.shape)}; pass [C, W] with W from 2 to {_WIDEST_CONVOLUTION}, "
            "which of a Conv1d is weight[:, 0]"
        )
    q, v, pool = map(arguments.tensors.__getitem__, ("q", "v", "state"))
    channels = 2 * q.shape[2] * q.shape[3] + v.shape[2] * v.shape[3]
    if state.ndim == 3 and state.shape[2] == channels:
        arguments.refuse(
            f"conv_state has shape {list(state.shape)}, with the channels last; pass conv_state.mT"
        )
    history = "W" if state.shape[-1:] == (width,) else "W - 1"
    arguments.check_shapes(
        {"conv_state": f"slots, C, {history}", "conv_weight": "C, W", "conv_bias": "C"},
        {"slots": len(pool), "C": channels, "W": width, "W - 1": width - 1},
        "the pool and the channels of q, k and v",
    )
    return ConvolutionForm(
        width, state.shape[2], NUMERIC[state.dtype], NUMERIC[weight.dtype], numeric_of(bias)
    )


def _norm_form(arguments: Arguments, activation: Any) -> NormForm | None:
    gate, weight = map(arguments.tensors.get, _LAYER[3:])
    if gate is weight is None:
        return None
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        arguments.refuse(
            f"gate_activation is {activation!r}; pass one of {', '.join(map(repr, _ACTIVATIONS))}"
        )
    eps: Any = arguments.numbers["norm_eps"]
    if eps is None:
        arguments.refuse("norm_eps is None; pass a Python float")
    _, _, heads, size = arguments.tensors["v"].shape
    if weight is not None and weight.shape not in ((size,), (heads * size,)):
        arguments.refuse(
            f"norm_weight has shape {list(weight.shape)}; pass [V] = [{size}] or [HV * V] = [{heads * size}]"
        )
    return NormForm(
        _ACTIVATIONS[activation],
        numeric_of(gate),
        numeric_of(weight),
        size if weight is None else len(weight),
    )


def _flat(parameter: Any) -> Any:
    return None if parameter is None else parameter.flatten()
