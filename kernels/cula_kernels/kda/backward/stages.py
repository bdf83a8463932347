"""The shared memory of a block of `gradients`."""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, cute

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK
from cula_kernels.chunked.squares import Square, Tile, by_column, position
from cula_kernels.chunked.work import widen
from cula_kernels.indexing import mod
from cula_kernels.kda.backward.products import Products
from cula_kernels.kda.prefill import Kda


class Stage:
    """One chunk's inputs."""

    def __init__(self, kda: Kda, address: Any, lane: Any) -> None:
        keys, values, tiles = kda.shape.key_size, kda.shape.value_size, []
        for columns in (keys, keys, keys * kda.g_dtype.width // 16, values, values, values):
            tiles.append(Tile(address, columns, lane))
            address = address + Tile.size(columns)
        self.q, self.k, self.g, self.do, self.r, self.x = tiles
        self.kda, self.lane, self.factors_address, self.end = kda, lane, address, address + 16 * CHUNK

    def factors(self, token: Int32) -> tuple[Float32, ...]:
        """Those of `Backward.factors`, or zeros past the last token."""
        return tuple(ops.ld_shared(self.factors_address + 16 * token, num=4, dtype=Float32))

    def column_factors(self) -> list[Square]:
        """Each of the four, for a square with a column a token."""
        return list(zip(*by_column(self.lane, self.factors), strict=True))

    def vectors(self, tile: Tile, block: Int32) -> Square:
        """16 channels of q, k or g, with a row a channel."""
        dtype = self.kda.g_dtype if tile is self.g else self.kda.shape.dtype
        if dtype is not Float32:
            return widen(tile.channels(block), dtype)
        places = (position(self.lane, e) for e in range(8))
        return tuple(
            ops.ld_shared(tile.at(token, 2 * (16 * block + channel)), dtype=Float32)[0]
            for channel, token in places
        )


class Exchange:
    """What the warps tell each other of one chunk."""

    def __init__(self, kda: Kda, address: Any, lane: Any) -> None:
        self.products = Products(address, lane)
        self.diagonal = address + Products.size
        """Each token's `do . r`, in fp32."""
        self.sums = self.diagonal + 4 * CHUNK
        """For each lane, one fp32 from each warp."""
        self.end = self.sums + 8 * kda.shape.key_size


@dataclass(frozen=True)
class Memory:
    """Chunk c has stage `c % stages`, and exchange `c % 2`."""

    kda: Kda
    stages: int

    @classmethod
    def fitting(cls, kda: Kda, capacity: int) -> "Memory":
        return next(each for each in (cls(kda, 4), cls(kda, 3)) if each.size <= capacity)

    @property
    def size(self) -> int:
        return self.stages * self._stage + 2 * self._exchange + 32

    @property
    def table(self) -> Int32:
        """Room for four addresses."""
        return _base() + self.size - 32

    def stage(self, chunk: Int32, lane: Int32) -> Stage:
        return Stage(self.kda, _base() + mod(chunk, self.stages) * self._stage, lane)

    def exchange(self, chunk: Int32, lane: Int32) -> Exchange:
        return Exchange(self.kda, _base() + self.stages * self._stage + (chunk & 1) * self._exchange, lane)

    @property
    def _stage(self) -> int:
        return int(Stage(self.kda, 0, None).end)

    @property
    def _exchange(self) -> int:
        return int(Exchange(self.kda, 0, None).end)


def _base() -> Int32:
    return cute.arch.get_dyn_smem(Int32, alignment=16).toint()
