"""A norm after heads that forget fast magnifies the rounding of q and k, unless their product keeps its bits."""

# ruff: noqa: E402

from statistics import median

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_kernels
from cula_kernels.runtime.convolution import convolve_qkv
from tests.kernels import layer_cases
from tests.kernels.chunked.test_pool import prefill, tensor
from tests.kernels.gradient_cases import LIMITS, errors
from tests.kernels.layer.test_whole_layer import beyond_limits, ours
from tests.kernels.layer_cases import convolved, differentiated, normed, with_layer
from tests.kernels.prefill_cases import ERROR, families, form, make_call, reference, relative_rms, run, same
from tests.kernels.ranks import ranks

pytestmark = [pytest.mark.gpu, form("lightning-excess"), pytest.mark.simulated("sm_90a")]


def first_layer(family="lightning", seed=0, **sizes):
    """A call and the seeds of its results. A few tokens decide the errors, so every card gets the same draws."""
    torch.manual_seed(seed)
    call = with_layer(make_call(family, heads=16, shift=5, device="cpu", **sizes))
    call |= {"initial_state": None, "output_final_state": False} | ({} if "g" in call else {"layer_idx": 0})
    seeds = torch.randn_like(call["v"]).cuda(), None
    return {name: x.cuda() if torch.is_tensor(x) else x for name, x in call.items()}, seeds


def steep(**sizes):
    """Its output shows what otherwise only the gradients do. SiLU is nearly odd here, so more products cancel."""
    call = first_layer(**sizes)[0]
    return call | {"conv_weight": call["conv_weight"] / 8, "conv_bias": None, "norm_eps": 1e-15}


@pytest.mark.parametrize(
    ("keys", "heads", "dtype"), [(128, 2, torch.bfloat16), (96, 3, torch.float16), (64, 1, torch.bfloat16)]
)
def test_the_excess_makes_up_what_rounding_took(keys, heads, dtype):
    torch.manual_seed(0)
    call = with_layer(
        make_call("lightning", lengths=[70, 0, 3, 21], heads=heads, sizes=(keys, 64), dtype=dtype)
    )
    given = [call[name] for name in "qkv"], call["conv_weight"], call["conv_bias"], call["cu_seqlens"], None
    *plain, nothing = convolve_qkv(*given, with_excess=False)
    q, k, v, excess = convolve_qkv(*given, with_excess=True)
    assert nothing is None
    assert same((q, k, v), plain)
    exact = convolved(call)[0]
    lost = (exact["q"] * exact["k"] - q.double() * k.double()).unflatten(3, (-1, 32)).sum(4)
    assert relative_rms(excess, lost) < 0.01


@pytest.mark.parametrize(
    "sizes",
    [{"length": 70, "batch": 2}, {"lengths": [90, 0, 2, 41], "sizes": (96, 192)}],
    ids=["rows", "packed"],
)
def test_results_and_gradients(sizes):
    call, seeds = first_layer(**sizes)
    found = differentiated(ours, call, seeds)
    assert beyond_limits(found, differentiated(layer_cases.layer, call, seeds, torch.float64)) == {}


@pytest.mark.parametrize("eps", [1e-5, 1e-6])
@pytest.mark.parametrize("family", families())
@pytest.mark.simulated("sm_90a", family="lightning", eps=1e-5)
def test_many_draws(family, eps):
    outputs, gradients = [], []
    for seed in range(20):
        call, seeds = first_layer(family, seed, length=128)
        call["norm_eps"] = eps
        found = errors(
            differentiated(ours, call, seeds), differentiated(layer_cases.layer, call, seeds, torch.float64)
        )
        outputs.append(found[0])
        gradients.append(max(found["q"], found["k"]))
    print(f"output {max(outputs):.4f}; q and k: median {median(gradients):.4f}, largest {max(gradients):.4f}")
    assert max(outputs) < ERROR
    assert median(gradients) < LIMITS["q"] or eps < 1e-5
    assert max(gradients) < 0.02


def test_fp16_inputs_keep_their_bits_without_a_convolution():
    call, seeds = first_layer(length=128, dtype=torch.float16)
    del call["conv_weight"], call["conv_bias"]
    exact = differentiated(
        lambda **each: (normed(each, reference(each)[0]), None), call, seeds, torch.float64
    )
    assert beyond_limits(differentiated(ours, call, seeds), exact) == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_prefill_on_a_pool(dtype):
    call = steep(lengths=[90, 20, 41], dtype=dtype)
    call["g_gamma"] = torch.full((16,), -8.0, device="cuda")
    pool, histories = torch.zeros(2, 16, 128, 128, device="cuda"), torch.zeros(2, 6144, 3, device="cuda")
    o, expected = prefill(call, pool, tensor([1, -1, 0]), conv_state=histories), layer_cases.layer(**call)[0]
    expected[:, 90:110] = 0
    assert relative_rms(o, expected) < ERROR


@pytest.mark.filterwarnings("default")
def test_a_compiled_graph_keeps_the_excess_for_its_backward_pass():
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (40, 53):
        call, seeds = first_layer(length=length, batch=2)
        assert same(
            differentiated(compiled, call, seeds).values(), differentiated(ours, call, seeds).values()
        )


def error_of_a_rank():
    call = steep(lengths=[50, 78])
    context = cula_kernels.build_cp_context([0, 50, 128], layout="zigzag")
    own = {name: context.shard(call[name]) for name in ("q", "k", "v", "output_gate")}
    o, _ = run(call | own | {"cu_seqlens": None, "cp_context": context})
    return relative_rms(o, context.shard(layer_cases.layer(**call)[0]))


def test_across_ranks(tmp_path):
    with ranks(2, tmp_path) as on_each:
        assert max(on_each(error_of_a_rank)) < ERROR
