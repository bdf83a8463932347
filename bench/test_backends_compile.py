"""Compile time under each backend, by op and by kernel. Needs no GPU."""

import time

import pytest

import cula_core
from cula_core.binary import probe
from cula_core.dispatch.query import complete
from cula_core.dispatch.scope import current_registry
from cula_core.spec import targets
from cula_kernels.kda.decode import example

BACKENDS = list(current_registry().backends)
CALLS = 64
"""Calls of the op in its kernel, so that they show beside the fixed cost of a compile."""

COSTLY_RATIO = 1.5
"""A route that takes longer than this beside `asm` must rank below it."""

OPS = {
    "ex2": "sm_90a",
    "shfl": "sm_90a",
    "packed_add": "sm_90a",
    "ld_global": "sm_90a",
    "mma_sync": "sm_90a",
    "tcgen05_ld": "sm_100a",
    "tcgen05_mma": "sm_100a",
}


def repeated(request, operands, out):
    for _ in range(CALLS):
        probe.once(request, operands, out)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op", OPS)
def test_op(benchmark, op, backend):
    benchmark.group = f"compile time: {CALLS} calls of {op}"
    policy = f"{op}={backend}"
    with cula_core.use(policy):
        if (decision := cula_core.explain(op, arch=OPS[op])).backend is None:
            pytest.skip(decision.reason)
    kernel = probe.launcher([probe.Probe(complete(op, (), {}), repeated)])

    artifact = benchmark.pedantic(
        cula_core.compile, kernel, {"arch": OPS[op], "backend": policy}, rounds=5, warmup_rounds=1
    )

    assert [each.backend for each in artifact.decisions] == [backend] * CALLS


@pytest.mark.parametrize("name", current_registry().ops)
def test_no_default_route_is_costly(name):
    """Each sample that the default policy keeps from `asm`, by the least CPU time of up to three compiles."""
    op = current_registry().op(name)
    requests = [op.request(sample) for sample in op.samples]
    arch = max(targets.TESTED, key=lambda arch: sum(arch in op.form(each).targets for each in requests))
    for request in requests:
        if (backend := cula_core.explain(name, arch=arch, **request.arguments).backend) in (None, "asm"):
            continue
        kernel, seconds = probe.launcher([probe.Probe(request, repeated)]), {backend: [], "asm": []}
        for _ in range(3):
            for forced, times in seconds.items():
                start = time.process_time()
                artifact = cula_core.compile(*kernel, arch=arch, backend=f"{name}={forced}")
                times.append(time.process_time() - start)
                assert {each.backend for each in artifact.decisions if each.op == name} == {forced}
            if (ratio := min(seconds[backend]) / min(seconds["asm"])) <= COSTLY_RATIO:
                break
        assert ratio <= COSTLY_RATIO, f"{backend} takes {ratio:.2f} times as long as asm for {request}"


@pytest.mark.benchmark(group="compile time: kda_decode")
@pytest.mark.parametrize("backend", BACKENDS)
def test_decode(benchmark, backend):
    """No backend but `asm` has every op of the kernel, so each is preferred and the rest fall back."""

    def compile_decode():
        return cula_core.compile(*example(), arch="sm_90a", backend=backend)

    decisions = compile_decode().decisions
    accepted = [d for d in decisions if any(c.backend == backend and c.accepted for c in d.candidates)]
    if not accepted:
        pytest.skip(f"{backend} accepts none of the kernel's calls")

    artifact = benchmark.pedantic(compile_decode, rounds=5)

    assert [each for each in artifact.decisions if each.backend == backend] == accepted
    benchmark.extra_info.update(served=len(accepted), calls=len(decisions), registers=artifact.registers)
