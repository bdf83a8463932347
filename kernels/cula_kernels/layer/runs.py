"""How a convolution's tokens and channels are shared out.

A block takes a *run* of one sequence's tokens, and each of its threads follows a quad of channels through them. Every
sequence has a first run, even if it is empty. The tokens before the first packed sequence, and those after the last,
count as two more sequences. Runs are numbered in the order of their tokens, and then of the batch's rows.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any, Final, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.device.bounds import LOOK_BACK, clamped, packed_span
from cula_kernels.device.flow import either, fold, persist, pick
from cula_kernels.device.math import QUAD, WARP, Floats, Words, mod, widen
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.layer.pieces import address_in, load_piece, store_piece

THREADS: Final = 128
STEP: Final = 8
"""The tokens whose loads are in flight together."""


def count_runs(sequences: int, length: int, span: int, *, is_packed: bool) -> int:
    """`length` is T, and `span` the most tokens in a run. Some runs of packed sequences have no work."""
    return length // span + sequences + 2 if is_packed else sequences * max(-(-length // span), 1)


def blocks_per_run(channels: int, threads: int = THREADS) -> int:
    return -(-channels // (QUAD * threads))


class TokenRun(NamedTuple):
    """The tokens from `first` up to `stop` of a sequence, which has `length` from token `start` of the row `batch`."""

    index: Int32
    sequence: Int32
    """For tokens outside every sequence, it is a neighbour."""
    is_sequence: Boolean
    batch: Int32
    start: Int32
    length: Int32
    first: Int32
    stop: Int32

    @classmethod
    def of(
        cls, index: Int32, bounds: cute.Tensor | None, rows: Int32, tokens: Int32, span: Int32
    ) -> "TokenRun":
        """Every lane of the warp calls it."""
        if bounds is None:
            row, first = mod(index, rows), index // rows * span
            return cls(
                index, row, Boolean(True), row, Int32(0), tokens, first, cutlass.min(first + span, tokens)
            )
        n = _owner(index, bounds, tokens, span)
        sequence = clamped(n, 0, bounds.shape[0] - 2)
        low, high = packed_span(bounds, Int64(sequence), tokens)
        start = pick(n == sequence, low, pick(n < 0, Int32(0), high))
        length = pick(n == sequence, high, pick(n < 0, low, tokens)) - start
        first = (index - start // span - n - 1) * span
        return cls(
            index, sequence, n == sequence, Int32(0), start, length, first, cutlass.min(first + span, length)
        )


def _owner(index: Int32, bounds: cute.Tensor, tokens: Int32, span: Int32) -> Int32:
    """The last sequence whose first run, `start // span + n + 1`, is not past `index`. Before the first it is -1.

    More bounds than a warp looks through never fall, so they can be halved.
    """

    def runs_before(i: Int32) -> Int32:
        return clamped(Int64(bounds[i]), 0, tokens) // span

    def halve(window: Any) -> tuple[Boolean, Any]:
        low, high = window
        middle, is_wide = (low + high) >> 1, high - low > LOOK_BACK + 1
        is_past = runs_before(middle) + middle + 1 > index
        return is_wide, (pick(is_wide & ~is_past, middle, low), pick(is_wide & is_past, middle, high))

    def earlier(i: Int32, found: Int32) -> Int32:
        return cutlass.min(found, cutlass.max(i, index - runs_before(i)))

    low, high = persist(halve, (Int32(0), Int32(bounds.shape[0])))
    lane = mod(cute.arch.thread_idx()[0], WARP)
    return ops.redux(fold(low + lane, high, WARP, earlier, high), op="min") - 1


class Track(NamedTuple):
    """One thread's quad of channels, through the tokens of a sequence."""

    address: Int64
    stride: Int64
    dtype: type[Numeric]

    @classmethod
    def through(cls, parts: Sequence[cute.Tensor], run: TokenRun, channel: Int32) -> "Track":
        """The channels of `parts`, each `[B, T, ...]`, are counted end to end."""
        found: Any = None
        before, size = 0, parts[0].element_type.width // 8
        for part in parts:
            within, last = channel - before, part.shape[-1]
            place = (within,) if len(part.shape) == 3 else (within // last, mod(within, last))
            own = address_in(part, run.batch, run.start, *place), Int64(part.stride[1]) * size
            found = [pick(within >= 0, *pair) for pair in zip(own, found, strict=True)] if found else own
            before += prod(part.shape[2:])
        return cls(found[0], found[1], parts[0].element_type)

    def load(self, token: Int32 | int) -> Words:
        return load_piece(self.address + Int64(token) * self.stride, self.dtype, QUAD)

    def step_from(self, first: Int32) -> Iterator["Track"]:
        """Those that begin at each of `STEP` tokens. An addition apiece takes fewer registers than their offsets."""
        address = self.address + Int64(first) * self.stride
        for _ in range(STEP):
            yield self._replace(address=address)
            (address,) = ops.reg_fence((address + self.stride,))

    def load_step(self, first: Int32, stop: Int32) -> tuple[Words, ...]:
        """With zeros for the tokens from `stop` on."""
        zeros, tracks = (Int32(0),) * (QUAD * self.dtype.width // 32), enumerate(self.step_from(first))
        return tuple(
            either(i < stop - first, partial(own.load, 0), lambda: zeros, zeros) for i, own in tracks
        )

    def read(self, token: Int32) -> Floats:
        return widen(self.load(token), self.dtype)

    def store(self, token: Int32 | int, values: Floats) -> None:
        store_piece(self.address + Int64(token) * self.stride, self.dtype, values)


def each_step(
    tracks: Sequence[Track],
    tokens: tuple[Int32, Int32, Int32],
    take: Callable[[Int32, Any, Any], Any],
    carried: Any,
) -> Any:
    """`carried = take(first, loaded, carried)` for each step, while the loads of the next are in flight.

    `tokens` are the first, the one before which the steps stop, and the first that reads as zeros.
    """
    start, stop, end = tokens

    def load(first: Int32) -> Any:
        loaded = tuple(each.load_step(first, end) for each in tracks)
        issue_loads()
        return loaded

    def step(first: Int32, both: Any) -> Any:
        following = load(first + STEP)
        return following, take(first, both[0], both[1])

    return fold(start, stop, STEP, step, (load(start), carried))[1]
