"""Kimi Delta Attention over chunks of 16 tokens.

Write `D(j, t)` for each channel's decay from after token j to after token t, and S for the `[V, K]` state
before the chunk. The corrections u that the chunk's tokens write solve a triangular system:

    u_t + beta_t sum_{j<t} A_tj u_j = beta_t (v_t - S (D(-1, t) k_t)),     A_tj = k_t . (D(j, t) k_j)
    o_t = scale * (S (D(-1, t) q_t) + sum_{j<=t} P_tj u_j),                P_tj = q_t . (D(j, t) k_j)
    S  <- S Diag(D(-1, 15)) + sum_j u_j (D(j, 15) k_j)^T

The norms of q and k are one number a token, so they are folded into beta and the scale, and u stands for the
correction times the norm of its key. Matrix operands are bf16 for fp16 inputs too: decayed values need its range.
"""

from dataclasses import dataclass

from cutlass import BFloat16, Numeric

from cula_kernels.chunked import state as states
from cula_kernels.chunked.assembler import assembler_options
from cula_kernels.chunked.kernel import PrefillKernel
from cula_kernels.chunked.problem import Shape
from cula_kernels.chunked.recurrence import Job
from cula_kernels.chunked.ring import Stage
from cula_kernels.chunked.squares import column, multiply
from cula_kernels.chunked.state import Columns, Rows, State
from cula_kernels.chunked.work import narrow
from cula_kernels.compiled import as_target
from cula_kernels.kda.prefill_chunk import Preparer
from cula_kernels.kda.rule import GateKind


@dataclass(frozen=True)
class Kda:
    """The launch's `gate` is the bounded gate's lower bound."""

    shape: Shape
    gate: GateKind
    g_dtype: type[Numeric]
    beta_dtype: type[Numeric]
    splits = False
    reverses = False
    options = assembler_options(crowded=True)
    segment_decay = None

    @property
    def transition_rows(self) -> int:
        return self.shape.key_size

    def preparer(self, job: Job) -> Preparer:
        return Preparer(self.shape, self.gate, self.g_dtype, self.beta_dtype, job)

    def step(
        self, rows: Rows, stage: Stage, state: State, v: Columns, outputs: bool
    ) -> tuple[State, Columns]:
        of_value, of_recalled, of_output, _ = zip(*map(stage.factors, rows.tokens), strict=True)
        recalled, *answers = states.read(state, [stage.keys, stage.queries] if outputs else [stage.keys])
        mixer, corrections = stage.mixer.right(0), []
        for values, old in zip(v, recalled, strict=True):
            errors = tuple(
                of_value[column(e)] * values[e] - of_recalled[column(e)] * old[e] for e in range(8)
            )
            # The mixer is the system's inverse less the identity, so a token's own error is never rounded.
            corrections.append(narrow(multiply(narrow(errors), mixer, errors)))
        results = []
        if outputs:
            scores = stage.scores()
            sums = [multiply(u, scores, answer) for u, answer in zip(corrections, answers[0], strict=True)]
            results = states.scaled(sums, of_output)
        return states.update(state, stage.decay, (corrections, stage.updates)), results


EXAMPLE = Kda(Shape(128, 128, BFloat16), "bounded", BFloat16, BFloat16)


def example() -> tuple[object, ...]:
    """A target for `cula compare`: heads of 128 in bf16, with the bounded gate. It ships with `Kda.options`."""
    return as_target(PrefillKernel(EXAMPLE))
