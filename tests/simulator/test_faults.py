"""What ends a launch at once. tests/ops judges the simulator's values."""

import pytest
from cutlass import Int32, cute

from cula_core import inline_ptx, ops
from cula_core.errors import ArgumentError
from cula_core.simulator import HazardError, NotModelledError, SimulationError
from cula_kernels.device.flow import when
from tests.simulator.support import WORDS, run


def test_stmatrix_with_no_state_space_takes_an_offset_as_the_card_does():
    def body(thread, shared, _):
        inline_ptx("stmatrix.sync.aligned.m8n8.x1.b16 [$0], {$1};", shared + 16 * thread, thread)
        cute.arch.sync_threads()
        return ops.ld_shared(shared + 4 * thread)[0]

    assert run(body, threads=32) == list(range(32))


def half_arrive(thread, *_):
    when(thread < 32, lambda: ops.barrier_sync(1, 64))
    ops.barrier_sync(2, 64)
    return thread


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda _, __, data: ops.ld_global(data + 4 * WORDS), "out-of-bounds: .* every live tensor"),
        (lambda thread, shared, _: ops.ld_shared(shared + (16 << 10)), "out-of-bounds: .* the 16384 bytes"),
        (lambda _, __, data: ops.ld_global(data + 4, num=2)[0], "not aligned to 8 bytes"),
        (lambda thread, shared, _: ops.ld_shared(ops.mapa(shared, 1), space="shared::cluster"), "the rank 1"),
        (half_arrive, r"deadlock: .*barrier_sync\(1, 64\).*threads 32-63"),
    ],
)
def test_a_fault_names_its_source_line(body, message):
    with pytest.raises(HazardError, match=rf"(?s){message}.*test_faults.py:\d+"):
        run(body)


def test_a_kernel_that_never_ends_is_stopped():
    def body(thread, *_):
        inline_ptx("{ again: bra again; }")
        return thread

    with pytest.raises(HazardError, match=r"(?s)time-limit: .* 0.1 s .*`time_limit`.*bra again"):
        run(body, time_limit=0.1)


def test_warps_that_arrive_and_exit_count_once():
    def body(thread, shared, _):
        ops.st_shared(shared + 4 * thread, thread)
        when(thread >= 32, lambda: [ops.barrier_arrive(1, 96), ops.exit_thread()])
        ops.barrier_sync(1, 96)
        return ops.ld_shared(shared + 4 * thread + 256)[0]

    assert run(body, threads=96)[:32] == list(range(64, 96))


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a"])
def test_a_block_can_spin_on_an_earlier_blocks_flag(arch):
    def body(thread, _, data):
        block = cute.arch.block_idx()[0]
        spin = "{ .reg .pred p; again: ld.acquire.gpu.b32 $0, [$1]; setp.lt.s32 p, $0, $2; @p bra again; }"
        (seen,) = inline_ptx(spin, data, block, outputs=(Int32,))
        ops.barrier_sync(0)
        when(thread == 0, lambda: ops.st_global(data, block + 1, sem="release"))
        return seen

    assert run(body, arch, blocks=3) == [0] * 64 + [1] * 64 + [2] * 64


def test_a_thread_that_spins_on_a_plain_load_lets_the_others_run():
    def body(thread, _, data):
        when(thread == 63, lambda: ops.st_global(data, Int32(9)))
        spin = "{ .reg .pred p; again: ld.global.cg.b32 $0, [$1]; setp.eq.s32 p, $0, 0; @p bra again; }"
        return inline_ptx(spin, data, outputs=(Int32,))[0]

    assert run(body, ignore="race") == [9] * 64


def test_a_launch_is_within_the_cards_limits():
    assert run(lambda thread, *_: thread, shared=100 << 10) == list(range(64))
    with pytest.raises(SimulationError, match="sm_120a has 101376"):
        run(lambda thread, *_: thread, "sm_120a", shared=100 << 10)
    with pytest.raises(SimulationError, match="whole clusters"):
        run(lambda thread, *_: thread, blocks=3, cluster=2)


def test_an_unknown_instruction_is_not_skipped():
    def body(thread, *_):
        inline_ptx("pmevent 1;")
        return thread

    with pytest.raises(NotModelledError, match=r"(?s)pmevent.*test_faults.py:\d+"):
        run(body)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ignore": "racee"}, "Did you mean 'race'"),
        ({"time_limit": 0}, "positive"),
        ({"processors": 0}, "positive"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ArgumentError, match=message):
        run(None, **settings)
