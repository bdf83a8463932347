"""A warp-specialised kernel whose schedule is declared in CuTeDSL's Task Scheduling, and whose work is `ops`.

One warp brings rows of 128 floats into a ring in shared memory. Four warps take a row each, and store the base-2
logarithm of its sum of powers of two. It needs CuTeDSL 4.7 and sm_90a, or later ones.

    python examples/task_scheduling.py                          on a GPU
    cula simulate examples/task_scheduling.py                   without one
    cula compare examples/task_scheduling.py:example --run
    cula compare examples/task_scheduling.py:never_released     shows the fault in the schedule
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import torch
from cutlass import Constexpr, Float32, Int32, Int64, cute, pipeline
from cutlass.cute.runtime import from_dlpack
from cutlass.experimental.task_scheduling import consumer_work, domain_loop, producer_work, schedule
from cutlass.experimental.task_scheduling.resources import MemoryResource, PipelineConfig, TaskLocalVariable
from cutlass.experimental.task_scheduling.task import Task
from cutlass.experimental.task_scheduling.task_manager import TaskManager

from cula_core import ops

WARPS, WIDTH, STAGES, TILES = 4, 128, 2, 8
"""A tile has a row for each of the `WARPS` that compute, and a block takes `TILES` of them."""
TILE_BYTES = 4 * WARPS * WIDTH


def tile_of(stage: Any) -> Int64:
    return Int64(cute.arch.block_idx()[0] * TILES + stage.loop_offset)


def over_the_warp(combine: Any, value: Float32) -> Float32:
    for distance in (16, 8, 4, 2, 1):
        value = combine(value, ops.shfl(value, distance, mode="bfly"))
    return value


def log_sum(row: tuple[Float32, ...]) -> Float32:
    top = over_the_warp(ops.fmax, ops.fmax(ops.fmax(*row[:2]), ops.fmax(*row[2:])))
    return top + ops.lg2(over_the_warp(lambda a, b: a + b, sum(ops.ex2(each - top) for each in row)))


@dataclass(kw_only=True)
class Ring(MemoryResource):
    source: Any
    stages: Any
    result: Constexpr[TaskLocalVariable] = TaskLocalVariable.uninitialized()  # noqa: RUF009

    def __post_init__(self) -> None:
        self.result = TaskLocalVariable(dtype=Float32, default=Float32(0))

    @producer_work
    @cute.jit
    def fill(self, stage_info: Any) -> None:
        stage, source = (
            self.stages + TILE_BYTES * stage_info.stage_idx,
            self.source + TILE_BYTES * tile_of(stage_info),
        )
        if ops.elect_sync():
            ops.cp_async_bulk(stage, source, TILE_BYTES, Int32(stage_info.barrier.data_ptr().toint()))

    @consumer_work(returns=result)
    @cute.jit
    def reduce(self, stage_info: Any) -> Float32:
        own = self.stages + TILE_BYTES * stage_info.stage_idx + 16 * cute.arch.thread_idx()[0]
        row = ops.ld_shared(own, num=4, dtype=Float32)
        # The schedule orders the threads. It does not order their loads before the next copy's writes.
        ops.fence_proxy("async", space="shared")
        return log_sum(row)


@dataclass(kw_only=True)
class Output(MemoryResource):
    address: Any

    @producer_work
    @cute.jit
    def store(self, stage_info: Any, *, result: Float32) -> None:
        thread = cute.arch.thread_idx()[0]
        if thread % 32 == 0:
            ops.st_global(self.address + 4 * (WARPS * tile_of(stage_info) + thread // 32), result)


def declare(source: Int64, target: Int64, releases: bool) -> TaskManager:
    """CuTeDSL checks the schedule when the manager is made."""
    threads = [pipeline.CooperativeGroup(pipeline.Agent.Thread, count) for count in (1, 32 * WARPS)]
    barriers = cute.arch.alloc_smem(Int64, 2 * STAGES, alignment=8)
    stages = cute.arch.alloc_smem(Float32, STAGES * WARPS * WIDTH, alignment=128)
    config = PipelineConfig.create_tma_async_pipeline_cfg(STAGES, TILE_BYTES, *threads, barrier_ptr=barriers)
    ring = Ring(name="ring", pipeline_config=config, source=source, stages=Int32(stages.toint()))
    output = Output(name="output", address=target)

    @schedule
    def load(ring: Any) -> None:
        with domain_loop(TILES):
            ring.try_acquire()
            ring.acquire()
            ring.fill()
            ring.commit()

    @schedule
    def compute(ring: Any, output: Any) -> None:
        with domain_loop(TILES):
            ring.try_wait()
            ring.wait()
            result = ring.reduce()
            if releases:
                ring.release()
            output.store(result=result)

    tasks = [
        Task([ring], [output], 0, WARPS, schedule=compute(ring, output), name="compute"),
        Task([], [ring], WARPS, 1, schedule=load(ring), name="load"),
    ]
    return TaskManager(tasks, {output: [ring]}, verbose=False)


@cute.kernel
def kernel(x: cute.Tensor, out: cute.Tensor, releases: Constexpr) -> None:
    manager = declare(Int64(x.iterator.toint()), Int64(out.iterator.toint()), releases)
    manager.setup_resources_and_tasks()
    ops.fence_mbarrier_init()
    ops.barrier_sync(0)
    manager.run()


@cute.jit
def log_sums(x: cute.Tensor, out: cute.Tensor, releases: cutlass.Constexpr = True) -> None:
    """`x` is packed, and its rows are a multiple of `WARPS * TILES`."""
    kernel(x, out, releases).launch(
        grid=(x.shape[0] // (WARPS * TILES), 1, 1), block=(32 * (WARPS + 1), 1, 1)
    )


def example(releases: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
    x, out = 4 * torch.randn(96, WIDTH).cuda(), torch.empty(96, device="cuda")
    log_sums(from_dlpack(x), from_dlpack(out), releases)
    return x, out


def never_released() -> tuple[torch.Tensor, torch.Tensor]:
    return example(releases=False)


if __name__ == "__main__":
    x, out = example()
    torch.testing.assert_close(out, x.double().exp2().sum(1).log2().float())
    print(f"All {len(out)} rows agree with float64.")
