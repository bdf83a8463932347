"""A library's custom operators while CPU tensors pass for CUDA ones, and afterwards."""

# ruff: noqa: E402

from itertools import count

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from cula_core.posing.card import Card
from cula_core.posing.pose import posing_as

NAMESPACES = (f"cula_posing_{i}" for i in count())
KERNELS = {"CPU": lambda x: x + 1, "CUDA": lambda x: x + 2}


def has_kernel(name, key):
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


@pytest.mark.parametrize("keys", [("CPU", "CUDA"), ("CUDA", "CPU")])
def test_the_cuda_kernel_covers_the_cpus_only_inside_a_block(keys):
    library, zero = torch.library.Library(next(NAMESPACES), "DEF"), torch.zeros(())
    with posing_as(Card.typical("sm_90a"), "tested"):
        library.define("add(Tensor x) -> Tensor")
        for key in keys:
            library.impl("add", KERNELS[key], key)
        add = getattr(torch.ops, library.ns).add
        assert add(zero) == 2
    assert add(zero) == 1
    assert has_kernel(f"{library.ns}::add", "CUDA")
    with posing_as(Card.typical("sm_90a"), "tested"):
        assert add(zero) == 2
    assert add(zero) == 1


def test_an_operator_for_cuda_alone_is_left_as_its_library_made_it():
    name = f"{next(NAMESPACES)}::add"
    with posing_as(Card.typical("sm_90a"), "tested"):
        add = torch.library.custom_op(
            name, KERNELS["CUDA"], mutates_args=(), device_types="cuda", schema="(Tensor x) -> Tensor"
        )
        assert add(torch.zeros(())) == 2
    assert (has_kernel(name, "CPU"), has_kernel(name, "CUDA")) == (False, True)
