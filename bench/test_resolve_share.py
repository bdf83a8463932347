"""The share of the decode kernel's compile that goes into resolving its ops. Needs no GPU."""

import statistics
import time

import pytest

import cula_core
from cula_core.dispatch import resolver
from cula_core.dispatch.route import Route
from cula_core.spec import Op
from cula_kernels.kda.decode import example

TARGET_SHARE = 0.02


class Stopwatch:
    """Adds up the time spent inside the functions that it wraps."""

    def __init__(self):
        self.seconds = 0.0
        self.calls = 0

    def wrap(self, function):
        def timed(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds += time.perf_counter() - start
            self.calls += 1
            return result

        return timed


@pytest.mark.benchmark(group="compile of the decode kernel")
def test_resolve_share(benchmark, monkeypatch, capsys):
    """Every round forgets the resolver's earlier answers, and none pays for imports."""
    cula_core.compile(*example(), arch="sm_90a")
    watch, forget, shares = Stopwatch(), resolver.resolve.cache_clear, []
    monkeypatch.setattr(resolver, "resolve", watch.wrap(resolver.resolve))
    rehearsals, rehearsed = Stopwatch(), []
    monkeypatch.setattr(Route, "rehearse", rehearsals.wrap(Route.rehearse))
    monkeypatch.setattr(Op, "describe", watch.wrap(Op.describe))

    def compile_once():
        forget()
        watch.seconds, watch.calls, rehearsals.seconds = 0.0, 0, 0.0
        start = time.perf_counter()
        artifact = cula_core.compile(*example(), arch="sm_90a")
        whole = time.perf_counter() - start
        shares.append((watch.seconds - rehearsals.seconds) / whole)
        rehearsed.append(rehearsals.seconds / whole)
        assert watch.calls >= 2 * len(artifact.decisions) > 0
        return len(artifact.decisions)

    op_calls = benchmark.pedantic(compile_once, rounds=15)
    benchmark.extra_info["resolve_share"] = share = statistics.median(shares)
    with capsys.disabled():
        print(f"\nresolving {op_calls} op calls takes {share:.2%} of the compile")
        print(f"rehearsing their routes takes {statistics.median(rehearsed):.2%} more")
    assert share <= TARGET_SHARE
