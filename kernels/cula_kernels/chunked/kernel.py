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
from cula_kernels.chunked.relay import is_relay, may_relay
from cula_kernels.chunked.rule import ChunkRule, Retracer
from cula_kernels.chunked.stints import direct_blocks
from cula_kernels.chunked.summary import summarise, summary_ring
from cula_kernels.chunked.sweep import Forward, Task, sweep, sweep_rings
from cula_kernels.device.flow import branch, pick, when
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.overlap import admit_next, await_previous, can_overlap, skip_wait, take_over
from cula_kernels.device.ptxas import assembler_options, launch_bounds
from cula_kernels.device.shared import shared_capacity
from cula_kernels.device.warpgroup import has_warpgroups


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
    is_backward = False
    saved_chunks = 0
    """If not 0, it saves for the backward pass, with a checkpoint after every so many chunks."""
    width = len(flatten(NO_PROBLEM)) - len(flatten(NO_POOL))
    """How many of a problem's integers it takes. Each costs a launch host time, and those of the pool come last."""

    def __init__(self, rule: ChunkRule, problem: Any = None) -> None:
        super().__init__(rule, problem or (0,) * self.width)

    def problem(self, integers: Bundle) -> Problem:
        """What is planned."""
        problem = self._simplified(without_pool(unflatten(NO_PROBLEM, (*integers, *flatten(NO_POOL)))))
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
            launch_blocks(
                self.summarise(*arguments), stream, blocks, ring.threads, ring.layout.size, overlaps=True
            )

        def make_plan() -> None:
            launch_blocks(self.plan(integers), stream, 1, plan.THREADS, plan.SHARED.size, overlaps=True)
            when(problem.summaries > 0, find_entry_states)

        rings, blocks = sweep_rings(self.rule), self.directions * Int32(problem.blocks)
        if not self.is_backward:
            direct = direct_blocks(problem, may_pair=len(rings) > 1)
            when(direct == 0, make_plan)
            blocks = pick(direct == 0, blocks, direct)
            own = unflatten(NO_PROBLEM, (*integers, *flatten(NO_POOL)))
            own = own._replace(plan=pick(direct == 0, own.plan, 0), blocks=Int64(blocks))
            integers = flatten(own)[: self.width]
        else:
            make_plan()
        size, cluster = max(each.layout.size for each in rings), 1 + rings[-1].is_clustered
        kernel, threads = self.sweep(integers, scale, constant), rings[0].threads
        launch_blocks(kernel, stream, blocks, threads, size, cluster=cluster, overlaps=not self.is_backward)

    @cute.kernel
    def plan(self, integers: Bundle) -> None:
        """It needs nothing of a convolution, so it runs beside that."""
        problem = self.problem(integers)
        branch(problem.convolvers == 0, await_previous, skip_wait)
        admit_next()
        plan.Planner(problem, self.rule.costs, may_pair=len(sweep_rings(self.rule)) > 1).run()
        await_previous()

    @cute.kernel
    def summarise(self, integers: Bundle, scale: Float32, constant: Float32) -> None:
        take_over()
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
            ticket, queries = cute.arch.make_warp_uniform(ring.ticket()), self.is_backward
            branch(
                ticket < summaries,
                lambda: summarise(self.retracer(), own, ticket, scale, constant, queries=queries),
                lambda: chain(self.rule, own, ticket - summaries),
            )

        when(plan.Plan(problem).chains() > 0, run)

    @cute.kernel
    def sweep(self, integers: Bundle, scale: Float32, constant: Float32) -> None:
        """After `summarise`, only the warps that hold the state need to wait for it."""
        own = self.own_problem(integers, cute.arch.block_idx()[0], Int32(self.problem(integers).blocks))
        branch((own.summaries > 0) & (own.plan != 0) | is_relay(own), skip_wait, await_previous)
        admit_next()
        sweep(self.rule, self.task(integers), own, scale, constant)

    def _simplified(self, problem: Problem) -> Problem:
        """With a constant for `marks` where no call is a relay."""
        return problem if may_relay(self.rule) and has_warpgroups() else problem._replace(marks=0)


class PoolKernel(PrefillKernel):
    """The forward pass with a `Pool`."""

    width = len(flatten(NO_PROBLEM))

    def problem(self, integers: Bundle) -> Problem:
        return self._simplified(unflatten(NO_PROBLEM, integers))._replace(reverse=0)


def without_pool(problem: Problem) -> Problem:
    """`problem` with constants for what only serving needs, so that no code is made for that."""
    initial, final = (each._replace(is_narrow=0) for each in (problem.initial, problem.final))
    return problem._replace(initial=initial, final=final, pool=None)


def launch_blocks(
    kernel: Any,
    stream: CUstream,
    blocks: Int32 | int,
    threads: int,
    shared: int,
    *,
    cluster: int = 1,
    overlaps: bool = False,
) -> None:
    """A launch that `overlaps` is a dependent one, unless two of its blocks could share a multiprocessor.

    Those would crowd onto the first that come free, and on an H100 some sweeps then took twice as long. The backward
    pass's large kernels took 4% longer as dependent launches.
    """
    options = launch_bounds() | ({"cluster": (cluster, 1, 1)} if cluster > 1 else {})
    is_alone = 2 * shared > shared_capacity() or (isinstance(blocks, int) and blocks == 1)
    options["use_pdl"] = overlaps and is_alone and can_overlap()
    kernel.launch(grid=(blocks, 1, 1), block=(threads, 1, 1), smem=shared, stream=stream, **options)
