"""The examples on the kernels' pages. They run in this process, and so share the other tests' compiled kernels."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_core
import cula_kernels
from tests.test_docs import KERNEL_PAGES, PROGRAMS

pytestmark = [pytest.mark.gpu, pytest.mark.simulated("sm_90a")]


def run(page):
    torch.manual_seed(0)
    exec(compile(PROGRAMS[page], f"docs/{page}", "exec"), {})


@pytest.mark.parametrize("page", KERNEL_PAGES)
def test_the_examples_run(page):
    run(page)


@pytest.mark.filterwarnings("default")  # fla and Triton warn on import
def test_the_example_of_fla_runs():
    pytest.importorskip("fla.ops", reason="needs fla-core and triton")
    cula_kernels.fla.calls(reset=True)
    run("fla.md")


def test_the_example_of_context_parallelism_runs_on_one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        run("parallel.md")
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.simulated("sm_120a")
def test_the_example_of_nvfp4_runs():
    if not cula_core.supports("mma_sync_block_scale"):
        pytest.skip("needs an SM120 card")
    run("blackwell.md")
