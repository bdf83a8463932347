"""The launch that adds up the terms of parameters' gradients."""

from collections.abc import Iterable
from typing import Any

import torch

from cula_kernels.layer.terms import STEP, THREADS, TermsKernel
from cula_kernels.runtime.arguments import NUMERIC
from cula_kernels.runtime.chunked import ChunkedCall
from cula_kernels.runtime.launch import Card, Tensors


class Summing:
    """For one parameter in each of the `dtypes`. They share a launch, since each takes the card a few microseconds."""

    def __init__(self, card: Card, *dtypes: torch.dtype) -> None:
        self._launch = card.launcher(TermsKernel, *map(NUMERIC.get, dtypes))

    def into(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Each pair is sums of `[P, C]` and their terms of `[R, P, C]`. If one has no terms, none has."""
        jobs = tuple([(terms, sums, _width(terms.shape[0])) for sums, terms in pairs])
        if jobs[0][0].shape[0]:
            self._launch(jobs)
        else:
            for _, sums, _ in jobs:
                sums.zero_()


class GateSumming(Summing):
    """Adds up the gradients of a gate's parameters."""

    @classmethod
    def of(cls, call: ChunkedCall[Any]) -> "GateSumming | None":
        """None for a gate that is ready, and so has no parameters."""
        return None if call.rule.gate == "ready" else cls(call.card, torch.float32, torch.float32)

    def gradients(self, *terms: torch.Tensor) -> Tensors:
        """From the terms of `dt_bias` and those of the rates."""
        sums = [each.new_empty(each.shape[1:]) for each in terms]
        self.into(zip(sums, terms, strict=True))
        return dict(zip(("dt_bias", "rates"), sums, strict=True))


def _width(count: int) -> int:
    """A block is as wide as leaves each thread one step."""
    return max(THREADS >> ((count - 1) // STEP).bit_length(), 2)
