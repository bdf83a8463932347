"""Code that remembers its card, when one simulated card follows another in a process."""

import pytest
from cutlass import Float32
from cutlass.cute.runtime import make_fake_compact_tensor

import cula_core
from tests.simulator.support import torch

scripts = pytest.importorskip("tests.simulator.scripts")
pytest.importorskip("tvm_ffi")


@cula_core.cached
def compiled():
    return scripts.reverse, make_fake_compact_tensor(Float32, (64,)), 0.0


def test_each_card_has_its_own_cached_kernels_and_none_reaches_the_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("CULA_CACHE", "on")
    monkeypatch.setattr("cula_core.binary.cache.cache_directory", lambda _: tmp_path)
    functions = []
    for arch in ("sm_90a", "sm_80", "sm_90a"):
        with cula_core.simulate(arch):
            functions.append(compiled())
            functions[-1](x := torch.arange(64.0, device="cuda"), 0.0)
        assert x[0] == 63
    assert functions[0] is functions[2] is not functions[1]
    assert functions[0] is not compiled(arch="sm_90a")
    assert len(list(tmp_path.glob("*.kernel"))) == 1
