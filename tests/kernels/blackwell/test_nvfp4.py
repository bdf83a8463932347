"""The NVFP4 GEMM and its quantiser, against float64. Cards without the MMA run it under `CULA_BACKEND=emulate`."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_core
from cula_core.errors import ArgumentError
from cula_kernels import nvfp4_gemm, nvfp4_quantize, precompile
from cula_kernels.runtime.launch import compiled
from tests.support import emulator_available

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def dequantize(data, scales):
    """By the byte offsets of the layout that cuBLAS documents for block scales."""
    data, scales = data.cpu().long(), scales.cpu().double().flatten(-5)
    values = E2M1[torch.stack([data & 15, data >> 4], -1).flatten(-2)]
    row, block = torch.arange(values.shape[-2])[:, None], torch.arange(values.shape[-1]) // 16
    tile = row // 128 * (values.shape[-1] // 64) + block // 4
    return values * scales[..., 512 * tile + row % 32 * 16 + row % 128 // 32 * 4 + block % 4]


def operand(*shape):
    """Every code, and scales from 2^-3 to 15."""
    *batch, rows, k = shape
    data = torch.randint(256, (*batch, rows, k // 2), dtype=torch.uint8, device="cuda")
    scales = torch.randint(
        0x20, 0x58, (*batch, rows // 128, k // 64, 32, 4, 4), dtype=torch.uint8, device="cuda"
    )
    return data, scales.view(torch.float8_e4m3fn)


def assert_product(c, a, b, alpha=1.0):
    left, right = alpha * dequantize(*a), dequantize(*b).mT
    assert c.dtype == torch.bfloat16
    assert c.shape == (left @ right).shape
    allowed = 2**-8 * (left @ right).abs() + 2**-18 * (left.abs() @ right.abs())
    assert ((c.cpu() - left @ right).abs() <= allowed).all()


@pytest.fixture(scope="module")
def decisions():
    """The tests share one compile, which `record` sees only if the kernel is not in memory."""
    compiled.cache_clear()
    with emulator_available(), cula_core.record() as made:
        yield made


@pytest.fixture
def gemm(decisions, monkeypatch, request):
    if not cula_core.supports("tma_load"):
        pytest.skip("needs TMA")
    emulated = not cula_core.supports("mma_sync_block_scale")
    if emulated:
        monkeypatch.setenv("CULA_BACKEND", "emulate")
    request.node.user_properties.append(("emulated", bool(emulated)))
    yield nvfp4_gemm
    served = {each.backend == "emulate" for each in decisions if each.op == "mma_sync_block_scale"}
    assert served == {bool(emulated)}


@pytest.mark.gpu
class TestProduct:
    @pytest.mark.parametrize(
        ("batch", "m", "n", "k"), [((), 128, 128, 128), ((), 256, 128, 1280), ((2,), 128, 384, 256)]
    )
    @pytest.mark.simulated("sm_100a", "sm_120a")
    def test_random_codes_and_scales(self, gemm, batch, m, n, k):
        a, b = operand(*batch, m, k), operand(*batch, n, k)
        assert_product(gemm(*a, *b, 0.375), a, b, 0.375)

    @pytest.mark.parametrize("side", [0, 1])
    @pytest.mark.simulated("sm_100a", "sm_120a")
    def test_one_hot_rows_pick_single_values(self, gemm, side):
        """Each k is hit once, in a low or a high nibble."""
        operands, places = [operand(256, 256), operand(256, 256)], torch.randperm(256, device="cuda")
        data = operands[side][0].zero_()
        data[torch.arange(256, device="cuda"), places // 2] = (2 << 4 * (places % 2)).to(torch.uint8)
        exact = dequantize(*operands[0]) @ dequantize(*operands[1]).T
        assert torch.equal(gemm(*operands[0], *operands[1]).cpu(), exact.bfloat16())

    @pytest.mark.simulated("sm_100a", "sm_120a")
    def test_quantised_views_with_alpha_on_the_device(self, gemm):
        x, y = torch.randn(2, 128, 256, device="cuda")
        (*a, a_factor), (*b, b_factor) = nvfp4_quantize(1000 * x), nvfp4_quantize(y)
        c = gemm(a[0].T.contiguous().T, a[1], *b, a_factor * b_factor)
        assert_product(c, a, b, float(a_factor * b_factor))
        assert (c - 1000 * x @ y.T).norm() < 0.15 * c.float().norm()
        assert not gemm(*operand(128, 0), *operand(256, 0)).any()

    @pytest.mark.filterwarnings("default")
    def test_under_torch_compile(self, gemm):
        def product(x, y):
            return gemm(*nvfp4_quantize(x, 0.01)[:2], *nvfp4_quantize(y)[:2], 2.0)

        x, y = torch.randn(2, 128, 128, device="cuda")
        assert torch.equal(product(x, y), torch.compile(product, fullgraph=True, backend="aot_eager")(x, y))

    @pytest.mark.hardware
    def test_a_graph_replays_with_new_values(self, gemm):
        a, b, graph = operand(128, 256), operand(256, 256), torch.cuda.CUDAGraph()
        gemm(*a, *b)
        with torch.cuda.graph(graph):
            c = gemm(*a, *b)
        a[0].random_(256)
        graph.replay()
        assert_product(c, a, b)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": (100, 64)}, "M is 100, which is no multiple of 128"),
        ({"b": (192, 64)}, "N is 192, which is no multiple of 128"),
        ({"a": (128, 32), "b": (128, 32)}, "K is 64, which is no multiple of 128"),
        ({"b": (128, 128)}, r"a is \[128, 64\] and b \[128, 128\]"),
        ({"b": (1 << 23, 64)}, "the limit is 8388480"),
        ({"b_scales": (128, 8)}, r"b_scales has shape \[128, 8\]; pass \[1, 2, 32, 4, 4\]"),
    ],
)
def test_other_shapes_are_refused(changes, message):
    shapes = {
        "a": (128, 64),
        "a_scales": (1, 2, 32, 4, 4),
        "b": (128, 64),
        "b_scales": (1, 2, 32, 4, 4),
    } | changes
    dtypes = [torch.uint8, torch.float8_e4m3fn] * 2
    tensors = [
        torch.empty(shape, dtype=dtype, device="meta")
        for shape, dtype in zip(shapes.values(), dtypes, strict=True)
    ]
    with precompile("sm_120a"), pytest.raises(ArgumentError, match=message):
        nvfp4_gemm(*tensors)


def test_other_types_and_devices_are_refused():
    a = nvfp4_quantize(torch.zeros(128, 128))[:2]
    with pytest.raises(ArgumentError, match="a is on cpu"):
        nvfp4_gemm(*a, *a)
    with pytest.raises(ArgumentError, match=r"a is torch\.float32; pass a tensor of torch\.uint8"):
        nvfp4_gemm(a[0].float(), a[1], *a)
    with pytest.raises(ArgumentError, match="pad its last two axes"):
        nvfp4_quantize(torch.zeros(128, 100))
    with pytest.raises(ArgumentError, match="factor must be a positive number"):
        nvfp4_quantize(torch.zeros(128, 128), 0)


def test_the_quantiser_picks_the_nearest_value_under_each_scale():
    torch.manual_seed(0)
    x = torch.randn(2, 256, 384).double() * torch.rand(2, 256, 24).repeat_interleave(16, -1) * 1e4
    data, scales, factor = nvfp4_quantize(x)
    assert scales.float().max() == 448
    steps = factor * dequantize(torch.full_like(data, 0x22), scales)
    nearest = (x[..., None] - steps[..., None] * E2M1).abs().amin(-1)
    assert ((x - factor * dequantize(data, scales)).abs() <= nearest + 1e-5 * steps).all()
    assert (x - factor * dequantize(data, scales)).norm() < 0.1 * x.norm()


def test_the_quantiser_on_ties_zeros_and_infinities():
    x = torch.zeros(128, 128)
    x[0, :8] = torch.tensor([0.25, 0.75, -1.25, 1.75, 2.5, 3.5, 5, 6])
    x[1, 20] = torch.inf
    result = dequantize(*nvfp4_quantize(x, 1.0)[:2])
    assert result[0, :8].tolist() == [0, 1, -1, 2, 2, 4, 4, 6]
    assert result.isnan().nonzero().tolist() == [[1, k] for k in range(16, 32)]
    assert not result[2:].any()
    assert not dequantize(*nvfp4_quantize(0 * x[2:3].expand(128, 128))[:2]).any()
