"""Under `torch.compile(fullgraph=True)` every public function gives the bits of its eager call."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_kernels
from cula_core.errors import ArgumentError
from tests.kernels import layer_cases, pool_cases, prefill_cases
from tests.kernels.gradient_cases import gradients, seeds_for
from tests.kernels.pool_cases import Layer, cloned

# torch's compiler warns of its own deprecations.
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("default")]

CALLS = {
    "kda_decode": lambda n: pool_cases.make_call(n),
    "gdn_decode": lambda n: pool_cases.with_layer(pool_cases.make_call(n, family="gdn")) | {"null_slot": 0},
    "lightning_decode": lambda n: pool_cases.make_call(n, family="lightning"),
    "gdn_verify": lambda n: pool_cases.packed(pool_cases.make_call(n, length=n, family="gdn"), range(n)),
    "fused_recurrent_gated_delta_rule": lambda n: (
        (call := prefill_cases.make_call("kda", n, gate="ready")) | {"g": call["g"][..., 0]}
    ),
    "kda_verify": lambda n: pool_cases.make_call(n, length=n),
    "lightning_verify": lambda n: pool_cases.make_call(n, length=n, family="lightning"),
    "fused_recurrent_kda": lambda n: prefill_cases.make_call("kda", lengths=range(n), sizes=(64, 128)),
    "fused_recurrent_lightning_attn": lambda n: prefill_cases.make_call("lightning", n),
    **{
        f"{family}_prefill": lambda n, family=family: pool_cases.packed(
            pool_cases.make_call(n, 2, 2, length=n, family=family), range(n)
        )
        for family in pool_cases.FAMILIES
    },
    **{
        f"{family}_verify_states": lambda n, family=family: pool_cases.with_token_states(
            pool_cases.make_call(n, length=n, family=family)
        )
        for family in pool_cases.FAMILIES
    },
    "causal_conv1d": lambda n: {
        "x": torch.randn(n, n, 64, device="cuda").bfloat16(),
        "weight": torch.randn(64, 4, device="cuda"),
        "output_final_state": True,
    },
    "rms_norm_gated": lambda n: {
        **dict(zip("xg", torch.randn(2, n, n, 64, device="cuda").bfloat16(), strict=True)),
        "weight": torch.randn(64, device="cuda"),
        "bias": None,
    },
    "chunk_gated_delta_rule": lambda n: layer_cases.with_layer(
        prefill_cases.make_call("gdn", lengths=range(n))
    ),
    "chunk_kda": lambda n: prefill_cases.make_call("kda", lengths=range(n)),
    "chunk_lightning_attn": lambda n: prefill_cases.make_call("lightning", n) | {"output_final_state": False},
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_same(call, function, compiled):
    eager = cloned(call)
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(compiled(call), function(eager), check_stride=True, **exactly)
    torch.testing.assert_close(call, eager, **exactly)


def test_every_kernel_is_covered():
    assert {
        *CALLS,
        "build_cp_context",
        "commit_drafts",
        "fla",
        "flush_journal",
        "new_journal",
        "precompile",
        "nvfp4_gemm",
        "nvfp4_quantize",
    } == {*cula_kernels.__all__}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=prefill_cases.form(name.split("_")[1])) for name in CALLS]
)
@pytest.mark.simulated(
    "sm_90a", name=["kda_decode", "kda_verify", "lightning_prefill", "fused_recurrent_lightning_attn"]
)
@pytest.mark.simulated("sm_90a", name=["causal_conv1d", "rms_norm_gated"])
def test_one_graph_serves_every_size(name):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def function(call):
        return getattr(cula_kernels, name)(**call)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    assert_same(CALLS[name](7), function, compiled)
    traced = len(graphs)
    assert_same(CALLS[name](5), function, compiled)
    assert len(graphs) == traced
    assert f"torch.ops.cula.{name}" in graphs[-1].code


@pytest.mark.parametrize("mode", ["default", pytest.param("reduce-overhead", marks=pytest.mark.hardware)])
@pytest.mark.parametrize("has_journal", [False, True])
def test_a_serving_step_through_inductor(mode, has_journal):
    """The pool is updated in place, twice, and each kernel sees what the one before it wrote."""

    def step(call):
        tokens = dict(call)
        out, counts = tokens.pop("out"), tokens.pop("counts")
        o, drafts = cula_kernels.kda_verify(**tokens)
        cula_kernels.commit_drafts(
            drafts, call["state"], call["indices"], counts + 1, journal=call["journal"]
        )
        first = {name: tokens[name][:, :1] for name in prefill_cases.TOKENS}
        return cula_kernels.kda_decode(**{**tokens, **first, "v": 2 * o[:, :1]}, out=out)

    compiled = torch.compile(step, fullgraph=True, mode=mode)
    for _ in range(3):
        call = pool_cases.make_call(3, length=4)
        call |= {"out": torch.zeros_like(call["v"][:, :1]), "counts": torch.arange(3, device="cuda")}
        call["journal"] = cula_kernels.new_journal("kda", call["state"]) if has_journal else None
        assert_same(call, step, compiled)


@pytest.mark.simulated("sm_90a")
def test_parameters_that_require_gradients():
    call = pool_cases.make_call()
    call["A_log"].requires_grad_()
    o = torch.compile(cula_kernels.kda_decode, fullgraph=True, backend="aot_eager")(**call)
    assert not o.requires_grad


@pytest.mark.simulated("sm_90a")
def test_a_wrong_call_still_names_its_cause():
    call = pool_cases.make_call()
    with pytest.raises(ArgumentError, match="indices has shape"):
        torch.compile(cula_kernels.kda_decode, fullgraph=True, backend="aot_eager")(
            **call | {"indices": call["indices"][1:]}
        )


def test_an_operator_takes_a_call_that_leaves_out_its_last_arguments():
    call = pool_cases.make_call(family="lightning")
    eager = cloned(call)
    expected = cula_kernels.lightning_decode(**eager)
    o = torch.ops.cula.lightning_decode(
        *map(call.get, ("q", "k", "v", "g_gamma", "state", "indices")), None, None
    )
    assert torch.equal(o, expected)
    assert call["state"]._version > 0
    assert torch.equal(call["state"], eager["state"])


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["chunk_kda", "kda_decode"])
def test_an_exported_program_gives_the_eager_bits(name, strict):
    program = torch.export.export(Layer(name), (CALLS[name](3),), strict=strict).module()
    assert_same(CALLS[name](3), Layer(name), program)
    if name == "chunk_kda":
        call = CALLS[name](3)
        seeds = seeds_for(call)
        assert prefill_cases.same(gradients(call, seeds, program).values(), gradients(call, seeds).values())
