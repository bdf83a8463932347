"""QuACK's GEMM and its reductions across a cluster, unchanged."""

import pytest

from tests.simulator.libraries.support import assert_near, need, random, torch

# The card's major version, the tile, the cluster, and further arguments. On sm_100 an even cluster_M is a pair of CTAs.
GEMMS = {
    "sm90 multicast": (9, (128, 192), (2, 1), {"pingpong": True}),
    "sm90 multicast both ways": (9, (128, 128), (2, 2), {}),
    "sm100 one CTA": (10, (128, 128), (1, 1), {}),
    "sm100 one CTA of 64 rows": (10, (64, 128), (1, 2), {}),
    "sm100 two CTAs": (10, (256, 256), (2, 1), {"is_dynamic_persistent": True}),
    "sm100 two CTAs of 64 rows": (10, (128, 128), (2, 2), {}),
    "sm120": (12, (128, 128), (1, 1), {"pingpong": True, "is_dynamic_persistent": True}),
}


def product(name, a, b):
    major, tile, cluster, options = GEMMS[name]
    need(major)
    out = torch.empty(1, len(a), len(b), dtype=torch.bfloat16, device="cuda")
    pytest.importorskip("quack.gemm").gemm(a[None], b[None], out, None, None, *tile, *cluster, **options)
    return out[0]


@pytest.mark.parametrize("name", GEMMS)
@pytest.mark.simulated("sm_90a", name="sm90 multicast")
@pytest.mark.simulated("sm_100a", name=[name for name, (major, *_) in GEMMS.items() if major == 10])
@pytest.mark.simulated("sm_120a", name="sm120")
def test_gemm(name):
    a, b = random(600, 712), random(520, 712)
    assert_near(product(name, a, b), a.double() @ b.double().T)


@pytest.mark.parametrize("name", ["sm90 multicast", "sm100 two CTAs", "sm120"])
@pytest.mark.simulated("sm_90a", name="sm90 multicast")
def test_gemm_of_transposed_operands(name):
    a, b = random(200, 264).T, random(200, 328).T
    assert_near(product(name, a, b), a.double() @ b.double().T)


@pytest.mark.parametrize("name", ["sm90 multicast", "sm100 one CTA"])
@pytest.mark.simulated("sm_100a", name="sm100 one CTA")
def test_gemm_in_fp8(name):
    a, b = (random(rows, 272, dtype=torch.float8_e4m3fn) for rows in (264, 200))
    assert_near(product(name, a, b), a.double() @ b.double().T)


@pytest.mark.parametrize("forms", ["mxfp8 mxfp8", "mxfp4 mxfp4", "nvfp4 nvfp4", "mxfp8 mxfp4"])
@pytest.mark.simulated("sm_100a", forms="nvfp4 nvfp4")
def test_block_scaled_gemm(forms):
    need(10, 12)
    gemm = pytest.importorskip("quack.gemm_interface").gemm
    from quack.blockscaled.operand import BlockScaledOperand

    with torch.compiler.set_stance("force_eager"):
        spread = (random(rows, 512) * random(rows, 16).exp().repeat_interleave(32, 1) for rows in (512, 384))
        a, b = map(BlockScaledOperand.quantize, spread, forms.split())
        expected = a.dequantize(torch.float32).double() @ b.dequantize(torch.float32).double().T
    assert_near(gemm(a, b.T, tuned=False), expected)


def test_softmax_across_a_cluster():
    x = random(2, 1 << 16, dtype=torch.float32)
    assert_near(pytest.importorskip("quack.softmax").softmax(x), x.double().softmax(-1), 1e-6)
