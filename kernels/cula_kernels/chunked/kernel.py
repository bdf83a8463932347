"""The launches of a chunked pass: `plan`, one for `summary` and `chain` if a sequence may be cut, and `sweep`.

A short forward pass is only the last: see `stints`.
"""

from abc import abstractmethod
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint8, cute
from cutlass.cute.runtime import make_fake_compact_tensor

from cula_kernels.chunked import plan
from cula_kernels.chunked.chain import chain
from cula_kernels.chunked.problem import NO_POOL, NO_PROBLEM, Problem, flatten, unflatten
from cula_kernels.chunked.rule import ChunkRule, Retracer
from cula_kernels.chunked.stints import direct_blocks
from cula_kernels.chunked.summary import summarise, summary_ring
from cula_kernels.chunked.sweep import Forward, Task, sweep, sweep_rings
from cula_kernels.device.flow import branch, pick, when
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.ptxas import assembler_options, launch_bounds


class ChunkedFunction(JitFunction):
    """A jit function whose `integers` are the flattened fields of a named tuple like `problem`."""

    crowded = False

    def __init__(self, rule: ChunkRule, problem: Any) -> None:
        self.rule, self.count = rule, len(flatten(problem))
        self.compile_options = assembler_options(crowded=self.crowded)

    def fake_arguments(self) -> tuple[Any, ...]:
        return (
            make_fake_compact_tensor(Uint8, (cute.sym_int64(),)),
            (Int64(0),) * self.count,
            Float32(0),
            Float32(0),
        )

    @cute.jit
    def __call__(
        self, anchor: cute.Tensor, integers: Bundle, scale: Float32, constant: Float32, stream: CUstream
    ) -> None:
        """`anchor` is the call's scratch memory. It tells TVM-FFI the device, and so the stream."""
        self.launch(integers, scale, constant, stream)

    @abstractmethod
    def launch(self, integers: Bundle, scale: Float32, constant: Float32, stream: CUstream) -> None: ...


class PrefillKernel(ChunkedFunction):
    """The forward pass. A backward pass overrides the methods that say what runs, and may run both ways at once."""

    directions = 1
    width = len(flatten(NO_PROBLEM)) - len(flatten(NO_POOL))
    """How many of a problem's integers it takes. Each costs a launch host time, and those of the pool come last."""

    def __init__(self, rule: ChunkRule, problem: Any = None) -> None:
        super().__init__(rule, problem or (0,) * self.width)

    def problem(self, integers: Bundle) -> Problem:
        """What is planned."""
        problem = without_pool(unflatten(NO_PROBLEM, (*integers, *flatten(NO_POOL))))
        return problem if self.rule.reverses else problem._replace(reverse=0)

    def own_problem(self, integers: Bundle, block: Int32, each: Int32) -> Problem:
        """What the `block`th of some blocks works on, where `each` of them go in one direction."""
        return self.problem(integers)

    def retracer(self) -> Retracer:
        return self.rule

    def task(self, integers: Bundle) -> Task:
        return Forward(self.rule)

    def launch(self, integers: Bundle, scale: Float32, constant: Float32, stream: CUstream) -> None:
        problem, arguments = self.problem(integers), (integers, scale, constant)

        def find_entry_states() -> None:
            ring, blocks = (
                summary_ring(self.retracer()),
                self.directions * Int32(problem.summaries + problem.blocks),
            )
            launch_blocks(self.summarise(*arguments), stream, blocks, ring.threads, ring.layout.size)

        def make_plan() -> None:
            launch_blocks(self.plan(integers), stream, Int32(1), plan.THREADS, plan.SHARED.size)
            when(problem.summaries > 0, find_entry_states)

        rings, blocks = sweep_rings(self.rule), self.directions * Int32(problem.blocks)
        if self.directions == 1:
            direct = direct_blocks(problem, may_pair=len(rings) > 1)
            when(direct == 0, make_plan)
            blocks = pick(direct == 0, blocks, direct)
            own = unflatten(NO_PROBLEM, (*integers, *flatten(NO_POOL)))
            own = own._replace(plan=pick(direct == 0, own.plan, 0), blocks=Int64(blocks))
            integers = flatten(own)[: self.width]
        else:
            make_plan()
        size, cluster = max(each.layout.size for each in rings), 1 + rings[-1].is_clustered
        launch_blocks(
            self.sweep(integers, scale, constant), stream, blocks, rings[0].threads, size, cluster=cluster
        )

    @cute.kernel
    def plan(self, integers: Bundle) -> None:
        plan.Planner(self.problem(integers), self.rule.costs, may_pair=len(sweep_rings(self.rule)) > 1).run()

    @cute.kernel
    def summarise(self, integers: Bundle, scale: Float32, constant: Float32) -> None:
        problem, block = self.problem(integers), cute.arch.block_idx()[0]
        summaries, ring = Int32(problem.summaries), summary_ring(self.retracer())
        later = block - self.directions * summaries
        own = self.own_problem(
            integers, pick(later < 0, block, later), pick(later < 0, summaries, Int32(problem.blocks))
        )
        drawn = plan.draw(plan.Plan(own).tickets.summary)

        def run() -> None:
            ring.post(drawn)
            cute.arch.sync_threads()
            ticket, queries = cute.arch.make_warp_uniform(ring.ticket()), self.directions > 1
            branch(
                ticket < summaries,
                lambda: summarise(self.retracer(), own, ticket, scale, constant, queries=queries),
                lambda: chain(self.rule, own, ticket - summaries),
            )

        when(plan.Plan(problem).chains() > 0, run)

    @cute.kernel
    def sweep(self, integers: Bundle, scale: Float32, constant: Float32) -> None:
        own = self.own_problem(integers, cute.arch.block_idx()[0], Int32(self.problem(integers).blocks))
        sweep(self.rule, self.task(integers), own, scale, constant)


class PoolKernel(PrefillKernel):
    """The forward pass with a `Pool`."""

    width = len(flatten(NO_PROBLEM))

    def problem(self, integers: Bundle) -> Problem:
        return unflatten(NO_PROBLEM, integers)._replace(reverse=0)


def without_pool(problem: Problem) -> Problem:
    """`problem` with constants for what only serving needs, so that no code is made for that."""
    initial, final = (each._replace(is_narrow=0) for each in (problem.initial, problem.final))
    return problem._replace(initial=initial, final=final, pool=None)


def launch_blocks(
    kernel: Any, stream: CUstream, blocks: Int32, threads: int, shared: int, cluster: int = 1
) -> None:
    """Not a dependent launch: on an H100 that left blocks badly placed, and some sweeps took twice as long."""
    options = launch_bounds() | ({"cluster": (cluster, 1, 1)} if cluster > 1 else {})
    kernel.launch(grid=(blocks, 1, 1), block=(threads, 1, 1), smem=shared, stream=stream, **options)
