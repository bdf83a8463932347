"""GPU time for pytest-benchmark, by CUDA-graph replay."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import inf
from statistics import median

import torch

REPLAYED_CALLS = 16
"""The fewest calls in a graph, so that the launch of the graph itself is a small share."""


class DeviceClock:
    """A timer that each replay advances by the GPU time of one of the graph's calls."""

    __name__ = "device_clock"

    def __init__(self) -> None:
        self._seconds = 0.0

    def __call__(self) -> float:
        return self._seconds

    def median_us(self, calls: Sequence[Callable[[], object]], rounds: int = 50) -> float:
        """The time of one of ``calls``, for a target that is a ratio."""
        replay, times = self.replayer(calls), []
        for _ in range(rounds):
            before = self()
            replay()
            times.append(self() - before)
        return median(times) * 1e6

    def replayer(self, calls: Sequence[Callable[[], object]]) -> Callable[[], None]:
        """Capture ``calls`` into a graph, and return a function that replays it on this clock."""
        calls[0]()
        calls = [*calls] * max(1, REPLAYED_CALLS // len(calls))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in calls:
                call()
        flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def replay() -> None:
            # This empties L2, and keeps the GPU busy while the host submits the graph.
            flush.zero_()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            self._seconds += start.elapsed_time(end) / 1e3 / len(calls)

        return replay


CLOCK = DeviceClock()


def time_step(call, *, in_graph):
    """Microseconds, and the share of each kernel. A step that no graph can hold counts as the sum of those.

    Kernels overlap, so one's share is the time for which it runs after all earlier ones have ended.
    """
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(REPLAYED_CALLS):
            call()
        torch.cuda.synchronize()
    kernels, reached = Counter(), -inf
    for each in sorted((x for x in profile.events() if x.device_time), key=lambda x: x.time_range.start):
        start, reached = max(each.time_range.start, reached), max(each.time_range.end, reached)
        kernels[each.name] += (reached - start) / REPLAYED_CALLS
    return CLOCK.median_us([call], rounds=7) if in_graph else kernels.total(), kernels


def peak_mib(call):
    """The most that `call` has allocated at once, its results included, after a first call has tuned it."""
    call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def hold_to_target(benchmark, target_us):
    """Targets are set for the H100 SXM. On any other GPU the time is only reported."""
    benchmark.extra_info["gpu"] = gpu = torch.cuda.get_device_name()
    if "H100 80GB HBM3" in gpu and benchmark.enabled:
        assert benchmark.stats["median"] * 1e6 <= target_us
