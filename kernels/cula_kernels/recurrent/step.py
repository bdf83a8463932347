"""One token, on one thread's share of the state.

With decay `exp(g)`, each row s of the `[V, K]` state and its entry v of the value follow

    s <- s * decay
    u  = beta (v - s . k)     or just v, in a recurrence with no beta
    s <- s + u k
    o  = scale * s . q

A `TokenRule` is the rest of a recurrence: how a token's inputs become q, k, the decay and beta.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from cutlass import Float32, Int32, cute

from cula_kernels.device.math import Channels, Floats, times
from cula_kernels.recurrent.share import PerRow, Rows, Share


class Token(NamedTuple):
    """One token of one head, as it lies in memory but widened to fp32. What a recurrence lacks is empty."""

    q: Channels
    k: Channels
    v: Float32
    """Of the thread's own row."""
    g: Floats
    """One for each channel, or one for all."""
    beta: Floats
    """One number: the head's, or that of the thread's own row."""


class Prepared(NamedTuple):
    """A token after its transforms."""

    q: Channels
    k: Channels
    decay: Channels
    beta: Floats


class TokenTensors(NamedTuple):
    """A launch's `[B, T, ...]` tensors, and the parameters of its gate."""

    q: cute.Tensor
    k: cute.Tensor
    v: cute.Tensor
    g: cute.Tensor | None
    beta: cute.Tensor | None
    rates: cute.Tensor | None
    """One number a head."""
    dt_bias: cute.Tensor | None
    """One number for each entry of a token's g."""
    constant: Float32
    """A number that the call passes to its rule."""

    def token(self, share: Share, batch: Any, t: Any, head: Int32, rows: Share | None = None) -> Token:
        """`rows` says which row is the thread's own, if `share` does not."""
        key_head = head // (self.v.shape[2] // self.q.shape[2])
        return Token(
            share.load_channels(self.q[batch, t, key_head, None]),
            share.load_channels(self.k[batch, t, key_head, None]),
            self.v[batch, t, head, (rows or share).own_row].to(Float32),
            *self.gates(share, batch, t, head),
        )

    def gates(self, share: Share, batch: Any, t: Any, head: Int32) -> tuple[Floats, Floats]:
        """A token's g and beta."""
        return (
            _load_optional(self.g, (batch, t, head), share.load_channels),
            _load_optional(self.beta, (batch, t, head), lambda vector: (vector[share.own_row].to(Float32),)),
        )


def _load_optional(
    tensor: cute.Tensor | None, at: tuple[Any, ...], load: Callable[[cute.Tensor], Floats]
) -> Floats:
    """Nothing, a head's one number, or this thread's part of a head's vector."""
    if tensor is None:
        return ()
    return load(tensor[(*at, None)]) if len(tensor.shape) == 4 else (tensor[at].to(Float32),)


Transform = Callable[[Token], Prepared]


class TokenRule(Hashable, Protocol):
    """What a recurrence gives these kernels. It is a frozen dataclass, and part of their key in the cache."""

    def transform(self, share: Share, inputs: TokenTensors, head: Int32) -> Transform:
        """Start loading one head's parameters, and give the function that prepares its tokens."""


def take_token(share: Share, state: Rows, token: Prepared, v: Float32) -> Rows:
    state = decayed(state, token.decay)
    u = token.beta[0] * (v - share.own_dot(state, token.k)) if token.beta else v
    return written(state, token.k, share.gather(u))


def decayed(state: Rows, decay: Channels) -> Rows:
    return tuple(times(row, decay) for row in state)


def written(state: Rows, k: Channels, u: PerRow) -> Rows:
    return tuple(
        tuple(s + x * key for s, key in zip(row, k, strict=True)) for row, x in zip(state, u, strict=True)
    )


def read_out(share: Share, state: Rows, q: Channels, scale: Float32) -> Float32:
    """The output of the thread's own row."""
    return scale * share.own_dot(state, q)
