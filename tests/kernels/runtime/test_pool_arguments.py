"""Bad arguments to ``kda_decode`` and ``lightning_decode`` raise one clear error and launch nothing."""

# ruff: noqa: E402

import re

import pytest

from cula_core.errors import ArgumentError

torch = pytest.importorskip("torch", exc_type=ImportError)

from tests.kernels.pool_cases import decode, make_call

# The argument, how it is spoilt, and what the error must say.
MISTAKES = [
    ("q", lambda x: x.double(), "q is torch.float64, but the kernel takes torch."),
    ("k", lambda x: x.half(), "k is torch.float16, but with q in torch.bfloat16"),
    ("v", lambda x: x.float(), "v is torch.float32"),
    ("g", lambda x: x.half(), "g is torch.float16"),
    ("beta", lambda x: x.double(), "beta is torch.float64"),
    ("state", lambda x: x.double(), "state is torch.float64"),
    ("indices", lambda x: x.short(), "indices is torch.int16"),
    ("A_log", lambda x: x.double(), "A_log is torch.float64"),
    ("out", lambda x: x.float(), "out is torch.float32"),
    ("q", lambda x: x[:, 0], "q has shape [5, 2, 128], but decode takes one token"),
    ("q", lambda x: x.expand(-1, 2, -1, -1), "q has shape [5, 2, 2, 128]"),
    ("q", lambda x: x[..., :80], "q has head size 80, which has no kernel; use 64, 96 or 128"),
    ("v", lambda x: x[..., :32], "v has head size 32"),
    ("v", lambda x: x[:, :, :3], "HV must be a positive multiple of H"),
    ("q", lambda x: x[:, :, :0], "HV must be a positive multiple of H"),
    ("q", lambda x: x[:1].expand(2**25, -1, -1, -1), "split N"),
    ("k", lambda x: x[:4], "pass [N, 1, H, K] = [5, 1, 2, 128]"),
    ("v", lambda x: x[:4], "v has shape [4, 1, 4, 128]"),
    ("g", lambda x: x[:, :, :2], "pass [N, 1, HV, K] = [5, 1, 4, 128]"),
    ("beta", lambda x: x[..., None], "pass [N, 1, HV] = [5, 1, 4]"),
    ("state", lambda x: x[..., :64], "pass [slots, HV, V, K] = [8, 4, 128, 128]"),
    ("state", lambda x: x.flatten(0, 1), "pass [slots, HV, V, K] = [slots, 4, 128, 128]"),
    ("indices", lambda x: x[:4], "pass [N] = [5]"),
    ("A_log", lambda x: x[:2], "pass [HV] = [4]"),
    ("dt_bias", lambda x: x[:4], "pass [HV * K] = [512]"),
    ("out", lambda x: x[:4], "out has shape [4, 1, 4, 128]"),
    ("indices", lambda x: x.tolist(), "indices is a list; pass a dense torch.Tensor"),
    ("k", lambda x: None, "k is a NoneType"),
    ("v", lambda x: x.to_sparse(), "v is a torch.sparse_coo"),
    ("scale", torch.tensor, "scale is a Tensor; pass a Python float"),
    ("null_slot", float, "null_slot is a float; pass a Python int"),
    ("null_slot", lambda x: 1 << 70, "does not fit 64 bits"),
    ("v", lambda x: x.transpose(0, 1), "pass [N, 1, HV, V] = [5, 1, 4, 128]"),
    ("lower_bound", str, "lower_bound is a str"),
    ("g_gamma", lambda x: x.bfloat16(), "g_gamma is torch.bfloat16"),
    ("g_gamma", lambda x: x[:2], "pass [HV] = [4]"),
    ("g_gamma", lambda x: None, "g_gamma is a NoneType"),
]
MISPLACED = [
    ("state", lambda x: x.cpu(), "state is on cpu, but the kernel runs on CUDA"),
    ("indices", lambda x: x.cpu(), "indices is on cpu, but state is on cuda:0"),
    ("out", lambda x: x.cpu(), "out is on cpu"),
    ("k", lambda x: x.to("meta"), "k is on meta"),
]


def good_call(family, device):
    call = make_call(family=family, gate="bounded", device=device)
    return call | {"out": torch.zeros_like(call["v"]), "scale": 0.1, "null_slot": 0}


def assert_refused(call, name, spoil, message):
    before = call["state"].clone()
    with pytest.raises(ArgumentError, match=re.escape(message)) as caught:
        decode(**call | {name: spoil(call[name])})
    assert caught.value.__context__ is None
    assert torch.equal(call["state"], before)


@pytest.mark.parametrize(("name", "spoil", "message"), [*MISTAKES, MISPLACED[0]])
def test_refused_before_anything_is_compiled(name, spoil, message):
    calls = [call for family in ("kda", "lightning") if name in (call := good_call(family, "cpu"))]
    assert calls
    for call in calls:
        assert_refused(call, name, spoil, message)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["kda", "lightning"])
@pytest.mark.parametrize(
    "mistakes", [MISTAKES, pytest.param(MISPLACED, marks=pytest.mark.hardware)], ids=["values", "devices"]
)
@pytest.mark.simulated("sm_90a")
def test_refused_once_the_kernel_is_cached(family, mistakes):
    call = good_call(family, "cuda")
    decode(**call)
    for mistake in mistakes:
        if mistake[0] in call:
            assert_refused(call, *mistake)
