"""Each kernel is silent in the forms that the PTX ISA allows, and reported in the others, in either order."""

from functools import partial

import pytest
from cutlass import Int32

from cula_core import inline_ptx, ops
from cula_core.simulator import HazardError
from tests.simulator import memory_model as kernels
from tests.simulator.support import compiled, run

RELAXED = "st.relaxed.gpu.b32 [$0], 1;"
ONE, WARP, TENSOR = {"threads": 1}, {"threads": 32}, {"threads": 128, "arch": "sm_100a"}

# A kernel, its launch, the sum of its results, and for each of its forms the kind of hazard, if it has one.
CASES = [
    (kernels.message, {"blocks": 3}, 7 * 64, [
        ({}, None),
        ({"signal": f"fence.acq_rel.gpu; {RELAXED}", "load": "ld.volatile", "then": "fence.acquire.gpu;"}, None),
        ({"signal": f"st.release.gpu.b32 [$0], 0; {RELAXED}"}, None),
        ({"signal": RELAXED}, "race"),
        ({"signal": "st.volatile.b32 [$0], 1;"}, "race"),
        ({"signal": "membar.gl; st.b32 [$0], 1;"}, "race"),
        ({"signal": f"{RELAXED} membar.gl;"}, "race"),
        ({"signal": f"membar.cta; {RELAXED}"}, "race"),
        ({"signal": "st.release.cta.b32 [$0], 1;"}, "scope"),
        ({"load": "ld.volatile"}, "race"),
        ({"load": "ld.relaxed.gpu", "then": "fence.acq_rel.cta;"}, "race"),
        ({"load": "ld.relaxed.gpu", "then": "fence.release.gpu;"}, "race"),
    ]),
    (kernels.message, {"blocks": 2, "cluster": 2}, 7 * 64, [
        ({"signal": "st.release.cluster.b32 [$0], 1;"}, None),
        ({"load": "ld.acquire.cta"}, "scope"),
    ]),
    (kernels.relay, ONE | {"blocks": 3}, 7, [({}, None), ({"middle": "st.relaxed.gpu.b32 [$0], 2;"}, "race")]),
    (kernels.last_block, ONE | {"blocks": 20}, 190, [
        ({}, None), ({"before": ""}, "race"), ({"after": ""}, "race"), ({"scope": "cta"}, "scope"),
    ]),
    (kernels.overwrite_weights, ONE | {"blocks": 100}, 102400, [({}, None), ({"late": 50}, "race")]),
    (kernels.grid_barrier, WARP | {"blocks": 5}, 32 * 1010, [({}, None), ({"waits": False}, "race")]),
    (kernels.shared_flag, {}, 7 * 64, [
        ({}, None),
        ({"zeroes": False}, "uninitialised"),
        ({"load": "ld.relaxed.cta.shared"}, "race"),
        ({"signal": "st.volatile.shared"}, "race"),
    ]),
    (kernels.histogram, {}, 63 * 64, [({}, None), ({"zeroes": False}, "uninitialised")]),
    (kernels.lanes, WARP, 496, [
        ({}, None),
        ({"is_matrix": True}, None),
        ({"is_matrix": True, "between": ""}, "race"),
        ({"between": "shfl.sync.bfly.b32 v, v, 1, 31, -1; vote.sync.any.pred p, p, -1; elect.sync v|p, -1;"}, "race"),
    ]),
    (kernels.through_mbarrier, {}, 2016, [
        ({"before": "membar.cta;", "sem": "relaxed", "waits": "relaxed", "then": "membar.cta;"}, None),
        ({"sem": "relaxed"}, "race"),
        ({"waits": "relaxed"}, "race"),
    ]),
    (kernels.remote_arrival, WARP | {"blocks": 2, "cluster": 2}, 7 * 64, [
        ({}, None), ({"arrives": "cta"}, "scope"), ({"waits": "cta"}, "scope"), ({"fences": False}, "race"),
    ]),
    (kernels.store_and_load, ONE, 7, [
        ({}, None),
        ({"fence": "fence.proxy.async.shared::cta;"}, "proxy-fence"),
        ({"waits": ".read"}, "early-read"),
        ({"reuses": True}, "reuse"),
    ]),
    (kernels.stored_in_bulk, WARP, 496, [({}, None), ({"waiter": 1}, "reuse")]),
    (kernels.read_back, {}, 7 * 64, [({}, None), ({"nc": True}, "race")]),
    (kernels.copy_in_place, ONE, 7, [({}, None), ({"waits": False}, "reuse")]),
    (kernels.rewritten_map, {}, 7 * 64, [
        ({}, None),
        ({"releases": False}, "proxy-fence"),
        ({"acquires": False}, "proxy-fence"),
        ({"rewrites": True}, "reuse"),
    ]),
    (kernels.two_issuers, TENSOR, 32 * 128, [
        ({}, None), ({"before": False}, "race"), ({"after": False}, "race"), ({"last": False}, "early-read"),
    ]),
    (kernels.released_stage, TENSOR, 16 * 128, [
        ({}, None),
        ({"sem": "relaxed", "fences": True}, None),
        ({"sem": "relaxed"}, "reuse"),
        ({"waits": False}, "reuse"),
    ]),
    (kernels.busy_registers, {"threads": 128}, 16 * 128, [
        ({"early": "mov.b32 a, same;"}, None),
        ({"early": "mov.b32 a, other;"}, "reuse"),
        ({"early": "not.b32 a, other;"}, "reuse"),
        ({"early": "mov.b32 d1, 0;"}, "reuse"),
    ]),
    (kernels.two_groups, {"threads": 128}, 8128, [({}, None), ({"ids": 1}, "barrier")]),
    (kernels.two_arrivals, {}, 2016, [({}, None), ({"ids": 1}, "barrier")]),
    (kernels.skipped_barrier, {}, 752, [({}, None), ({"leaves": False}, "misuse")]),
    (kernels.phases, {}, 2016, [({}, None), ({"answers": False}, "barrier")]),
    (kernels.two_arrivers, {}, 2016, [({}, None), ({"waits": False}, "barrier")]),
    (kernels.traded_registers, {"threads": 384, "min_blocks_per_mp": 1}, 73536, [
        ({}, None), ({"keeps": 48}, "deadlock"), ({"is_late": True}, "deadlock"),
    ]),
]  # fmt: skip


@pytest.mark.parametrize(
    ("body", "launch", "total", "kind"),
    [
        pytest.param(partial(kernel, **form), launch, total, kind, id=f"{kernel.__name__} {form}")
        for kernel, launch, total, forms in CASES
        for form, kind in forms
    ],
)
def test_a_form(body, launch, total, kind):
    rerun = compiled(body, **launch)
    for reverse in (False, True):
        if kind is None:
            assert sum(rerun(reverse=reverse)) == total
            continue
        with pytest.raises(HazardError) as caught:
            rerun(reverse=reverse)
        assert kind in {each.kind for each in caught.value.hazards}, str(caught.value)


def test_a_race_between_blocks_names_both():
    def body(thread, _, data):
        ops.st_global(data + 8, kernels.block())
        return thread

    with pytest.raises(
        HazardError, match=r"(?s)byte 8 of .* 16384 bytes.*block \(2, 0, 0\).*block \(1, 0, 0\)"
    ):
        run(body, threads=1, blocks=3, reverse=True)


def test_a_block_waits_for_a_later_one_only_while_the_card_holds_both():
    rerun = compiled(kernels.grid_barrier, threads=32, blocks=3, shared=200 << 10)
    assert rerun(processors=3)[::32] == [1, 102, 200]
    with pytest.raises(HazardError, match=r"deadlock: .*The card is full"):
        rerun(processors=2)


def test_a_workspace_for_each_multiprocessor_serves_blocks_that_have_one_to_themselves():
    def body(thread, _, data):
        ops.st_global(data + 4 * inline_ptx("mov.u32 $0, %smid;", outputs=(Int32,))[0], kernels.block())
        return kernels.block()

    assert run(body, threads=1, blocks=5, shared=200 << 10, processors=2) == list(range(5))
    with pytest.raises(HazardError, match="race"):
        run(body, threads=1, blocks=5, processors=2)


def test_a_flag_that_nobody_raises_is_a_deadlock():
    with pytest.raises(HazardError, match=r"(?s)deadlock: no thread can go on.\n.*for a flag"):
        run(partial(kernels.message, signal="st.release.gpu.b32 [$0], 2;"), threads=1, blocks=4)


def test_an_unwritten_word_matters_if_only_zero_would_differ():
    with pytest.raises(HazardError, match="uninitialised"):
        run(lambda _, shared, __: Int32(ops.ld_shared(shared)[0] != 0))


def test_a_lane_outside_its_mask_can_be_ignored_and_takes_part():
    shuffle = "shfl.sync.bfly.b32 $0, $1, 16, 31, 0xffff;"
    rerun = compiled(lambda thread, *_: inline_ptx(shuffle, thread, outputs=(Int32,))[0])
    with pytest.raises(HazardError, match=r"misuse: a lane is not in the member mask"):
        rerun()
    assert rerun(ignore="misuse") == [thread ^ 16 for thread in range(64)]


@pytest.mark.parametrize(
    ("copy", "message"),
    [
        (lambda target, shared: ops.st_async(target, (7,) * 4, ops.mapa(shared, 0)), "several blocks"),
        (
            lambda target, shared: ops.cp_async_bulk(target, shared + 64, 16, ops.mapa(shared, 0)),
            "another block",
        ),
    ],
)
def test_a_copy_that_needs_a_neighbour(copy, message):
    def body(thread, shared, _):
        ops.mbarrier_init(shared, 1)
        ops.st_shared(shared + 64, (7,) * 4)
        ops.fence_proxy("async")
        ops.mbarrier_arrive(shared, expect_tx=16)
        copy(ops.mapa(shared + 128, 0), shared)
        kernels.await_phase(shared, 0)
        return ops.ld_shared(shared + 128)[0]

    with pytest.raises(HazardError, match=f"misuse: .*{message}"):
        run(body, threads=1)
