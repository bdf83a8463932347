"""With `disable_recompute`, KDA's forward pass saves its states, and the backward pass does not compute them again."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from cula_kernels.chunked.kernel import PrefillKernel
from cula_kernels.kda.backward.kernel import GradientKernel, ReverseKernel, SavingKernel, SweepKernel
from cula_kernels.layer.terms import TermsKernel
from tests.kernels import layer_cases
from tests.kernels.chunked.test_plan import lasting
from tests.kernels.gradient_cases import assert_gradients_match, gradients, seeds_for
from tests.kernels.layer.test_whole_layer import beyond_limits, ours
from tests.kernels.layer_cases import differentiated, with_layer
from tests.kernels.prefill_cases import form, make_call, reference, run, same

pytestmark = [pytest.mark.gpu, form("kda-saving"), pytest.mark.simulated("sm_90a")]
SAVE = {"disable_recompute": True}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def kernels(launches):
    found = [kernel for kernel, *_ in launches]
    launches.clear()
    return found


def assert_both_passes_match(call):
    seeds = seeds_for(call)
    found = differentiated(ours, call | SAVE, seeds)
    expected = differentiated(lambda **each: reference(each), call, seeds, torch.float64)
    assert beyond_limits(found, expected).keys() <= {"A_log"}  # one sum, of terms that cancel
    return found


@pytest.mark.parametrize("initial", [True, False])
@pytest.mark.parametrize("bounds", [None, [3, 40, 40, 42, 141]])
def test_results_and_gradients(bounds, initial, launches):
    call = make_call("kda", 150, batch=2, shift=-3)
    if bounds:
        call = make_call("kda", lengths=[150, 0, 0, 0], shift=-3)
        call["cu_seqlens"] = torch.tensor(bounds, device="cuda")
    call["initial_state"] = call["initial_state"] if initial else None
    found = assert_both_passes_match(call)
    assert kernels(launches) == [SavingKernel, TermsKernel, ReverseKernel, GradientKernel]
    assert not bounds or not any(found[name][:, [0, 2, 141, 149]].any() for name in (0, "q", "k", "v", "g"))


@pytest.mark.parametrize(
    ("processors", "length", "heads"), [(32, 1300, 1), (2, 150, 3)], ids=["cut", "handover"]
)
def test_every_kind_of_share(processors, length, heads, card):
    card.processors = processors
    assert_both_passes_match(lasting("kda", length=length, heads=heads))
    assert [each.summarised + each.handovers > 0 for each in card.plans()] == [True, True]


def test_tokens_with_a_beta_of_zero_and_a_key_that_repeats():
    call = make_call("kda", 96, shift=-10)
    call["beta"][:, 5:9] = -torch.inf
    call["k"][:, 32:64] = call["k"][:, 32:33].clone()
    assert_both_passes_match(call)


def test_a_whole_layer():
    call = with_layer(make_call("kda", lengths=[30, 0, 2, 41], heads=16))
    seeds = seeds_for(call)
    found = differentiated(ours, call | SAVE, seeds)
    assert beyond_limits(found, differentiated(layer_cases.layer, call, seeds, torch.float64)) == {}


def test_nothing_is_saved_where_no_backward_pass_follows_or_the_bits_must_stay(launches):
    call = make_call("kda", 40)
    assert same(run(call | SAVE), run(call))
    assert set(kernels(launches)) == {PrefillKernel}
    call |= {"batch_invariant": True}
    assert same(gradients(call | SAVE, seeds := seeds_for(call)).values(), gradients(call, seeds).values())
    assert set(kernels(launches)) == {PrefillKernel, SweepKernel, GradientKernel, TermsKernel}


def test_a_wide_state_is_recomputed(launches):
    assert_gradients_match(make_call("kda", 40, sizes=(128, 256)) | SAVE, head_sums=False)
    assert SavingKernel not in kernels(launches)


@pytest.mark.filterwarnings("default")
def test_a_compiled_graph_saves_too(launches):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ([40, 7], [50, 3, 33]):
        call = with_layer(make_call("kda", lengths=lengths)) | SAVE
        seeds = seeds_for(call)
        found = differentiated(compiled, call, seeds)
        assert {SavingKernel, ReverseKernel} <= {*kernels(launches)} or len(lengths) == 3
        assert same(found.values(), differentiated(ours, call, seeds).values())
