"""Which of a sequence's drafts are accepted. Every lane of a warp takes part."""

from typing import Any, Literal, NamedTuple

import cutlass
from cutlass import Int32, Int64, Numeric, cute

from cula_core import ops
from cula_kernels.device.bounds import clamped
from cula_kernels.device.flow import pick
from cula_kernels.device.math import WARP, mod
from cula_kernels.recurrent.variant import MAX_DRAFTS


class Choice(NamedTuple):
    """A tensor that says which of a tree's tokens are accepted."""

    kind: Literal["path", "parents"]
    """A path lists them, and its first `count` entries hold. With parents they are the lineage of token `count - 1`."""
    dtype: type[Numeric]


class Accepted:
    """A parent comes before its children, so they go in the order of the tokens."""

    def __init__(self, choice: Choice | None, counts: cute.Tensor, tree: Any, n: Any, length: Int32) -> None:
        self.count, self._tokens = clamped(Int64(counts[n]), 0, length), None
        if choice is not None:
            follow = _on_path if choice.kind == "path" else _lineage
            self._tokens = follow(tree[n, None], self.count, length)
            self.count = ops.popc(self._tokens)

    def token(self, i: Any) -> Any:
        """The i-th, or 0 if a tree has no such. Lane t counts those up to token t."""
        if self._tokens is None:
            return i
        lane = mod(cute.arch.thread_idx()[0], WARP)
        return ops.popc(ops.vote(ops.popc(self._tokens << (31 - lane)) <= i, mode="ballot")) & 31

    def among(self, first: Int32) -> Int32:
        """How many lie among so many of the first tokens."""
        if self._tokens is None:
            return Int32(cutlass.min(self.count, first))
        return ops.popc(self._tokens & (Int32(1) << first) - 1)


def _own_entry(tokens: cute.Tensor) -> tuple[Int32, Int32]:
    """This lane, and its entry of `tokens`. One that can name no token is negative or `MAX_DRAFTS`."""
    lane = mod(cute.arch.thread_idx()[0], WARP)
    entry = clamped(Int64(tokens[cutlass.min(lane, tokens.shape[0] - 1)]), -1, MAX_DRAFTS)
    return lane, pick(lane < tokens.shape[0], entry, -1)


def _on_path(path: cute.Tensor, count: Int32, length: Int32) -> Int32:
    lane, t = _own_entry(path)
    return ops.redux(pick((lane < count) & (t >= 0) & (t < length), Int32(1) << (t & 31), 0), op="or")


def _lineage(parents: cute.Tensor, count: Int32, _length: Int32) -> Int32:
    _, parent = _own_entry(parents)
    tokens, cursor = Int32(0), count - 1
    for t in reversed(range(MAX_DRAFTS)):
        is_reached = cursor == t
        tokens, cursor = (
            pick(is_reached, tokens | 1 << t, tokens),
            pick(is_reached, ops.shfl(parent, t), cursor),
        )
    return tokens
