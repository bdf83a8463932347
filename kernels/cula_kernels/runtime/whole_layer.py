"""The launches of a recurrence, with any convolution before it and any norm after it.

They overlap on the card. torch could give memory that one still uses to a later one, so all is allocated first.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, Final, NamedTuple

import torch

from cula_kernels.chunked.kernel import PrefillKernel
from cula_kernels.runtime.arguments import Arguments
from cula_kernels.runtime.chunked import ChunkedCall, FilledSweeps, Sweeps
from cula_kernels.runtime.convolving import LONGEST_RUN, ConvolutionCall, Convolving
from cula_kernels.runtime.launch import Tensors, new_output
from cula_kernels.runtime.layer import convolution_form, norm_form
from cula_kernels.runtime.norm import OutputNorm
from cula_kernels.runtime.prepared import InOrder
from cula_kernels.runtime.relay import SPAN, RelayLaunches

_QKV: Final = ("q", "k", "v")


class FilledLayer(NamedTuple):
    sweeps: FilledSweeps
    cut: Any
    """The convolution's."""
    spare: int
    """If not 0, it is a relay, in which the convolution and the norm have so many multiprocessors."""


class WholeLayer:
    """The arguments have been checked."""

    def __init__(self, arguments: Arguments, call: ChunkedCall[Any], kernel: type[PrefillKernel]) -> None:
        tensors, before, after = arguments.tensors, convolution_form(arguments), norm_form(arguments)
        self.is_rounded = tensors["v"].dtype == torch.float32
        dtype = torch.bfloat16 if self.is_rounded else tensors["v"].dtype
        self._convolution = (
            ConvolutionCall(
                arguments, Convolving(arguments, before, "silu"), has_excess=call.rule.takes_excess
            )
            if before
            else None
        )
        self._norm = OutputNorm(arguments, after.activation, dtype) if after else None
        self.sweeps = Sweeps(call, kernel, tensors, made=_QKV if before else ())
        if self._convolution and (shape := self._convolution.excess_shape):
            self.sweeps.integers.dense_tokens("beta", "beta", (0, 0, *shape), 4)
        self._follows = bool(before) and not self.is_rounded and len(call.slices) == 1
        """Whether the recurrence is one launch, which comes straight after the convolution's."""
        self._relay = None
        if before and self._convolution and self._follows and RelayLaunches.is_possible(call, before.width):
            self._relay = RelayLaunches(call, self._convolution, self._norm, tensors)

    def fill(self, tensors: Tensors, numbers: Mapping[str, int], has_spares: bool = False) -> FilledLayer:
        """The last two are as in `Sweeps.fill`."""
        spare = self._relay.spare(tensors) if self._relay else 0
        numbers = {**numbers, "convolvers": spare or int(self._follows)}
        cut = self._convolution and self._convolution.cut(tensors, SPAN if spare else LONGEST_RUN)
        return FilledLayer(self.sweeps.fill(tensors, numbers, has_spares, may_cut=not spare), cut, spare)

    def launch(
        self, filled: FilledLayer, given: InOrder, tensors: Tensors, *, in_place: bool
    ) -> torch.Tensor | None:
        """Returns the norm's output. `tensors` gets what `Sweeps.launch` adds, and the convolution's results."""
        convolution, norm, convolved, normalised, y = self._convolution, self._norm, (), (), None
        if convolution:
            (tensors["q"], tensors["k"], tensors["v"], _, excess), convolved = convolution.allocate(
                filled.cut, given
            )
            if excess is not None:
                tensors["beta"] = excess
            if not self._follows:
                convolution.start(filled.cut, convolved)
        integers = self.sweeps.allocate(filled.sweeps, tensors)
        if norm:
            y = tensors["out"] if in_place else new_output(tensors["out"])
            normalised = norm.arguments(given, tensors["out"], y)
        if self._relay and filled.spare:
            self._relay.start(
                filled.spare, convolved, partial(self.sweeps.start, integers, tensors), integers, normalised
            )
            return y
        if convolution and self._follows:
            convolution.start(filled.cut, convolved)
        self.sweeps.start(integers, tensors)
        if norm:
            norm.start(normalised)
        return y
