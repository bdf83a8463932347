"""Which calls of a whole layer are relays, by their times on an H100, and their launches. See `chunked.relay`."""

from collections.abc import Callable
from typing import Any, Final

import torch

from cula_kernels.chunked.problem import CHUNK
from cula_kernels.chunked.relay import may_relay
from cula_kernels.device.marks import MOST_BLOCKS, TABLE_BYTES
from cula_kernels.device.math import WARP
from cula_kernels.layer.relay import LeadingConvolution, TrailingNorm
from cula_kernels.runtime.chunked import Batch, ChunkedCall
from cula_kernels.runtime.convolving import ConvolutionCall
from cula_kernels.runtime.integers import PLACES
from cula_kernels.runtime.launch import Tensors
from cula_kernels.runtime.norm import OutputNorm

SPAN: Final = 16
"""The sweep cannot start before the convolution's first runs have ended, so those are short."""

_CARD_SPEED: Final = 2.9e6
"""The bytes that the convolution and the norm move in a microsecond, with the card to themselves."""
_PROCESSOR_SPEED: Final = 30e3
"""The same for each multiprocessor of a relay."""
_CUT_COST: Final = 30
_RELAY_COST: Final = 10
"""The microseconds that each takes at any length, beyond those of a direct call."""


def spare_processors(call: ChunkedCall[Any], batch: Batch, token_bytes: int) -> int:
    """Those that a relay gives to the convolution and the norm, or 0 if the three had better take turns.

    `token_bytes` is what those two move for each token. The gates are taken to be weak, as some heads' always are. The
    host cannot see where several packed sequences end, so they make no relay.
    """
    (rows, length, heads, sequences, _), processors = batch, call.card.processors
    pairs, costs, moved = rows * heads, call.rule.costs, rows * length * token_bytes
    spare = min(processors - 2 * pairs, MOST_BLOCKS) & -2
    if not (0 < sequences == rows <= WARP and spare > 0 and 2 * pairs <= MOST_BLOCKS):
        return 0
    alone = length / CHUNK * costs.microseconds
    paired, cut = alone * costs.pair, alone * costs.cut(pairs / processors) + _CUT_COST
    in_turn = (paired if call.batch_invariant else min(paired, cut)) + moved / _CARD_SPEED
    abreast = max(paired, moved / (spare * _PROCESSOR_SPEED)) + _RELAY_COST
    return spare if abreast < 0.95 * in_turn else 0


class RelayLaunches:
    """The kernels on either side of the sweep."""

    @staticmethod
    def is_possible(call: ChunkedCall[Any], width: int) -> bool:
        """The sweep must have pairs, and the convolution the registers for a block that fills a multiprocessor."""
        return may_relay(call.rule) and call.card.arch == "sm_90a" and width <= 4

    def __init__(
        self, call: ChunkedCall[Any], convolution: ConvolutionCall, norm: OutputNorm | None, tensors: Tensors
    ) -> None:
        self._call, self._lead = call, convolution.launcher(LeadingConvolution)
        self._trail = norm and (norm, call.card.launcher(TrailingNorm, norm.variant))
        moved = "q", "k", "v", "q", "k", "v", *("v", "v", "output_gate") * bool(norm)
        self._token_bytes = sum(
            x.shape[2] * x.shape[3] * x.itemsize for x in map(tensors.get, moved) if x is not None
        )

    def spare(self, tensors: Tensors) -> int:
        return spare_processors(self._call, Batch.of(tensors), self._token_bytes)

    def start(
        self, spare: int, convolved: Any, sweep: Callable[[], None], integers: list[int], normalised: Any
    ) -> None:
        """`sweep` launches with `integers`. `convolved` and `normalised` are the usual arguments of the other two."""
        marks = convolved[0][0].new_zeros(2 * TABLE_BYTES, dtype=torch.uint8)
        integers[PLACES["marks"]] = address = marks.data_ptr()
        self._lead(*convolved, address, spare)
        sweep()
        if self._trail:
            norm, trail = self._trail
            trail(
                *normalised,
                norm.wave(normalised[0], spare),
                address + TABLE_BYTES,
                integers[PLACES["blocks"]],
            )
