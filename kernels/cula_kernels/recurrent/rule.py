"""The stages of one token, on one thread's share of the state.

The state is stored transposed, ``[V, K]``, so each row ``s`` and its value ``v`` follow

    s <- s * decay
    u  = beta (v - s.k)     or just v, in a recurrence with no beta
    s <- s + u k
    o  = scale * s.q

A `Rule` is the rest of a recurrence: how a token's inputs become q, k, the decay and beta.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from cutlass import Float32, Int32, cute

from cula_kernels.recurrent.tile import Channels, PerRow, Rows, Tile


class Token(NamedTuple):
    """One token of one head, as it lies in memory but widened to fp32. What a recurrence lacks is empty."""

    q: Channels
    k: Channels
    v: PerRow
    g: Channels
    beta: PerRow
    """One for each row, or one for all."""


class Step(NamedTuple):
    """A token after its transforms."""

    q: Channels
    k: Channels
    decay: Channels
    beta: PerRow


class Inputs(NamedTuple):
    """A launch's ``[B, T, ...]`` tensors, and the parameters of its decay."""

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    g: cute.Tensor | None
    beta: cute.Tensor | None
    rates: cute.Tensor | None
    """One number a head: KDA's `A_log`, or Lightning's log-decay."""
    dt_bias: cute.Tensor | None
    gate: Float32
    """KDA's lower bound, or the slope of Lightning's log-decay over the heads."""

    def token(self, tile: Tile, batch: Any, t: Any, head: Int32) -> Token:
        key_head = head // (self.v.shape[2] // self.q.shape[2])
        return Token(
            q=tile.load_channels(self.q[batch, t, key_head, None]),
            k=tile.load_channels(self.k[batch, t, key_head, None]),
            v=tile.load_per_row(self.v[batch, t, head, None]),
            g=() if self.g is None else tile.load_channels(self.g[batch, t, head, None]),
            beta=self._beta(tile, batch, t, head),
        )

    def _beta(self, tile: Tile, batch: Any, t: Any, head: Int32) -> PerRow:
        if self.beta is None:
            return ()
        if len(self.beta.shape) == 4:
            return tile.load_per_row(self.beta[batch, t, head, None])
        return (self.beta[batch, t, head].to(Float32),)


Transform = Callable[[Token], Step]


class Rule(Hashable, Protocol):
    def transform(self, tile: Tile, inputs: Inputs, head: Int32) -> Transform:
        """Start loading one head's parameters, and give the function that prepares its tokens."""


def advance(tile: Tile, state: Rows, step: Step, v: PerRow) -> Rows:
    state = decayed(state, step.decay)
    if step.beta:
        betas = step.beta * (len(v) // len(step.beta))
        v = tuple(b * (x - tile.dot(row, step.k)) for row, x, b in zip(state, v, betas, strict=True))
    return written(state, step.k, v)


def decayed(state: Rows, decay: Channels) -> Rows:
    return tuple(times(row, decay) for row in state)


def written(state: Rows, k: Channels, u: PerRow) -> Rows:
    return tuple(
        tuple(s + x * key for s, key in zip(row, k, strict=True)) for row, x in zip(state, u, strict=True)
    )


def read_out(tile: Tile, state: Rows, q: Channels, scale: Float32) -> PerRow:
    return tuple(scale * tile.dot(row, q) for row in state)


def times(a: Channels, b: Channels) -> Channels:
    return tuple(x * y for x, y in zip(a, b, strict=True))
