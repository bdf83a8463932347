"""What one backward launch works on."""

from typing import Final, NamedTuple

from cula_kernels.chunked.problem import NO_PROBLEM, Problem, States, Tokens, Word

STATE_CHUNKS: Final = 2
"""The chunks from one checkpoint of the state to the next."""


class Backward(NamedTuple):
    """All that is written is contiguous, and has one head for each value head."""

    problem: Problem = NO_PROBLEM
    """The forward's, with r in bf16 as its output and no final state."""
    do: Tokens = Tokens()
    dq: Tokens = Tokens()
    dk: Tokens = Tokens()
    dv: Tokens = Tokens()
    """Holds x in bf16, from the sweeps until dv replaces it."""
    dg: Tokens = Tokens()
    dbeta: Tokens = Tokens()
    """fp32."""
    factors: Tokens = Tokens()
    """Four fp32 a token: what normalises k, beta, what normalises q, and the scale."""
    d_final: States = States()
    d_initial: States = States()
    workspace: Word = 0
    """The gradient's own summaries of segments."""
    states: Word = 0
    """The checkpoints of S."""
    adjoints: Word = 0
    """The checkpoints of D, one after each span."""
    span_chunks: Word = 0
    """The chunks of a span, which one block of `gradients` covers. A power of two, and no less than `STATE_CHUNKS`."""
    spans: Word = 0
    """The slots for spans, of which packed sequences leave some empty."""
    gate_sums: Word = 0
    """fp32 `[spans, HV, 2, K]`: each span's share of the gradients of `dt_bias` and `A_log`."""

    def adjoint(self) -> Problem:
        """The recurrence of D."""
        return self.problem._replace(
            v=self.do,
            o=self.dv,
            initial=self.d_final,
            final=self.d_initial,
            workspace=self.workspace,
            reverse=1,
        )
