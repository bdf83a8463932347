"""The shared memory through which a verifying block's warps pass its draft tokens to each other."""

from typing import Any

from cutlass import Float32, Int32, cute

from cula_core import ops
from cula_kernels.recurrent.tile import RUN, Channels


class Board:
    """For each of `capacity` tokens: its key, decay and beta, its products with the others, and its probes."""

    def __init__(self, capacity: int, key_size: int) -> None:
        self._key_size = key_size
        # With this pitch, the two probes that a quarter of a warp reads lie in different banks.
        self._pitch = key_size + 4 * RUN
        self._capacity = capacity
        self._vectors, self._pairs, self._betas = (
            cute.arch.alloc_smem(Float32, size, alignment=16)
            for size in (4 * capacity * self._pitch, 2 * capacity * capacity, capacity)
        )

    def probe(self, index: Any) -> cute.Pointer:
        """Probe 2 t is token t's key, and 2 t + 1 its query, times all of the decay up to that token."""
        return self._vectors + index * self._pitch

    def key(self, t: Any) -> cute.Pointer:
        return self.probe(2 * self._capacity + t)

    def decay(self, t: Any) -> cute.Pointer:
        return self.probe(3 * self._capacity + t)

    def pair(self, t: Any, j: int) -> cute.Pointer:
        """Two numbers: the products of token t's key and of its query with token j's decayed key."""
        return self._pairs + 2 * (j * self._capacity + t)

    def beta(self, t: Any) -> cute.Pointer:
        return self._betas + t


def read_run(vector: cute.Pointer, run: Int32) -> Channels:
    return tuple(ops.ld_shared(vector + RUN * run, num=RUN, dtype=Float32))


def write_run(vector: cute.Pointer, run: Int32, values: Channels) -> None:
    ops.st_shared(vector + RUN * run, values)
