"""The part of verifying that needs no state: relating each draft token to those that it follows.

A group of lanes takes a token, `publish`es it, and once all have, `relate`s it to the others.
"""

from functools import partial
from typing import Any

from cutlass import Float32, Int32, cute

from cula_core import ops
from cula_kernels.device.flow import fold, pick, when
from cula_kernels.device.math import times
from cula_kernels.recurrent.share import Share
from cula_kernels.recurrent.step import Prepared


class Board:
    """The shared memory through which a block's warps pass tokens to each other.

    For each of `capacity` tokens it has the key, decay and beta, the products with the others, and the probes. For a
    tree it also has each token's parent and lineage.
    """

    def __init__(self, capacity: int, key_size: int, pitch: int, *, is_tree: bool) -> None:
        self._pitch = pitch
        self.capacity, self._key_size, self._is_tree = capacity, key_size, is_tree
        self._vectors, self._pairs, self._betas = (
            cute.arch.alloc_smem(Float32, size, alignment=16)
            for size in (4 * capacity * self._pitch, 2 * capacity * capacity, capacity)
        )
        if is_tree:
            self._parents, self._lineages = (cute.arch.alloc_smem(Int32, capacity) for _ in range(2))

    def probe(self, index: Any) -> cute.Pointer:
        """Probe 2 t is token t's key, and 2 t + 1 its query, times all of the decay up to that token."""
        return self._vectors + index * self._pitch

    def pair(self, t: Any, j: Any) -> cute.Pointer:
        """Two numbers: the products of token t's key and of its query with token j's decayed key."""
        return self._pairs + 2 * (j * self.capacity + t)

    def beta(self, t: Any) -> cute.Pointer:
        return self._betas + t

    def lineage(self, t: Int32) -> Int32:
        """Token t and all that it follows."""
        return ops.ld_shared(self._lineages + t)[0] if self._is_tree else (Int32(2) << t) - 1

    def publish(self, share: Share, t: Int32, token: Prepared, parent: Int32 | None) -> None:
        share.write_channels(self.key(t), token.k)
        share.write_channels(self.decay(t), token.decay)
        if token.beta:
            when(share.lane == 0, lambda: ops.st_shared(self.beta(t), token.beta))
        if parent is not None:
            when(share.lane == 0, lambda: ops.st_shared(self._parents + t, (parent,)))

    def relate(self, share: Share, t: Int32, token: Prepared) -> None:
        """Carry token t's key and query back to the start, past each token that it follows, and publish them as probes.

        They only ever shrink on the way, so any gate is safe. The pairs with other tokens are never used.
        """

        def step_back(j: Any, carried: Any) -> Any:
            k, q, cursor, lineage = carried
            key = share.read_channels(self.key(j), self._key_size)
            pair = (share.dot(k, key) if token.beta else Float32(0), share.dot(q, key))
            when(share.lane == 0, partial(ops.st_shared, self.pair(t, j), pair))
            follows = j <= t
            if self._is_tree:
                follows = cursor == j
                cursor = pick(follows, ops.ld_shared(self._parents + j)[0], cursor)
                lineage = pick(follows, lineage | Int32(1) << j, lineage)
            decay = tuple(pick(follows, x, 1.0) for x in share.read_channels(self.decay(j), self._key_size))
            return times(k, decay), times(q, decay), cursor, lineage

        carried = (token.k, token.q, t, Int32(0))
        if self.capacity <= 4:
            for j in reversed(range(self.capacity)):
                carried = step_back(j, carried)
        else:
            # A warp has at most four tokens, so all its lanes go round equally often.
            last = t | 3
            carried = fold(0, last + 1, 1, lambda i, carried: step_back(last - i, carried), carried)
        share.write_channels(self.probe(2 * t), carried[0])
        share.write_channels(self.probe(2 * t + 1), carried[1])
        if self._is_tree:
            when(share.lane == 0, lambda: ops.st_shared(self._lineages + t, (carried[3],)))

    def key(self, t: Any) -> cute.Pointer:
        return self.probe(2 * self.capacity + t)

    def decay(self, t: Any) -> cute.Pointer:
        return self.probe(3 * self.capacity + t)
