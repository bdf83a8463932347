"""The launches of a chunked pass: `plan`, then `summary`'s two kernels if a sequence may be cut, and the `sweep`."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint8, cute
from cutlass.cute.runtime import make_fake_compact_tensor

from cula_kernels.chunked import plan
from cula_kernels.chunked.problem import NO_POOL, NO_PROBLEM, Problem, Shape, States, flatten, unflatten
from cula_kernels.chunked.rule import ChunkRule, Retracer
from cula_kernels.chunked.summary import chain, chain_layout, summarise, summary_ring
from cula_kernels.chunked.sweep import Forward, Sweep, Task, sweep_ring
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

    def own_problem(self, integers: Bundle) -> tuple[Problem, Int32]:
        """What this block works on, and its index among the blocks that do."""
        return self.problem(integers), cute.arch.block_idx()[0]

    def retracer(self) -> Retracer:
        return self.rule

    def task(self, integers: Bundle) -> Task:
        return Forward(self.rule)

    def launch(self, integers: Bundle, scale: Float32, constant: Float32, stream: CUstream) -> None:
        problem, shape, arguments = self.problem(integers), self.rule.shape, (integers, scale, constant)

        def start(kernel: Any, blocks: Any, threads: int, shared: int, resident: int | None = None) -> None:
            launch_blocks(kernel, stream, self.directions * Int32(blocks), threads, shared, resident)

        def find_entry_states() -> None:
            ring = summary_ring(self.retracer())
            start(self.summarise(*arguments), problem.summaries, ring.threads, ring.layout.size)
            blocks = cutlass.min(problem.sequences * problem.heads, problem.blocks) * (shape.value_size // 16)
            start(self.chain(integers), blocks, 2 * shape.key_size, chain_layout(shape).size, 512)

        launch_blocks(self.plan(integers), stream, Int32(1), plan.THREADS, plan.SHARED.size)
        when(problem.summaries > 0, find_entry_states)

        def sweep_whole() -> None:
            ring = sweep_ring(self.rule)
            start(self.sweep(*arguments), problem.blocks, ring.threads, ring.layout.size)

        def sweep_halves() -> None:
            ring = sweep_ring(_halved(self.rule), halved=True)
            start(self.halves(*arguments), 2 * problem.blocks, ring.threads, ring.layout.size)

        if self.has_halves(self.rule):
            branch(problem.halves != 0, sweep_halves, sweep_whole)
        else:
            sweep_whole()

    @classmethod
    def has_halves(cls, rule: ChunkRule) -> bool:
        """Whether it heeds `Problem.halves`."""
        return (
            cls is PrefillKernel
            and rule.costs.prefers_halves
            and rule.shape.pitch == rule.shape.value_size == 128
        )

    @cute.kernel
    def plan(self, integers: Bundle) -> None:
        plan.Planner(self.problem(integers), self.rule.costs).run()

    @cute.kernel
    def summarise(self, integers: Bundle, scale: Float32, constant: Float32) -> None:
        summarise(self.retracer(), *self.own_problem(integers), scale, constant, queries=self.directions > 1)

    @cute.kernel
    def chain(self, integers: Bundle) -> None:
        chain(self.rule, *self.own_problem(integers))

    @cute.kernel
    def sweep(self, integers: Bundle, scale: Float32, constant: Float32) -> None:
        Sweep(self.rule, self.task(integers), *self.own_problem(integers)).run(scale, constant)

    @cute.kernel
    def halves(self, integers: Bundle, scale: Float32, constant: Float32) -> None:
        rule, block = _halved(self.rule), cute.arch.block_idx()[0]
        problem = _from_value(self.problem(integers), rule.shape, (block & 1) * rule.shape.value_size)
        Sweep(rule, Forward(rule), problem, block >> 1, halved=True).run(scale, constant)


def _halved(rule: Any) -> Any:
    size = rule.shape.value_size
    return replace(rule, shape=replace(rule.shape, value_size=size // 2, whole_size=size))


def _from_value(problem: Problem, shape: Shape, first: Int32) -> Problem:
    """`problem` for the values from the `first` on."""

    def moved(states: States) -> States:
        offset = 4 * first * pick(states.v_first != 0, Int32(shape.key_size), 1)
        return states._replace(address=states.address + pick(states.address != 0, offset, 0))

    v, o = (each._replace(address=each.address + 2 * first) for each in (problem.v, problem.o))
    return problem._replace(v=v, o=o, initial=moved(problem.initial), final=moved(problem.final))


class PoolKernel(PrefillKernel):
    """The forward pass with a `Pool`."""

    width = len(flatten(NO_PROBLEM))

    def problem(self, integers: Bundle) -> Problem:
        return unflatten(NO_PROBLEM, integers)._replace(reverse=0)


def without_pool(problem: Problem) -> Problem:
    """`problem` with constants for what only serving needs, so that no code is made for that."""
    initial, final = (each._replace(in_bf16=0) for each in (problem.initial, problem.final))
    return problem._replace(initial=initial, final=final, pool=None)


def launch_blocks(
    kernel: Any, stream: CUstream, blocks: Int32, threads: int, shared: int, resident: int | None = None
) -> None:
    """Not a dependent launch: on an H100 that left blocks badly placed, and some sweeps took twice as long."""
    kernel.launch(
        grid=(blocks, 1, 1), block=(threads, 1, 1), smem=shared, stream=stream, **launch_bounds(resident)
    )
