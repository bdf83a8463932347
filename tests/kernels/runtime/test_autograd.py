"""What a training loop relies on, besides the gradients' values."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import cula_core
from tests.kernels import pool_cases
from tests.kernels.gradient_cases import assert_gradients_match, gradients, seeds_for, training_call
from tests.kernels.prefill_cases import TOKENS, families, form, make_call, run

pytestmark = pytest.mark.gpu
FAMILIES = families("-training")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_size_or_scale_compiles_again_and_runs_repeat_their_bits(family):
    gradients(call := make_call(family, 20), seeds_for(call))
    with cula_core.record() as decisions:
        for call in (make_call(family, 1100), make_call(family, lengths=[5, 100], heads=35) | {"scale": 3}):
            assert_same(gradients(call, seeds := seeds_for(call)), gradients(call, seeds))
    assert decisions == []


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family=["kda", "lightning"])
def test_views_and_broadcast_gradients_give_the_bits_of_contiguous_tensors(family):
    call = make_call(family, 70, batch=2)
    seeds = [each.flatten()[0].expand(each.shape) for each in seeds_for(call)]
    expected = gradients(call, [each.contiguous() for each in seeds])
    assert_same(gradients(call, seeds), expected)
    views = {name: call[name].transpose(0, 2).contiguous().transpose(0, 2) for name in {*TOKENS} & {*call}}
    assert_same(gradients(call | views, seeds), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family="gdn")
def test_one_token_cut_from_a_projection_of_odd_width(family):
    """Such a view counts as contiguous, and tensors made like it get its unaligned strides."""
    call = make_call(family, 1)
    v = call["v"].new_empty(259).as_strided((1, 1, 2, 128), (259, 259, 128, 1)).copy_(call["v"])
    assert_same(run(call | {"v": v}), run(call))
    assert_same(gradients(call | {"v": v}, seeds := seeds_for(call)), gradients(call, seeds))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family=["kda", "lightning"])
def test_padding_gets_zeros_and_is_never_read(family):
    call = training_call(family, lengths=[100, 60, 40], shift=-3)
    call["cu_seqlens"] = torch.tensor([70, 85, 150, 150], device="cuda")
    expected = assert_gradients_match(call, seeds := seeds_for(call))
    for tensor in (seeds[0], *(call[name] for name in {*TOKENS} & {*call})):
        tensor[:, :70] = tensor[:, 150:] = torch.nan
    assert_same(gradients(call, seeds), expected)
    for name in {*TOKENS} & {*call}:
        assert not expected[name][:, :70].any()
        assert not expected[name][:, 150:].any()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a")
def test_nothing_to_do(family):
    call = make_call(family, 0, batch=2)
    found = gradients(call, seeds := seeds_for(call))
    assert_same(found.pop("initial_state"), seeds[1])
    assert not any(each.any() for each in found.values())
    call = make_call(family, 5) | {"cu_seqlens": torch.tensor([0], device="cuda"), "initial_state": None}
    assert not any(each.any() for each in gradients(call, seeds_for(call)).values())


@pytest.mark.simulated("sm_90a")
def test_a_call_is_recorded_whenever_a_gradient_is_wanted_and_only_then():
    call = make_call("kda", 5)
    for name, is_enabled in [("", True), ("v", False), ("v", True), ("A_log", True), ("", True)]:
        leaf = {name: call[name].detach().requires_grad_()} if name else {}
        with torch.set_grad_enabled(is_enabled):
            assert run(call | leaf)[0].requires_grad == bool(name and is_enabled)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family="kda")
def test_activation_checkpointing(family, reentrant):
    call = make_call(family, 40)
    do, _ = seeds_for(call)
    k = call["k"].clone().requires_grad_()
    checkpoint(lambda k: run(call | {"k": 1 * k})[0], k, use_reentrant=reentrant).backward(do)
    assert_same(k.grad, gradients(call, (do, None))["k"])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a")
def test_only_the_inputs_are_kept(family):
    call, kept = make_call(family, 40), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.data_ptr()) or x, lambda x: x):
        run(call | {"q": call["q"].requires_grad_()})
    assert sorted(kept) == sorted(x.data_ptr() for x in call.values() if isinstance(x, torch.Tensor))


@pytest.mark.hardware
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("default")  # torch's compiler warns of its own deprecations
def test_autocast_takes_single_precision_inputs(family, compiled):
    call = make_call(family, 40)
    expected = gradients(call, seeds := seeds_for(call))
    function = torch.compile(run, fullgraph=True) if compiled else run
    with torch.autocast("cuda", torch.bfloat16):
        found = gradients(call | {"q": call["q"].float(), "k": call["k"].float()}, seeds, function)
    assert_same(found, expected | {name: expected[name].float() for name in "qk"})


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("default")
@pytest.mark.simulated("sm_90a", family="kda", backend="aot_eager")
def test_torch_compile_gives_the_eager_bits(family, backend):
    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend=backend)
    for lengths in ([7, 30], [3, 0, 50]):
        call = make_call(family, lengths=lengths, value_heads=2 if family == "lightning" else 4)
        assert_same(gradients(call, seeds := seeds_for(call), compiled), gradients(call, seeds))
    call |= {"initial_state": None, "output_final_state": False}
    assert_same(gradients(call, (seeds[0], None), compiled), gradients(call, (seeds[0], None)))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a")
def test_a_second_derivative_raises(family):
    call = make_call(family, 20)
    o, _ = run(call | {"v": call["v"].requires_grad_()})
    (dv,) = torch.autograd.grad(o.square().sum(), call["v"], create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        dv.sum().backward()


@pytest.mark.simulated("sm_90a")
@pytest.mark.filterwarnings("default")  # forward mode loads TorchScript, which is deprecated
@pytest.mark.parametrize("way", ["dual", "func.jvp", "functional.jvp", "vhp", "linear loss", "dual seed"])
def test_no_derivative_is_silently_zero(way):
    call = make_call("kda", 5)
    v, ones = call["v"], torch.ones_like(call["v"])

    def output(v):
        return run(call | {"v": v})[0]

    def dual():
        with forward_ad.dual_level():
            output(forward_ad.make_dual(v, ones))

    def linear_loss():
        """The seed is a constant, so only the inputs tie the gradient to the graph."""
        (dv,) = torch.autograd.grad(output(v.requires_grad_()).sum(), v, create_graph=True)
        torch.autograd.grad(dv.sum(), call["k"], allow_unused=True)

    def dual_seed():
        o = output(v.requires_grad_())
        with forward_ad.dual_level():
            torch.autograd.grad(o, v, forward_ad.make_dual(ones, ones))

    call["k"].requires_grad_()
    output(v)
    ways = {
        "dual": dual,
        "func.jvp": lambda: torch.func.jvp(output, (v,), (ones,)),
        "functional.jvp": lambda: torch.autograd.functional.jvp(output, v, ones),
        "vhp": lambda: torch.autograd.functional.vhp(lambda v: output(v).float().square().sum(), v, ones),
        "linear loss": linear_loss,
        "dual seed": dual_seed,
    }
    with pytest.raises(NotImplementedError, match=r"has a tangent|differentiate twice"):
        ways[way]()


@pytest.mark.simulated("sm_90a")
@pytest.mark.filterwarnings("default")
def test_a_forward_only_kernel_refuses_a_tangent_too():
    pool_cases.decode(**(call := pool_cases.make_call(1)))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="kda_decode: g has a tangent"):
        pool_cases.decode(**call | {"g": forward_ad.make_dual(call["g"], torch.ones_like(call["g"]))})


@pytest.mark.hardware
@pytest.mark.parametrize("family", FAMILIES)
def test_a_graph_replays_with_new_lengths(family):
    call = make_call(family, lengths=[100, 60, 40])
    gradients(call, seeds := seeds_for(call))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = gradients(call, seeds)
    for bounds in ([0, 100, 160, 200], [3, 20, 150, 150]):
        call["cu_seqlens"].copy_(torch.tensor(bounds))
        graph.replay()
        assert_same(found, gradients(call, seeds))


@pytest.mark.hardware
@pytest.mark.parametrize("family", FAMILIES)
def test_two_streams_share_no_scratch(family):
    calls = [(call := make_call(family, 3000), seeds_for(call)) for _ in range(2)]
    expected, streams, results = (
        [gradients(*each) for each in calls],
        [torch.cuda.Stream() for _ in calls],
        [],
    )
    torch.cuda.synchronize()
    for each, stream in zip(calls * 3, streams * 3, strict=True):
        with torch.cuda.stream(stream):
            results.append(gradients(*each))
    torch.cuda.synchronize()
    assert_same(results, expected * 3)


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=form("huge")) for each in ("kda", "gdn", "lightning")]
)
@pytest.mark.hardware
def test_tensors_past_2_to_the_31_elements(family, needs_gib):
    needs_gib(62)
    small, padding = make_call(family, lengths=[70], heads=64), 1 << 18
    expected = gradients(small, seeds := seeds_for(small))
    large = {"cu_seqlens": small["cu_seqlens"] + padding}
    for name, tensor in {**small, "do": seeds[0]}.items():
        if name in (*TOKENS, "do"):
            large[name] = tensor.new_empty(1, padding + 70, *tensor.shape[2:])
            large[name][:, padding:] = tensor
    do = large.pop("do")
    found = gradients(small | large, (do, seeds[1]))
    assert do.numel() > 2**31
    for name in {*TOKENS} & {*small}:
        torch.testing.assert_close(found[name][:, padding:], expected[name], rtol=0.02, atol=0.02)
