"""The launch that adds up the terms of a parameter's gradient."""

import torch

from cula_kernels.layer.terms import STEP, THREADS, TermsKernel
from cula_kernels.runtime.arguments import NUMERIC
from cula_kernels.runtime.launch import Card


class Summing:
    """For sums in one dtype."""

    def __init__(self, card: Card, dtype: torch.dtype) -> None:
        self._launch, self._dtype = card.launcher(TermsKernel, NUMERIC[dtype]), dtype

    def into(self, sums: torch.Tensor, terms: torch.Tensor) -> None:
        """`terms` is `[R, P, C]` and `sums` is `[P, C]`. A block is as wide as leaves each thread one step."""
        if count := terms.shape[0]:
            self._launch(terms, sums, max(THREADS >> ((count - 1) // STEP).bit_length(), 2))
        else:
            sums.zero_()

    def of(self, terms: torch.Tensor, size: int) -> torch.Tensor:
        """The `size` sums of contiguous terms."""
        sums = terms.new_empty(1, size, dtype=self._dtype)
        self.into(sums, terms.view(-1, 1, size))
        return sums[0]
