"""The stages of one KDA token, on one thread's share of the state.

The state is stored transposed, ``[V, K]``, so each row ``s`` and its value ``v`` follow

    s <- s * exp(g)              decay
    s <- s + beta (v - s.k) k    delta rule
    o  = scale * s.q             read out
"""

from typing import Literal, NamedTuple

from cutlass import Float32

from cula_core import ops
from cula_kernels.recurrent.functions import exp, sigmoid, softplus
from cula_kernels.recurrent.tile import Channels, Rows, Tile

GateKind = Literal["ready", "softplus", "bounded"]
"""What ``g`` holds: the log-decay itself, or the raw input of one of the two gates."""


def gate_kind(use_gate_in_kernel: bool, lower_bound: float | None) -> GateKind:
    return "ready" if not use_gate_in_kernel else "softplus" if lower_bound is None else "bounded"


class Token(NamedTuple):
    """One token of one head, as it lies in memory but widened to fp32."""

    q: Channels
    k: Channels
    v: tuple[Float32, ...]
    g: Channels
    beta: Float32


class Gate(NamedTuple):
    """One head's gate. An absent parameter counts as zero."""

    kind: GateKind
    a_log: Float32 | None
    dt_bias: Channels | None
    lower_bound: Float32


def log_decay(gate: Gate, g: Channels) -> Channels:
    if gate.kind == "ready":
        return g
    a = 1.0 if gate.a_log is None else exp(gate.a_log)
    if gate.dt_bias is not None:
        g = tuple(x + bias for x, bias in zip(g, gate.dt_bias, strict=True))
    if gate.kind == "softplus":
        return tuple(-a * softplus(x) for x in g)
    return tuple(gate.lower_bound * sigmoid(a * x) for x in g)


def l2norm(tile: Tile, x: Channels) -> Channels:
    inverse = ops.rsqrt(tile.dot(x, x) + 1e-6, ftz=True)
    return tuple(each * inverse for each in x)


def decay(state: Rows, g: Channels) -> Rows:
    factors = tuple(exp(each) for each in g)
    return tuple(tuple(s * f for s, f in zip(row, factors, strict=True)) for row in state)


def delta_rule(tile: Tile, state: Rows, k: Channels, v: tuple[Float32, ...], beta: Float32) -> Rows:
    corrections = [beta * (value - tile.dot(row, k)) for row, value in zip(state, v, strict=True)]
    return tuple(
        tuple(s + u * key for s, key in zip(row, k, strict=True))
        for row, u in zip(state, corrections, strict=True)
    )


def read_out(tile: Tile, state: Rows, q: Channels, scale: Float32) -> tuple[Float32, ...]:
    return tuple(scale * tile.dot(row, q) for row in state)
