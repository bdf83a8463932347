"""A call of one token a sequence on a pool: the decode kernel, or the fused one for a whole layer or a journal."""

from typing import Final

import torch

from cula_kernels.recurrent.decode import DecodeKernel
from cula_kernels.recurrent.fused import FusedDecodeKernel
from cula_kernels.recurrent.layer import Activation, ConvolutionForm, NormForm
from cula_kernels.recurrent.step import TokenRule
from cula_kernels.runtime.arguments import NUMERIC, Arguments
from cula_kernels.runtime.launch import Tensors, new_output
from cula_kernels.runtime.operators import OUTPUT, Interface
from cula_kernels.runtime.prepared import InOrder, Run
from cula_kernels.runtime.recurrent import PARAMETERS, TOKENS, misaligned, numeric_of, picker, variant_of

DECODE: Final = Interface((OUTPUT,), written=("out", "state", "conv_state", "journal"))

_STEP: Final = (*TOKENS, "state", "indices", *PARAMETERS, "out")
_LAYER: Final = ("conv_state", "conv_weight", "conv_bias", "output_gate", "norm_weight", "journal")
_ACTIVATIONS: Final[dict[str, Activation]] = {"sigmoid": "sigmoid", "silu": "silu", "swish": "silu"}
_WIDEST_CONVOLUTION: Final = 8


class DecodeCall:
    """`constant` is a number for the rule."""

    def __init__(self, arguments: Arguments, rule: TokenRule, constant: float = 0.0) -> None:
        q = arguments.tensors["q"]
        if q.ndim != 4 or 1 not in q.shape[:2]:
            arguments.refuse(
                f"q has shape {list(q.shape)}, but decode takes one token a sequence; "
                "pass [N, 1, H, K] or [1, N, H, K]"
            )
        arguments.measure_tokens("N, 1" if q.shape[1] == 1 else "1, N")
        arguments.count_sequences(q.shape[0] * q.shape[1])
        arguments.measure_pool()
        layer = _convolution_form(arguments), _norm_form(arguments)
        arguments.check_shapes()
        self._numbers = arguments.scale(), constant, arguments.integer("null_slot")
        self._eps, tensors = arguments.real("norm_eps") or 0.0, arguments.tensors
        card, variant = arguments.card("state"), variant_of(arguments, rule, not misaligned(tensors))
        is_fused = any(layer) or "journal" in tensors
        self._step, self._layer = picker(tensors, _STEP), picker(tensors, _LAYER) if is_fused else None
        self._launch = (
            card.launcher(FusedDecodeKernel, variant, *layer)
            if is_fused
            else card.launcher(DecodeKernel, variant)
        )

    def fill(self, tensors: Tensors) -> Run:
        return self._run if tensors["indices"].shape[0] else self._skip

    def _run(self, tensors: InOrder) -> torch.Tensor:
        tensors += (None,)
        q, k, v, g, beta, pool, indices, rates, dt_bias, out = self._step(tensors)
        o = new_output(v) if out is None else out
        scale, constant, null_slot = self._numbers
        if self._layer is None:
            self._launch(q, k, v, g, beta, pool, indices, rates, dt_bias, o, scale, constant, null_slot)
        else:
            step = q, k, v, g, beta, pool, indices, rates, dt_bias, o, scale, constant, null_slot
            self._launch(*step, *self._layer(tensors), self._eps)
        return o

    def _skip(self, tensors: InOrder) -> torch.Tensor:
        _, _, v, *_, out = self._step((*tensors, None))
        return new_output(v) if out is None else out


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
    sizes = arguments.sizes
    sizes |= {"C": 2 * sizes["H"] * sizes["K"] + sizes["HV * V"], "W": width, "W - 1": width - 1}
    if state.ndim == 3 and state.shape[2] == sizes["C"]:
        arguments.refuse(
            f"conv_state has shape {list(state.shape)}, with the channels last; pass conv_state.mT"
        )
    history = width if state.shape[-1:] == (width,) else width - 1
    if history == width:
        arguments.expect("conv_state", "slots, C, W")
    return ConvolutionForm(width, history, NUMERIC[state.dtype], NUMERIC[weight.dtype], numeric_of(bias))


def _norm_form(arguments: Arguments) -> NormForm | None:
    gate, weight = map(arguments.tensors.get, _LAYER[3:5])
    if gate is weight is None:
        return None
    activation, sizes = arguments.given["gate_activation"], arguments.sizes
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        arguments.refuse(
            f"gate_activation is {activation!r}; pass one of {', '.join(map(repr, _ACTIVATIONS))}"
        )
    if arguments.real("norm_eps") is None:
        arguments.refuse("norm_eps is None; pass a Python float")
    size = sizes["V"]
    if weight is not None and weight.shape != (size,):
        if weight.shape != (size := sizes["HV * V"],):
            arguments.refuse(
                f"norm_weight has shape {list(weight.shape)}; pass [V] = [{sizes['V']}] or [HV * V] = [{size}]"
            )
        arguments.expect("norm_weight", "HV * V")
    return NormForm(_ACTIVATIONS[activation], numeric_of(gate), numeric_of(weight), size)
