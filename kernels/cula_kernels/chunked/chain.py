"""Applies a sequence's summaries in turn, and puts the state after each segment in the place of its E.

It shares a grid with `summary`, which saves the host a launch. The blocks that start last do the chaining.
"""

from functools import partial
from typing import Any

import cutlass
from cutlass import Float32, Int32, Numeric, cute

from cula_core import ops
from cula_kernels.chunked.plan import LASTING, Plan
from cula_kernels.chunked.pool import has_initial_state, slot_of
from cula_kernels.chunked.problem import Problem, Shape, load_number
from cula_kernels.chunked.rule import Retracer
from cula_kernels.chunked.workspace import Record, entry_address
from cula_kernels.device.flow import either, fold, pick, repeat, spin, when
from cula_kernels.device.math import mod, plus, remainder
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.device.shared import Array, dynamic_shared
from cula_kernels.device.tiles import Square, Tile, multiply, position, zeros


def chain(rule: Retracer, problem: Problem, block: Int32) -> None:
    """`problem.blocks` blocks take the parts of all chains in turn. They use as many warps as hold a summary."""
    shape, chains = rule.shape, Plan(problem).chains()
    parts = chains * Int32(problem.heads) * (shape.value_size // 16)
    when(
        cute.arch.thread_idx()[0] < 2 * shape.key_size,
        lambda: repeat(block, parts, Int32(problem.blocks), partial(_chain_part, rule, problem)),
    )


def _layout(shape: Shape) -> Array:
    """For two links in turn: each warp's square of the state, as two terms in bf16."""
    return Array(2, Array(shape.key_size // 16, Array(2, Tile.size(16))))


def _chain_part(rule: Retracer, problem: Problem, number: Int32) -> None:
    """Take 16 values of one head's state through its summaries. Each warp has 16 channels of them."""
    shape, plan, thread = rule.shape, Plan(problem), cute.arch.thread_idx()[0]
    warp, lane, parts = thread // 32, mod(thread, 32), shape.value_size // 16
    part, head, index = (
        mod(number, parts),
        mod(number // parts, problem.heads),
        number // parts // Int32(problem.heads),
    )
    blocks = range(shape.key_size // 16 if rule.mixes_channels else 0)
    meet = partial(ops.barrier_sync, 1, 2 * shape.key_size)
    sequence, first, count = plan.chain(index)
    initial, last = problem.initial, first + count - 1
    finished = plan.finished(index, head)
    spin(lambda: mod(ops.ld_global(finished, sem="acquire")[0], LASTING) == count * (shape.key_size // 16))
    # Where every M has vanished, each E is already the state after its segment.
    stop = pick(ops.ld_global(finished, sem="relaxed")[0] < LASTING, first, last + 1)

    def record(segment: Int32) -> Record:
        return Record(rule, entry_address(rule, problem, cutlass.min(segment, last), head), warp, lane)

    def load_initial() -> Square:
        address, v_first, is_narrow = initial.at(slot_of(problem, sequence), head)
        channel, value = (
            pick(v_first, Int32(1), shape.pitch),
            pick(v_first, Int32(shape.key_size), 1),
        )
        places = [
            (16 * warp + i) * channel + (16 * part + j) * value
            for i, j in (position(lane, e) for e in range(8))
        ]

        def load(dtype: type[Numeric]) -> Square:
            return tuple(
                load_number(address + each * (dtype.width // 8), dtype).to(Float32) for each in places
            )

        def either_dtype() -> Any:
            return either(is_narrow, lambda: load(shape.narrow_dtype), lambda: load(Float32), zeros())

        state: Square = either(has_initial_state(problem, sequence), either_dtype, zeros, zeros())
        record(-2 - index).store_state(part, state)
        return state

    def link(segment: Int32, carried: Any) -> Any:
        """Each part of the next summary is loaded as soon as this one's has been used, and its factor before that."""
        (state, added, transition, factors), following = carried, record(segment + 1)
        later, next_added, loaded = record(segment + 2).factor(), following.state(part), []
        if rule.mixes_channels:
            tiles = _layout(shape).at(dynamic_shared())[segment & 1]
            for term, values in enumerate((state, remainder(state))):
                Tile(tiles[warp][term], 16, lane).store(0, values)
            meet()
            sums = [added, zeros(), zeros()]
            squares = [[Tile(tiles[b][term], 16, lane) for term in (0, 1)] for b in blocks]
            terms = [each.right(0) for each in squares[0]]
            for b, (high, low) in enumerate(transition):
                sums = list(map(multiply, (high, high, low), (*terms, terms[0]), sums))
                terms = [each.right(0) for square in squares[b + 1 : b + 2] for each in square]
                loaded.append(following.transition(b, factors[1]))
                issue_loads()
            state = plus(sums[0], plus(sums[1], sums[2]))
        else:
            state = tuple(own + factors[0] * x for own, x in zip(added, state, strict=True))
        record(segment).store_state(part, state)
        return state, next_added, tuple(loaded), (factors[1], later)

    # From zeros, the state after the first segment is its E.
    begin = pick(initial.address != 0, first, first + 1)

    def links() -> None:
        state = either(initial.address != 0, load_initial, lambda: record(first).state(part), zeros())
        factors = record(begin).factor(), record(begin + 1).factor()
        transition = tuple(record(begin).transition(b, factors[0]) for b in blocks)
        fold(begin, stop, 1, link, (state, record(begin).state(part), transition, factors))

    when((begin < stop) | (initial.address != 0), links)
    meet()
