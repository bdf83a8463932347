"""`rms_norm_gated` and its gradients, against float64."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from cula_core.errors import ArgumentError
from cula_kernels import rms_norm_gated
from cula_kernels.runtime.norm import Norming
from tests.kernels.layer_cases import ROUNDING, assert_as_exact, differentiated, norm
from tests.kernels.prefill_cases import relative_rms

pytestmark = [pytest.mark.gpu, pytest.mark.simulated("sm_90a")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_call(*shape, dtype=torch.bfloat16, **more):
    x, g = torch.randn(2, *shape, device="cuda").to(dtype)
    return {"x": x, "g": 3 * g, "weight": torch.randn(shape[-1], device="cuda"), "bias": None, **more}


def check(call):
    return assert_as_exact(rms_norm_gated, norm, call, (torch.randn_like(call["x"]),))


@pytest.mark.parametrize(
    "shape",
    [
        (2, 9, 3, 128),
        (1, 1, 16, 128),
        (2, 0, 3, 128),
        (37, 128),
        (2, 2, 2, 3, 128),
        (3, 5, 192),
        (7, 520),
        (75, 8),
    ],
    ids=str,
)
def test_any_shape(shape):
    check(make_call(*shape))


def test_a_vector():
    call = make_call(128)
    assert relative_rms(rms_norm_gated(**call), norm(**call)) < 2 * ROUNDING[torch.bfloat16]


@pytest.mark.parametrize(("size", "dtype"), [(96, torch.float16), (1024, torch.float32)])
def test_a_bias_and_a_sigmoid_in_other_dtypes(size, dtype):
    bias = torch.randn(size, device="cuda").to(dtype)
    check(make_call(11, size, dtype=dtype, activation="sigmoid", eps=0.1) | {"weight": None, "bias": bias})


def test_an_eps_of_zero():
    """The rows that fill a block up are zeros, whose norm would be NaN."""
    check(make_call(3, 128, eps=0.0))


def test_a_group_that_takes_many_rounds(monkeypatch, unprepared):
    monkeypatch.setattr(Norming, "slices", lambda *_: 2)
    check(make_call(2, 23, 3, 128))


def test_strided_tensors_give_the_same_bits():
    call = make_call(2, 9, 3, 128)
    seed = torch.ones_like(call["x"])
    expected = differentiated(rms_norm_gated, call, (seed,))
    moved = {
        "x": torch.cat([call["x"][..., :1], call["x"]], 3)[..., 1:],
        "g": torch.cat([call["g"], call["g"]], 2)[:, :, :3],
        "weight": call["weight"].repeat_interleave(2)[::2],
    }
    found = differentiated(rms_norm_gated, call | moved, (seed[:1, :1, :1, :1].expand_as(seed),))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_row_of_zeros_is_padding_whatever_its_gate():
    call = make_call(2, 9, 3, 128)
    call["x"][:, 5:], call["g"][0, 5:], call["g"][1, 5:] = 0, torch.nan, torch.inf
    seed = torch.randn_like(call["x"])
    seed[:, 5:] = 0
    found = differentiated(rms_norm_gated, call, (seed,))
    assert all(x.isfinite().all() for x in found.values())
    assert not found[0][:, 5:].any()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float32])
def test_the_sum_with_a_residual_is_the_second_result(dtype):
    call = make_call(37, 128)
    residual = dtype and torch.randn_like(call["x"], dtype=dtype)
    y, total = rms_norm_gated(**call, residual=residual, prenorm=True, residual_in_fp32=True)
    exact = call["x"].double() + (residual if dtype else 0)
    assert (y.dtype, total.dtype) == (torch.bfloat16, dtype or torch.float32)
    assert relative_rms(total, exact) < ROUNDING[total.dtype]
    assert relative_rms(y, norm(**call | {"x": exact})) < ROUNDING[y.dtype]


def test_new_sizes_compile_nothing(launches):
    for shape in ((2, 9, 3), (1, 40, 5), (4, 2, 2)):
        rms_norm_gated(**make_call(*shape, 128))
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: make_call(3, 100), "D a multiple of 8, up to 1024"),
        (lambda call: make_call(3, 2048), "D a multiple of 8, up to 1024"),
        (lambda call: {"g": call["g"][:2]}, r"g has shape \[2, 128\]"),
        (lambda call: {"weight": call["weight"][:64]}, r"weight has shape \[64\]"),
        (lambda call: {"activation": "gelu"}, "activation is 'gelu'"),
        (lambda call: {"x": call["x"].double()}, "x is torch.float64"),
        (lambda call: {"g": None}, "g is a NoneType"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    call = make_call(3, 128)
    with pytest.raises(ArgumentError, match=f"rms_norm_gated: .*{message}"):
        rms_norm_gated(**call | change(call))
