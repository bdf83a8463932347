"""How a norm's rows are shared out.

The tensors are `[B, T, H, D]`, `[B, T, D]` or `[T, D]`. A group of a warp's lanes keeps one head, and so one weight,
and takes a few neighbouring tokens in each round. The groups of one head are its *slices*.
"""

from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any, Final

from cutlass import Boolean, Float32, Int32, Numeric, cute

from cula_core import ops
from cula_kernels.device.fakes import Dtype, aligned
from cula_kernels.device.flow import branch, either, fold, pick, when
from cula_kernels.device.math import QUAD, WARP, Floats, Words, ceil_div, mod, plus, times, widen
from cula_kernels.device.overlap import can_overlap
from cula_kernels.device.ptxas import launch_bounds
from cula_kernels.layer.definition import Activation, inverse_rms
from cula_kernels.layer.pieces import address_in, load_piece, store_piece

PIECE: Final = 8
"""The channels that a lane moves at once."""
WIDEST_ROW: Final = 4 * PIECE * WARP
_THREADS: Final = 128
_LARGEST_GATE: Final = 1e30


@dataclass(frozen=True)
class NormVariant:
    rank: int
    size: int
    """D"""
    dtype: type[Numeric]
    activation: Activation
    gate_dtype: Dtype
    weight_dtype: Dtype
    bias_dtype: Dtype = None
    is_backward: bool = False

    @property
    def lanes(self) -> int:
        """Of a group: as many as divide a row evenly, if that leaves each at most three pieces."""
        pieces = self.size // PIECE
        even = min(pieces & -pieces, WARP)
        return even if pieces <= 3 * even else min(1 << (pieces - 1).bit_length(), WARP)

    @property
    def groups(self) -> int:
        """Of a block."""
        return _THREADS // self.lanes

    @property
    def pieces(self) -> int:
        """Of one lane."""
        return -(-self.size // (PIECE * self.lanes))

    @property
    def step(self) -> int:
        """The tokens of a round."""
        return max(2 // self.pieces, 1)

    @property
    def resident(self) -> int:
        """The threads for which a multiprocessor has registers."""
        if self.pieces > 1 or (self.is_backward and self.bias_dtype):
            return 256
        return 384 if self.is_backward else 512 if self.dtype is Float32 else 1024

    def fake_rows(self, *dtypes: Dtype) -> tuple[Any, ...]:
        axes = [cute.sym_int() for _ in range(self.rank - 1)]
        return tuple(
            dtype and aligned(dtype, *axes, self.size, multiple=128 // dtype.width) for dtype in dtypes
        )

    def fake_parameters(self) -> tuple[Any, ...]:
        """The weight and the bias: D numbers, or D for each head."""
        dtypes = self.weight_dtype, self.bias_dtype
        return tuple(
            dtype and aligned(dtype, cute.sym_int(), multiple=128 // dtype.width) for dtype in dtypes
        )

    def launch_shape(self, x: cute.Tensor, slices: Int32) -> dict[str, object]:
        blocks = ceil_div(slices * _heads(x), self.groups)
        return {
            "grid": (blocks, 1, 1),
            "block": (_THREADS, 1, 1),
            "use_pdl": can_overlap(),
            **launch_bounds(self.resident),
        }


def _heads(x: cute.Tensor) -> Int32:
    return Int32(x.shape[2] if len(x.shape) == 4 else 1)


class RowGroup:
    """One thread's view of its group. What lies past the end of a row, or of the tokens, reads as zeros."""

    def __init__(self, variant: NormVariant, x: cute.Tensor, slices: Int32) -> None:
        thread, lanes = cute.arch.thread_idx()[0], variant.lanes
        self.variant, self._slices, self._length = variant, slices, x.shape[min(variant.rank, 3) - 2]
        self._tokens = self._length * (x.shape[0] if variant.rank > 2 else 1)
        group = cute.arch.block_idx()[0] * variant.groups + thread // lanes
        self.slice, self.head = group // _heads(x), mod(group, _heads(x))
        self.is_real = self.slice < slices
        self.rounds = ceil_div(self._tokens, slices * variant.step)
        self._starts = [PIECE * (mod(thread, lanes) + i * lanes) for i in range(variant.pieces)]
        is_even = variant.size == PIECE * lanes * variant.pieces
        self._in_row: list[Any] = [is_even or start < variant.size for start in self._starts]

    def tokens(self, turn: Int32) -> list[tuple[tuple[Int32, ...], Boolean]]:
        """Where each row of a round lies, and whether there is such a row."""
        first, found = (turn * self._slices + self.slice) * self.variant.step, []
        for token in (first + i for i in range(self.variant.step)):
            place = (*self.locate(token), self.head)[: self.variant.rank - 1]
            found.append(
                (place if self.variant.rank > 2 else (token,), self.is_real & (token < self._tokens))
            )
        return found

    def locate(self, token: Int32) -> tuple[Int32, Int32]:
        """Its place along B and T."""
        return token // self._length, mod(token, self._length)

    def load(self, tensor: cute.Tensor | None, place: tuple[Any, ...], wanted: Any = True) -> Words:
        if tensor is None:
            return ()
        zeros, words = (Int32(0),) * (PIECE * tensor.element_type.width // 32), []
        for start, in_row in zip(self._starts, self._in_row, strict=True):
            load = partial(load_piece, address_in(tensor, *place, start), tensor.element_type, PIECE)
            words += either(Boolean(wanted & in_row), load, lambda: zeros, zeros)
        return tuple(words)

    def store(self, tensor: cute.Tensor, place: tuple[Any, ...], values: Floats, wanted: Boolean) -> None:
        for i, (start, in_row) in enumerate(zip(self._starts, self._in_row, strict=True)):
            address, piece = address_in(tensor, *place, start), values[PIECE * i : PIECE * (i + 1)]
            when(wanted & in_row, partial(store_piece, address, tensor.element_type, piece))

    def parameter(self, tensor: cute.Tensor | None) -> Floats:
        if tensor is None:
            return ()
        first = pick(tensor.shape[0] > self.variant.size, self.head * self.variant.size, 0)
        vector = cute.make_tensor(tensor.iterator + first, cute.make_layout((self.variant.size,)))
        return widen(self.load(vector, ()), tensor.element_type)

    def store_terms(self, parameter: cute.Tensor, terms: cute.Tensor, sums: Floats) -> None:
        """`terms` is `[slices, H, D]` if each head has its own `parameter`. Or else it is `[blocks, 1, D]`.

        A block then adds up its groups' `sums`, since the time of `layer.terms` follows the number of rows.
        """
        thread, lanes = cute.arch.thread_idx()[0], self.variant.lanes
        shared = cute.arch.alloc_smem(Float32, _THREADS * len(sums), alignment=16)
        places = [(i, shared + (i * _THREADS + QUAD * thread)) for i in range(0, len(sums), QUAD)]

        def add_group(first: Int32, total: Floats) -> Floats:
            quads = (ops.ld_shared(each + QUAD * first, num=QUAD, dtype=Float32) for _, each in places)
            return plus(total, tuple(x for quad in quads for x in quad))

        def store_total() -> None:
            total = fold(lanes, _THREADS, lanes, add_group, sums)
            self.store(terms, (cute.arch.block_idx()[0], 0), total, Boolean(True))

        def add_up() -> None:
            for i, each in places:
                ops.st_shared(each, sums[i : i + QUAD])
            cute.arch.sync_threads()
            when(thread < lanes, store_total)

        own = partial(self.store, terms, (self.slice, self.head), sums, self.is_real)
        branch(parameter.shape[0] > self.variant.size, own, add_up)

    def dot(self, a: Floats, b: Floats) -> Float32:
        """Over a whole row, with the same bits in every lane of the group."""
        total = reduce(add, times(a, b))
        for level in range(self.variant.lanes.bit_length() - 1):
            total += ops.shfl(total, 1 << level, mode="bfly")
        return total

    def normalised(self, x: Words, gate: Words, eps: Float32) -> tuple[Floats, Floats, Float32]:
        """A row over its RMS, its gate, and the inverse of that RMS.

        Padding is a row of zeros with any gate, even NaN. So the gate of such a row is made finite.
        """
        variant: Any = self.variant
        row, gates = widen(x, variant.dtype), widen(gate, variant.gate_dtype)
        squares = self.dot(row, row)
        factor = inverse_rms(squares, variant.size, eps)
        finite = (ops.fmin(ops.fmax(g, Float32(-_LARGEST_GATE)), Float32(_LARGEST_GATE)) for g in gates)
        gates = tuple(pick(squares == 0, a, b) for a, b in zip(finite, gates, strict=True))
        return tuple(each * factor for each in row), gates, factor
