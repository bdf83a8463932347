"""Shares a launch's work out among the multiprocessors, on the device and from the real lengths.

A *segment* is a run of a sequence's chunks whose entry state is known before the sweep. Most sequences are one
segment. One that alone would outlast a block's fair share is cut into several, and `summary` finds their entry states.

Every head of every segment is then laid on one line, by its cost, and each block gets an equal *share* of the line.
No segment is longer than a share, so at most two blocks have part of it. A block works through its share from the far
end. It thus begins with the opening chunks of a segment, and hands their state to the next block, which comes to the
rest of that segment last. This is McNaughton's wrap-around rule. Nothing is computed twice, and the state travels in
fp32, so a handover changes no bit.

A card may start blocks in any order, and need not have room for all at once. So a block's work follows from the
*ticket* that it draws when it starts, and it waits only for blocks with earlier tickets, which are running or done.

Where that ends sooner, no sequence is cut, and there are half as many shares, each taken by a `pair` of blocks. A short
call has no plan at all: see `stints`.

Costs are counted in the time that a sweep takes for one chunk.
"""

from dataclasses import dataclass
from operator import add
from typing import Any, Final, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cula_core import ops
from cula_kernels.chunked.pool import NO_SLOT, is_pooled, slot_of
from cula_kernels.chunked.problem import CHUNK, Integer, Problem, Work
from cula_kernels.device.bounds import clamped
from cula_kernels.device.flow import either, fold, pick, when
from cula_kernels.device.math import ceil_div, mod
from cula_kernels.device.scan import Scanner
from cula_kernels.device.shared import Array, Struct, dynamic_shared

THREADS: Final = 256
"""The threads of the planning block. A sweep has fewer blocks than this, and a launch no more summarised segments."""

UNCUT_CHUNKS: Final = 32
"""A sequence of no more chunks than this is never cut. Nor is one of twice as many in a direct call of pairs."""

LASTING: Final = 1 << 16
"""Each warp that has stored its part of a summary adds 1 to `Plan.finished`, and this too unless M has vanished."""

_CUT_COST: Final = 6
"""Of starting a wave of summaries, and again of starting to chain them."""

_MOST_HOLDERS: Final = 12

_TABLES: Final = Struct(
    counts=Struct(summarised=4, chains=4, is_paired=8),
    shares=Array(THREADS, 8),  # where each begins on the line: see `each_stint`
    chains=Array(THREADS, 16),  # for each sequence that is cut, a `Chain`
    handed=Array(
        2, Array(THREADS, Array(_MOST_HOLDERS, 4))
    ),  # by direction, block and warp: 1 once it has handed its state over
    finished=Array(2, Array(THREADS, 4)),  # by direction, and head of a chain: see `LASTING`
    tickets=Array(2, Struct(summary=4, sweep=4)),  # by direction: the counters that `draw` takes
    segments=0,  # a `Segment` for the end of each sequence, and then those that are summarised
)
SHARED: Final = Struct(totals=Array(THREADS // 32, 4), long=Array(THREADS, 16), firsts=Array(THREADS, 4))


class Costs(NamedTuple):
    """How a recurrence's time goes, as measured on an H100."""

    summary: float
    """Of summarising a chunk."""
    link: float
    """Of chaining a summary."""
    state: int = 3
    """Of loading or storing a state."""
    pair: float = 0
    """Of a chunk, if a pair of blocks takes it. With 0 none ever does."""
    prepares_little: bool = False
    """Whether preparing is so cheap that four warps keep up, and a pair had better repeat it than share it."""
    prefers_warpgroups: bool = False
    """Whether its sweep is faster with the state in two warpgroups than in four warps."""
    guests: int = 3
    """See `SharedRing`. With fewer, its preparers wait less for a stage."""
    microseconds: float = 0
    """Those of a cost of 1. With 0 no call is a `relay`."""
    keys_for_192: int = 0
    """The largest K at which one launch on Hopper has the registers for a V of 192, in both passes."""

    def cut(self, share: float) -> float:
        """The least for each chunk of whole rows that are cut, if their heads are that `share` of the blocks."""
        return share * (1 + self.summary * (1 - share))


class Segment(NamedTuple):
    sequence: Int32
    start: Int32
    """The sequence's first token."""
    length: Int32
    """The sequence's tokens, or 0 for a padded row."""
    first: Int32
    """How many of the sequence's chunks the state passes through before this segment."""
    chunks: Int32
    previous: Int32
    """The summarised segment before it. In its place the first of chain c has `-2 - c`, and an uncut sequence -1."""
    position: Int32
    """The cost of one head of all segments before it in the table."""
    cost: Int32

    def work(self, problem: Problem, head: Int32) -> Work:
        """The whole sequence."""
        return Work.whole(problem, self.sequence, head, self.start, self.length)


class Chain(NamedTuple):
    """The summarised segments of one sequence."""

    sequence: Int32
    first: Int32
    count: Int32


def plan_bytes(sequences: int) -> int:
    return -(-(_TABLES.size + 32 * (sequences + THREADS)) // 256) * 256


@dataclass(frozen=True)
class Plan:
    """The tables in global memory."""

    problem: Problem

    @property
    def tables(self) -> Any:
        return _TABLES.at(self.problem.plan)

    def is_paired(self) -> Boolean:
        return ops.ld_global(self.tables.counts.is_paired)[0] != 0

    def chains(self) -> Int32:
        return ops.ld_global(self.tables.counts.chains)[0]

    def segment(self, index: Integer) -> Segment:
        return Segment(*(x for half in (0, 16) for x in ops.ld_global(self.entry(index) + half, num=4)))

    def summarised(self, index: Int32) -> Segment:
        return self.segment(Int32(self.problem.sequences) + index)

    def chain(self, index: Int32) -> Chain:
        return Chain(*ops.ld_global(self.tables.chains[index], num=4)[:3])

    def entry(self, index: Integer) -> Int64:
        return self.tables.segments + 32 * Int64(index)

    def finished(self, chain: Int32, head: Int32) -> Int64:
        return self.tables.finished[self.problem.reverse][chain * Int32(self.problem.heads) + head]

    def handed(self, block: Int32, warp: Int32) -> Int64:
        return self.tables.handed[self.problem.reverse][block][warp]

    @property
    def tickets(self) -> Any:
        return self.tables.tickets[self.problem.reverse]


def is_drawer() -> Boolean:
    """Whether this thread draws its block's ticket. Another warp sets the barriers up meanwhile."""
    return cute.arch.thread_idx()[0] == 32


def draw(counter: Int64, amount: Int32 | int = 1) -> Int32:
    """Add to a counter of the tables. One thread does, and gets what it held."""
    ticket: Int32 = either(is_drawer(), lambda: ops.atom(counter, Int32(amount)), lambda: Int32(0), Int32(0))
    return ticket


def announce(counter: Int64, lane: Int32, amount: Int32 | int = 1) -> None:
    """Add to a counter of the tables, for other blocks to see after all that this warp has stored."""
    ops.fence()
    cute.arch.sync_warp()
    when(lane == 0, lambda: ops.red(counter, Int32(amount), sem="release"))


def bound(problem: Problem, index: Int32) -> Int32:
    """An entry of `cu_seqlens`, or its last, within the tokens."""
    return clamped(problem.bounds.load(cutlass.min(index, Int32(problem.sequences))), 0, problem.length)


def live_tokens(problem: Problem, sequence: Int32, tokens: Int32) -> Int32:
    """None for a padded row."""
    if problem.pool is None:
        return tokens
    return pick(
        slot_of(problem, cutlass.min(sequence, Int32(problem.sequences) - 1)) == NO_SLOT, Int32(0), tokens
    )


class Planner:
    """The kernel of one block that fills the tables."""

    def __init__(self, problem: Problem, costs: Costs, *, may_pair: bool) -> None:
        self.may_pair = may_pair
        self.problem, self.costs, self.plan = problem, costs, Plan(problem)
        self.thread, self.shared = cute.arch.thread_idx()[0], SHARED.at(dynamic_shared())
        self.scanner = Scanner(self.shared.totals, THREADS // 32)
        self.sequences, self.heads, self.blocks = map(
            Int32, (problem.sequences, problem.heads, problem.blocks)
        )

    def run(self) -> None:
        for direction in (0, 1):
            for warp in range(0, _MOST_HOLDERS, 4):
                ops.st_global(self.plan.tables.handed[direction][self.thread][warp], (0,) * 4)
            ops.st_global(self.plan.tables.finished[direction][self.thread], Int32(0))
        when(self.thread == 0, lambda: ops.st_global(self.plan.tables.tickets[0].summary, (0,) * 4))
        total, longest = self._read_bounds()

        # Short segments make a long chain, so below the square root of the longest they cost more than they save.
        root = Int32(
            Float32(longest) * ops.rsqrt(Float32(longest + 1) * ((1 + self.costs.summary) / self.costs.link))
        )
        fair = ceil_div(total * self.heads, self.blocks)
        alone = cutlass.max(fair, longest)
        paired = Int32(Float32(cutlass.max(2 * fair, longest)) * self.costs.pair) if self.may_pair else alone
        limit = cutlass.max(cutlass.max(fair, root), 8)
        may_cut = (self.problem.summaries > 0) & (longest > cutlass.max(limit + 2 * _CUT_COST, UNCUT_CHUNKS))
        uncut = (Int32(0), Int32(0), Int32(0), Int32(0))
        chains, summarised, position, dearest = either(
            may_cut, lambda: self._cut(limit, longest, cutlass.min(alone, paired)), lambda: uncut, uncut
        )
        is_paired = pick((chains == 0) & (paired < alone), Int32(1), 0)
        counts = summarised, chains, is_paired, 0
        when(self.thread == 0, lambda: ops.st_global(self.plan.tables.counts.summarised, counts))
        line = self._place(pick(chains > 0, limit, longest), summarised, position, dearest)
        self._share(self.blocks >> is_paired, summarised, *line)

    def _read_bounds(self) -> tuple[Int32, Int32]:
        """Write each sequence's start and length. Returns the cost of one head of all, and the most chunks of any."""
        problem, length = self.problem, Int32(self.problem.length)

        def tile(first: Int32, carried: tuple[Int32, ...]) -> tuple[Int32, ...]:
            (reached, total, longest), sequence = carried, first + self.thread

            def packed() -> tuple[Int32, ...]:
                own, following = bound(problem, sequence), bound(problem, sequence + 1)
                before, after = self.scanner.scan(own, cutlass.max, reached)
                start = cutlass.max(before, own)
                return after, start, cutlass.max(following - start, 0)

            whole = (reached, Int32(0), length)
            reached, start, tokens = either(problem.bounds.address != 0, packed, lambda: whole, whole)
            tokens = live_tokens(problem, sequence, tokens)
            is_real, chunks = sequence < self.sequences, ceil_div(tokens, CHUNK)
            when(is_real, lambda: ops.st_global(self.plan.entry(sequence), (sequence, start, tokens, 0)))
            return reached, total + pick(is_real, self._cost(chunks), 0), cutlass.max(longest, chunks)

        _, total, longest = fold(0, self.sequences, THREADS, tile, (Int32(0),) * 3)
        return self.scanner.reduce(total, add), self.scanner.reduce(longest, cutlass.max)

    def _cut(self, limit: Int32, longest: Int32, rival: Int32) -> tuple[Int32, ...]:
        """Cut all but the last `limit` chunks of each sequence into segments to summarise, if that beats `rival`.

        Returns how many sequences were cut and into how many such segments, the cost of those, and the dearest's.
        """
        long = self._list_long(limit)
        size, time = self._best_size(long, limit, longest - limit)
        uncut = (Int32(0),) * 4
        pays = time + _CUT_COST + limit < rival
        result: tuple[Int32, ...] = either(
            pays, lambda: (long, *self._write_cuts(long, size)), lambda: uncut, uncut
        )
        return result

    def _list_long(self, limit: Int32) -> Int32:
        """List the sequences of more than `limit` chunks, each with its excess. There are fewer of them than blocks."""

        def tile(first: Int32, count: Int32) -> Int32:
            sequence, start, tokens = self._sequence(first + self.thread)
            excess = ceil_div(tokens, CHUNK) - limit
            index, count = self.scanner.scan(pick(excess > 0, Int32(1), 0), add, count)
            when(
                excess > 0, lambda: ops.st_shared(self.shared.long[index], (excess, sequence, start, tokens))
            )
            return count

        count: Int32 = fold(0, self.sequences, THREADS, tile, Int32(0))
        cute.arch.sync_threads()
        return count

    def _best_size(self, long: Int32, limit: Int32, excess: Int32) -> tuple[Int32, Int32]:
        """The most chunks of a summarised segment, and the time to summarise and chain. Each thread tries one size."""

        def size_of(thread: Int32) -> Int32:
            return Int32((Int64(cutlass.min(limit, excess)) * (thread + 1) + (THREADS - 1)) >> 8)

        size = size_of(self.thread)
        count = fold(
            0, long, 1, lambda i, n: n + ceil_div(ops.ld_shared(self.shared.long[i])[0], size), Int32(0)
        )
        fits = (count <= THREADS) & (count * self.heads <= Int32(self.problem.summaries))
        waves, links = ceil_div(count * self.heads, self.blocks), ceil_div(excess, size)
        time = (
            Float32(waves) * (Float32(size) * self.costs.summary + _CUT_COST)
            + Float32(links) * self.costs.link
            # With more segments than blocks, most blocks take a state over and hand one on.
            + pick((count + long) * self.heads > self.blocks, Float32(2 * self.costs.state), 0)
        )
        # Positive floats order as their bits do, so one maximum finds the least time and the thread that has it.
        rank = pick(fits, (0x7F000000 - ops.bitcast(time, Int32)) & -THREADS | self.thread, 0)
        best = self.scanner.reduce(rank, cutlass.max)
        least = ops.fmin(ops.bitcast(0x7F000000 - best, Float32), 1e9)
        return size_of(mod(best, THREADS)), Int32(least)

    def _write_cuts(self, long: Int32, size: Int32) -> tuple[Int32, ...]:
        """Thread i writes chain i, and summarised segment i."""
        thread, last = self.thread, long - 1
        excess, sequence, _, _ = ops.ld_shared(self.shared.long[cutlass.min(thread, last)], num=4)
        count = pick(thread < long, ceil_div(excess, size), 0)
        first, summarised = self.scanner.scan(count, add)

        def write_chain() -> None:
            ops.st_global(self.plan.tables.chains[thread], (sequence, first, count, 0))
            ops.st_global(self.plan.entry(sequence) + 20, first + count - 1)

        when(thread < long, write_chain)
        ops.st_shared(self.shared.firsts[thread], first)
        cute.arch.sync_threads()

        owner = last_where(long, lambda i: ops.ld_shared(self.shared.firsts[i])[0] <= thread)
        excess, *whole = ops.ld_shared(self.shared.long[owner], num=4)
        index, parts = thread - ops.ld_shared(self.shared.firsts[owner])[0], ceil_div(excess, size)
        each, extra = excess // parts, mod(excess, parts)
        chunks = each + pick(index < extra, Int32(1), 0)
        cost = pick(thread < summarised, self._cost(chunks), 0)
        position, total = self.scanner.scan(cost, add)

        def write_segment() -> None:
            entry = self.plan.entry(self.sequences + thread)
            ops.st_global(entry, (*whole, index * each + cutlass.min(index, extra)))
            ops.st_global(entry + 16, (chunks, pick(index > 0, thread - 1, -2 - owner), position, cost))

        when(thread < summarised, write_segment)
        return summarised, total, self.scanner.reduce(cost, cutlass.max)

    def _place(self, limit: Int32, summarised: Int32, others: Int32, dearest: Int32) -> tuple[Int32, Int32]:
        """Finish the segment that ends each sequence, and move the summarised ones, which cost `others`, behind them.

        Returns the cost of one head of all segments, and that of the dearest.
        """

        def tile(first: Int32, carried: tuple[Int32, Int32]) -> tuple[Int32, Int32]:
            index = first + self.thread
            whole = ceil_div(self._sequence(index)[2], CHUNK)
            chunks, entry = cutlass.min(whole, limit), self.plan.entry(index)
            cost = pick(index < self.sequences, self._cost(chunks), 0)
            position, total = self.scanner.scan(cost, add, carried[0])

            def write() -> None:
                ops.st_global(entry + 12, whole - chunks)
                ops.st_global(entry + 16, chunks)
                when(whole == chunks, lambda: ops.st_global(entry + 20, Int32(-1)))
                ops.st_global(entry + 24, (position, cost))

            when(index < self.sequences, write)
            return total, cutlass.max(carried[1], cost)

        total, dearest = fold(0, self.sequences, THREADS, tile, (Int32(0), dearest))
        position = self.plan.entry(self.sequences + self.thread) + 24
        when(self.thread < summarised, lambda: ops.st_global(position, ops.ld_global(position)[0] + total))
        return total + others, self.scanner.reduce(dearest, cutlass.max)

    def _share(self, shares: Int32, summarised: Int32, total: Int32, dearest: Int32) -> None:
        """Thread b finds where share b begins."""
        heads, line = self.heads, total * self.heads
        size = cutlass.max(ceil_div(line, shares), dearest)
        at = Int32(cutlass.min(Int64(size) * self.thread, Int64(line)))
        row = last_where(
            self.sequences + summarised, lambda i: ops.ld_global(self.plan.entry(i) + 24)[0] * heads <= at
        )
        segment = self.plan.segment(row)
        within = at - segment.position * heads
        point, done = row * heads + within // segment.cost, mod(within, segment.cost) - self.costs.state
        # A handover moves a state twice, which is not worth it for a chunk or two.
        is_whole = (done > 0) & (done > segment.chunks - 2)
        share = pick(is_whole, point + 1, point), pick(is_whole | (done < 2), Int32(0), done)
        ops.st_global(self.plan.tables.shares[self.thread], share)

    def _sequence(self, index: Int32) -> tuple[Int32, ...]:
        """The index, start and length that this thread has written, or zeros past the last sequence."""
        nothing = (Int32(0),) * 3
        found: tuple[Int32, ...] = either(
            index < self.sequences,
            lambda: ops.ld_global(self.plan.entry(index), num=4)[:3],
            lambda: nothing,
            nothing,
        )
        return found

    def _cost(self, chunks: Int32) -> Int32:
        states = (
            pick(each.address != 0, Int32(self.costs.state), 0)
            for each in (self.problem.initial, self.problem.final)
        )
        return chunks + 1 + pick((chunks == 0) & is_pooled(self.problem), Int32(0), sum(states))


def last_where(count: Int32, holds: Any) -> Int32:
    """The last index below `count` for which `holds`, or else 0. It holds for all indices before that one."""

    def halve(_: Int32, known: tuple[Int32, Int32]) -> tuple[Int32, Int32]:
        low, high = known
        middle = (low + high) >> 1
        before = holds(middle)
        return pick(before, middle, low), pick(before, high, middle)

    rounds = (ops.bitcast(Float32(count - 1), Int32) >> 23) - 126
    low: Int32 = fold(0, rounds, 1, halve, (Int32(0), count))[0]
    return low
