"""The simulator notices the faults that it is trusted to rule out. `tests/ops --simulate` judges its values."""

# ruff: noqa: E402

import platform
import shutil

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if platform.machine() != "x86_64" or not shutil.which("gcc"):
    pytest.skip("the simulator needs x86-64 and gcc", allow_module_level=True)

from cutlass import Int32, Int64, cute

import cula_core
from cula_core import ops
from cula_core.simulator.errors import NotModelledError, SimulationError
from cula_core.simulator.session import simulate
from cula_kernels.device.flow import when

THREADS = 64


def run(body, shared_bytes=4 * THREADS, **settings):
    """What each thread's `body(thread, shared, out)` returns."""

    @cute.kernel
    def kernel(out: Int64):
        thread = cute.arch.thread_idx()[0]
        ops.st_global(out + 4 * thread, body(thread, cute.arch.get_dyn_smem(Int32, 16), out))

    @cute.jit
    def launch(out: Int64):
        kernel(out).launch(grid=(1, 1, 1), block=(THREADS, 1, 1), smem=shared_bytes)

    with simulate(**settings):
        out = torch.zeros(THREADS, dtype=torch.int32, device="cuda")
        cula_core.compile(launch, Int64(0), backend="asm")(out.data_ptr())
        return out.tolist()


def mirror(barrier):
    def body(thread, shared, _):
        ops.st_shared(shared + thread, thread)
        barrier()
        return ops.ld_shared(shared + (THREADS - 1 - thread))

    return body


@pytest.mark.parametrize("reverse", [False, True])
def test_a_missing_barrier_changes_the_result(reverse):
    mirrored = list(range(THREADS))[::-1]
    assert run(mirror(cute.arch.sync_threads), reverse=reverse) == mirrored
    assert run(mirror(cute.arch.sync_warp), reverse=reverse) != mirrored


def test_a_copy_that_is_not_awaited_has_not_landed():
    def copy(wait):
        def body(thread, shared, out):
            ops.st_shared(shared + thread, Int32(1))
            ops.cp_async(shared + thread, out + 4 * thread, size=4)
            ops.cp_async_commit_group()
            wait()
            return ops.ld_shared(shared + thread)

        return body

    assert set(run(copy(lambda: ops.cp_async_wait_group()))) == {0}
    assert set(run(copy(lambda: None))) != {0}


def half_arrive(thread, *_):
    when(thread < 32, lambda: ops.barrier_sync(1, 64))
    ops.barrier_sync(2, 64)
    return thread


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda thread, _, out: ops.ld_global(out + 4 * thread + 4), "out of bounds of every live tensor"),
        (lambda thread, shared, _: ops.ld_shared(shared + thread + 1), "out of bounds of the 256 bytes"),
        (lambda _, __, out: ops.ld_global(out + 4, num=2)[0], "not aligned to 8 bytes"),
        (half_arrive, "deadlock"),
    ],
)
def test_a_fault_names_its_instruction(body, message):
    with pytest.raises(SimulationError, match=rf"(?s){message}.*PTX line \d+"):
        run(body)


def test_shared_memory_is_the_cards():
    assert run(lambda thread, *_: thread, 100 << 10) == list(range(THREADS))
    with pytest.raises(SimulationError, match="sm_120a has 101376"):
        run(lambda thread, *_: thread, 100 << 10, arch="sm_120a")


def test_an_unknown_instruction_is_not_skipped():
    with pytest.raises(NotModelledError, match="tcgen05"):
        run(lambda thread, *_: ops.tcgen05_ld(thread, num=1, shape="16x64b"), arch="sm_100a")
