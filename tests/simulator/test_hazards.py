"""Working kernels raise nothing, and each is reported once one barrier, fence or wait is taken out of it."""

from functools import partial

import pytest
from cutlass import Int32

import cula_core
from cula_core import inline_ptx, ops
from cula_core.dispatch.scope import current_registry
from cula_core.simulator import HazardError
from cula_kernels.device.flow import when
from tests.simulator import protocols
from tests.simulator.protocols import exchange, neighbours, pipeline, tensor_core, warpgroup
from tests.simulator.support import run, torch, without

LAUNCHES = {
    exchange: ({}, [100 * (63 - (thread ^ 1)) + (thread ^ 32) for thread in range(64)]),
    pipeline: ({}, [32 + 2 * thread for thread in range(32)] * 2),
    neighbours: ({"blocks": 2, "cluster": 2}, [*range(100, 164), *range(64)]),
    warpgroup: ({"threads": 128}, [64] * 128),
    tensor_core: ({"threads": 128, "arch": "sm_100a"}, [32] * 128),
}
# The kind of the report, and the instructions that it names.
FAULTS = [
    (exchange, "barrier after the write", "race", "ld.shared st.shared"),
    (exchange, "barrier after the read", "race", "ld.shared st.shared"),
    (exchange, "warp's barrier", "race", "ld.shared st.shared"),
    (exchange, "wait for the copy", "early-read", "cp.async ld.shared"),
    (exchange, "barrier after the copy", "early-read", "cp.async ld.shared"),
    (pipeline, "barrier after the initialisation", "race", "mbarrier.init mbarrier.arrive"),
    (pipeline, "wait for the full stage", "race early-read uninitialised", "ld.shared"),
    (pipeline, "wait for the empty stage", "misuse deadlock early-read", ""),
    (pipeline, "release of the stage", "deadlock", "mbarrier.try_wait"),
    (pipeline, "proxy fence after the read", "proxy-fence", "ld.shared cp.async.bulk"),
    (pipeline, "warp's barrier before the release", "race", "ld.shared cp.async.bulk"),
    (pipeline, "proxy fence after the write", "proxy-fence", "st.shared cp.async.bulk"),
    (pipeline, "barrier before the store", "reuse", "st.shared cp.async.bulk"),
    (pipeline, "wait for the store before its buffer's reuse", "reuse", "cp.async.bulk st.shared"),
    (pipeline, "wait for the store before the exit", "early-exit", "cp.async.bulk ret"),
    (neighbours, "cluster's barrier after the write", "race", "ld.shared::cluster st.shared"),
    (neighbours, "cluster's barrier before the exit", "early-exit", "ld.shared::cluster ret"),
    (warpgroup, "proxy fence before the wgmma", "proxy-fence", "st.shared wgmma"),
    (warpgroup, "barrier before the wgmma", "race", "st.shared wgmma"),
    (warpgroup, "wgmma.fence", "misuse", "wgmma"),
    (warpgroup, "commit of the wgmma", "early-read", "wgmma add"),
    (warpgroup, "wait for the wgmma", "early-read", "wgmma add"),
    (tensor_core, "proxy fence before the MMA", "proxy-fence", "st.shared tcgen05.mma"),
    (tensor_core, "wait for the store to tensor memory", "early-read", "tcgen05.st tcgen05.mma"),
    (tensor_core, "barrier before the MMA", "reuse", "tcgen05.st tcgen05.mma"),
    (tensor_core, "commit of the MMA", "deadlock", "mbarrier.try_wait"),
    (tensor_core, "wait for the MMA", "early-read", "tcgen05.mma tcgen05.ld"),
    (tensor_core, "wait for the load from tensor memory", "reuse", "tcgen05.ld tcgen05.dealloc"),
    (tensor_core, "barrier before the release of tensor memory", "out-of-bounds", "tcgen05.ld"),
]


def launch(protocol, missing=None, **settings):
    return run(partial(protocol, lambda step: step != missing), **LAUNCHES[protocol][0], **settings)


def hazards(function, *args, **settings):
    with pytest.raises(HazardError) as caught:
        function(*args, **settings)
    return caught.value.hazards


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("protocol", LAUNCHES)
def test_a_working_kernel_raises_nothing(protocol, reverse):
    assert launch(protocol, reverse=reverse) == LAUNCHES[protocol][1]


@pytest.mark.parametrize(
    ("protocol", "missing", "kinds", "opcodes"), FAULTS, ids=[each[1] for each in FAULTS]
)
def test_a_planted_fault_is_reported_with_its_lines(protocol, missing, kinds, opcodes):
    found = hazards(launch, protocol, missing)
    fitting = [
        each
        for each in found
        if each.kind in kinds.split() and all(f"({opcode}" in each.message for opcode in opcodes.split())
    ]
    assert fitting, "\n".join(map(str, found))
    assert len(set(fitting[0].lines)) >= len(opcodes.split())


def test_the_order_of_the_threads_does_not_matter():
    for missing in ("barrier after the read", "warp's barrier"):
        assert "race" in {each.kind for each in hazards(launch, exchange, missing, reverse=True)}


@pytest.mark.parametrize("backend", current_registry().backends)
def test_every_backends_ops_are_seen_at_the_users_line(backend):
    (hazard,) = hazards(launch, exchange, "barrier after the read", backend=backend)
    assert {line.rpartition(":")[0] for line in hazard.lines} == {protocols.__file__}
    assert "ops.ld_shared(shared + 4 * (63 - thread))" in hazard.message
    assert "ops.st_shared(shared + 4 * thread, word)" in hazard.message


def test_a_kind_can_be_ignored():
    assert launch(pipeline, "proxy fence after the read", ignore="Proxy_Fence") == LAUNCHES[pipeline][1]
    assert hazards(launch, pipeline, "proxy fence after the read", ignore=["race", "reuse"])


def test_uninitialised_shared_memory():
    (hazard,) = hazards(run, lambda thread, shared, _: ops.ld_shared(shared + 4 * thread)[0])
    assert hazard.kind == "uninitialised"


def test_uninitialised_words_may_be_read_and_discarded():
    def body(thread, shared, data):
        when(thread < 32, lambda: ops.st_shared(shared + 4 * thread, thread))
        (word,) = ops.ld_shared(shared + 4 * thread)
        return inline_ptx("min.u32 $0, $1, $2;", word, 31 - thread // 32 * 31, outputs=(Int32,))[
            0
        ] + ops.atom(data, Int32(1), space="global")

    assert run(body) == [2 * thread if thread < 32 else thread for thread in range(64)]


def test_threads_may_store_the_same_value_and_add_atomically_in_any_order():
    def body(value, thread, shared, _):
        ops.st_shared(shared, value(thread))
        (seen,) = ops.ld_shared(shared)
        ops.barrier_sync(0)
        ops.red(shared, Int32(1), space="shared")
        ops.barrier_sync(0)
        return seen + ops.ld_shared(shared)[0]

    assert run(partial(body, lambda _: Int32(5))) == [74] * 64
    assert hazards(run, partial(body, lambda thread: thread))[0].kind == "race"


@pytest.mark.parametrize("sem", ["release", "relaxed"])
def test_a_flag_orders_only_what_it_releases(sem):
    def body(thread, shared, data):
        when(thread == 0, lambda: [ops.st_shared(shared, Int32(7)), ops.st_global(data, Int32(1), sem=sem)])
        spin = "{ .reg .pred p; .reg .b32 v; again: ld.acquire.gpu.b32 v, [$0]; setp.eq.b32 p, v, 0; @p bra again; }"
        inline_ptx(spin, data)
        return ops.ld_shared(shared)[0]

    if sem == "release":
        assert run(body, reverse=True) == [7] * 64
    else:
        assert hazards(run, body)[0].kind == "race"


def test_nvfp4_gemm_needs_its_proxy_fence():
    pytest.importorskip("tvm_ffi")
    from cula_kernels import nvfp4_gemm, nvfp4_quantize

    with cula_core.simulate("sm_120a"):
        a, b = (nvfp4_quantize(each)[:2] for each in torch.randn(2, 128, 1280, device="cuda"))
        assert nvfp4_gemm(*a, *b).isfinite().all()
        with without("fence.proxy.async"):
            found = hazards(nvfp4_gemm, *a, *b)
    assert {each.kind for each in found} == {"proxy-fence"}
    assert all("nvfp4.py" in line for line in found[0].lines[1:])
