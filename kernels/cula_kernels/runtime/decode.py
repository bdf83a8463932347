"""A call of one token a sequence on a pool: the decode kernel, or the fused one for a whole layer or a journal."""

from typing import Final

import torch

from cula_kernels.recurrent.decode import DecodeKernel
from cula_kernels.recurrent.fused import FusedDecodeKernel
from cula_kernels.recurrent.step import TokenRule
from cula_kernels.runtime.arguments import Arguments
from cula_kernels.runtime.launch import Tensors, new_output
from cula_kernels.runtime.layer import convolution_form, norm_form
from cula_kernels.runtime.operators import OUTPUT, Interface
from cula_kernels.runtime.prepared import InOrder, Run
from cula_kernels.runtime.recurrent import PARAMETERS, TOKENS, misaligned, numeric_of, picker, variant_of

DECODE: Final = Interface((OUTPUT,), written=("out", "state", "conv_state", "journal"))

_STEP: Final = (*TOKENS, "state", "indices", *PARAMETERS, "out")
_LAYER: Final = (
    "conv_state", "conv_weight", "conv_bias", "output_gate", "norm_weight", "journal", "has_journal", "flush",
)  # fmt: skip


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
        convolution, norm = layer = convolution_form(arguments), norm_form(arguments)
        if convolution and not convolution.state_dtype:
            arguments.refuse(
                "the convolution needs both conv_state and conv_weight; pass both, or no conv_ argument"
            )
        flags = tuple(numeric_of(arguments.tensors.get(role)) for role in _LAYER[-2:])
        if any(flags) and "journal" not in arguments.tensors:
            arguments.refuse("has_journal and flush are about a journal; pass journal too")
        arguments.check_shapes()
        self._numbers = arguments.scale(), constant, arguments.integer("null_slot")
        self._eps, tensors = arguments.real("norm_eps") or 0.0, arguments.tensors
        card, variant = arguments.card("state"), variant_of(arguments, rule, not misaligned(tensors))
        is_fused = any(layer) or "journal" in tensors
        self._step, self._layer = picker(tensors, _STEP), picker(tensors, _LAYER) if is_fused else None
        self._launch = (
            card.launcher(FusedDecodeKernel, variant, convolution, norm, flags)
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
