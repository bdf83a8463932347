"""16 channels of the state and of its gradient, with a row a channel, and what a chunk does with them."""

from cutlass import BFloat16

from cula_core import ops
from cula_kernels.chunked.squares import Square, multiply, on_diagonal, times, zeros
from cula_kernels.chunked.work import narrow, widen
from cula_kernels.kda.backward.checkpoints import Slab
from cula_kernels.kda.backward.pairs import Decays, Flows
from cula_kernels.kda.backward.stages import Stage

Adjoint = tuple[Square, ...]
"""The gradient of a `Slab`, in fp32."""


def advance(state: Slab, stage: Stage, decays: Decays, w: Square) -> Slab:
    """The state after the chunk."""
    writes = narrow(decays.to_end(w))
    return tuple(
        narrow(multiply(writes, stage.r.right(block), times(widen(words, BFloat16), decays.total)))
        for block, words in enumerate(state)
    )


def retreat(adjoint: Adjoint, stage: Stage, decays: Decays, a: Square, w: Square) -> Adjoint:
    """The gradient of the state before the chunk."""
    queries, keys = narrow(decays.from_start(a)), narrow([-x for x in decays.from_start(w)])
    return tuple(
        multiply(
            keys, stage.x.right(block), multiply(queries, stage.do.right(block), times(square, decays.total))
        )
        for block, square in enumerate(adjoint)
    )


def from_ends(state: Slab, adjoint: Adjoint, stage: Stage) -> tuple[Flows, Square]:
    """What the state before a chunk and the gradient after it give its decayed vectors, and its whole decay."""
    query = recall = write = both = zeros()
    for block, (words, square) in enumerate(zip(state, adjoint, strict=True)):
        query = multiply(words, stage.do.right_transposed(block), query)
        recall = multiply(words, stage.x.right_transposed(block), recall)
        write = multiply(rounded := narrow(square), stage.r.right_transposed(block), write)
        both = multiply(words, tuple(rounded[i] for i in (0, 2, 1, 3)), both)
    holder = stage.lane // 4 * 4 + stage.lane // 8
    diagonal = [ops.shfl(each, holder) for each in on_diagonal(both, stage.lane)]
    return Flows(query, recall, write), tuple(diagonal[e // 2 % 2] for e in range(8))
