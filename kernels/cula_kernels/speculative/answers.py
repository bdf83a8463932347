"""The part of verifying that reads the state. A warp holds 16 rows of it, as the A operand of `mma.sync`.

Four lanes share two rows, in runs of four channels. A product sums over channels in any order, so each run
serves as it was loaded. A result has four tokens: lane c of the four gets both probes of the c-th.
"""

from typing import Any, Final

from cutlass import Float32, Int32

from cula_core import ops
from cula_kernels.flow import pick
from cula_kernels.recurrent.tile import RUN, PerRow, Rows
from cula_kernels.speculative.board import Board, read_run

LANES: Final = 4
ROWS: Final = 2

Answers = list[list[Float32]]
"""For each of this lane's tokens, one number a row."""


def probe(board: Board, state: Rows, thread_lane: Int32, groups: int) -> tuple[Answers, Answers]:
    """The state times the key probes and times the query probes, for `groups` groups of four tokens."""
    zero = (Float32(0),) * 4
    sums: list[list[Any]] = [[zero, zero, zero] for _ in range(groups)]
    for start in range(0, len(state[0]), RUN):
        run = start // RUN * LANES + (thread_lane & 3)
        probes = [read_run(board.probe(8 * group + (thread_lane >> 2)), run) for group in range(groups)]
        for i in (0, 2):
            a_high, a_low = _split([row[start + i + half] for half in (0, 1) for row in state])
            for terms, channels in zip(sums, probes, strict=True):
                b_high, b_low = _split(channels[i : i + 2])
                for term, (a, b) in enumerate(((a_low, b_high), (a_high, b_low), (a_high, b_high))):
                    terms[term] = ops.mma_sync(a, b, terms[term], shape="m16n8k8", atype="tf32")
    totals = [[x + y + z for x, y, z in zip(*terms, strict=True)] for terms in sums]
    return [each[0::2] for each in totals], [each[1::2] for each in totals]


def _split(values: Any) -> tuple[list[Int32], list[Int32]]:
    """Each value as the sum of two tf32, which keeps a committed state as accurate as decode's."""
    high = [ops.bitcast(x, Int32) & -(1 << 13) for x in values]
    low = [ops.bitcast(x - ops.bitcast(top, Float32), Int32) for x, top in zip(values, high, strict=True)]
    return high, low


def solve(
    board: Board, lane: Int32, values: list[PerRow], recalled: Answers | None, outputs: Answers
) -> tuple[Answers, Answers]:
    """Forward substitution among the four lanes. Gives what each token writes, and its unscaled output.

    With nothing `recalled`, a token writes its value. No token's numbers, finite or not, reach an earlier one.
    """
    tokens = [LANES * group + lane for group in range(len(values))]
    errors, outputs = [list(each) for each in values], [list(each) for each in outputs]
    betas = []
    if recalled is not None:
        betas = [ops.ld_shared(board.beta(t), dtype=Float32)[0] for t in tokens]
        errors = [[x - y for x, y in zip(*pair, strict=True)] for pair in zip(values, recalled, strict=True)]

    def writes(group: int) -> list[Float32]:
        return [betas[group] * x for x in errors[group]] if betas else errors[group]

    for j in range(LANES * len(values)):
        u = [ops.shfl(x, j % LANES, width=LANES) for x in writes(j // LANES)]
        for group in range(j // LANES, len(values)):
            t = tokens[group]
            of_key, of_query = ops.ld_shared(board.pair(t, j), num=2, dtype=Float32)
            for row, x in enumerate(u):
                output, error = outputs[group][row], errors[group][row]
                outputs[group][row] = pick(j <= t, output + of_query * x, output)
                if betas:
                    errors[group][row] = pick(j < t, error - of_key * x, error)
    return [writes(group) for group in range(len(values))], outputs
