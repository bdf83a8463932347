"""KDA's transforms of one token: the gate, the norms of q and k, and beta's sigmoid."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from cutlass import Float32, Int32, cute

from cula_core import ops
from cula_kernels.recurrent.functions import exp, sigmoid, softplus
from cula_kernels.recurrent.rule import Inputs, Step, Token, Transform
from cula_kernels.recurrent.tile import Channels, Tile

GateKind = Literal["ready", "softplus", "bounded"]
"""What ``g`` holds: the log-decay itself, or the raw input of one of the two gates."""


def gate_kind(use_gate_in_kernel: bool, lower_bound: float | None) -> GateKind:
    return "ready" if not use_gate_in_kernel else "softplus" if lower_bound is None else "bounded"


@dataclass(frozen=True)
class KdaRule:
    gate: GateKind
    l2norm: bool
    beta_ceiling: int
    """If not 0, beta is this number times the sigmoid of its input."""

    def transform(self, tile: Tile, inputs: Inputs, head: Int32) -> Transform:
        bias = (
            None if inputs.dt_bias is None else cute.local_tile(inputs.dt_bias, inputs.q.shape[3:], (head,))
        )
        gate = Gate(
            kind=self.gate,
            a_log=None if inputs.rates is None else inputs.rates[head].to(Float32),
            dt_bias=None if bias is None else tile.load_channels(bias),
            lower_bound=inputs.gate,
        )

        def prepare(token: Token) -> Step:
            q, k = (l2norm(tile, x) if self.l2norm else x for x in (token.q, token.k))
            beta = (
                tuple(self.beta_ceiling * sigmoid(x) for x in token.beta) if self.beta_ceiling else token.beta
            )
            return Step(q, k, tuple(exp(x) for x in log_decay(gate, token.g)), beta)

        return prepare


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
