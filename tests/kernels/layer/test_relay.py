"""A layer whose three kernels run side by side gives the bits of one whose kernels take turns."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from cutlass import BFloat16

from cula_kernels.chunked.problem import Shape
from cula_kernels.gdn.prefill import GdnChunkRule
from cula_kernels.kda.prefill import KdaChunkRule
from cula_kernels.runtime import relay
from cula_kernels.runtime.chunked import Batch, ChunkedCall
from cula_kernels.runtime.launch import Card
from cula_kernels.runtime.whole_layer import WholeLayer
from tests.kernels.chunked.test_pool import prefill, tensor
from tests.kernels.gradient_cases import seeds_for
from tests.kernels.layer_cases import differentiated, with_layer
from tests.kernels.prefill_cases import families, make_call, run, same

FAMILIES = families(names=("kda", "gdn"))


@pytest.fixture
def both_ways(monkeypatch, unprepared):
    """`both_ways(function, spare)` gives its results in turn, and then as a relay. The latter starts from NaNs."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper has relays")
    torch.manual_seed(0)
    launch, spares = WholeLayer.launch, []

    def poisoned(layer, filled, given, tensors, **options):
        spares.append(filled.spare)
        junk = [torch.full_like(tensors[name], torch.nan) for name in "qkvvv"]
        del junk
        return launch(layer, filled, given, tensors, **options)

    def run_with(function, spare):
        unprepared.clear()
        spares.clear()
        monkeypatch.setattr(relay, "spare_processors", lambda *_: spare)
        results = function()
        assert set(spares) == {spare}
        return results

    monkeypatch.setattr(WholeLayer, "launch", poisoned)
    return lambda function, spare=4: (run_with(function, 0), run_with(function, spare))


def layer(family, **sizes):
    return with_layer(make_call(family, shift=-6, **sizes)) | {"batch_invariant": True}


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family="gdn")
def test_the_rows_of_a_batch_and_their_gradients(family, both_ways):
    call = layer(family, length=310, batch=2, heads=1)
    seeds = seeds_for(call)
    in_turn, abreast = both_ways(lambda: differentiated(lambda **each: run(each), call, seeds))
    assert same(abreast.values(), in_turn.values())


@pytest.mark.gpu
@pytest.mark.parametrize("bounds", [[0, 400], [0, 330], [21, 390], [0, 0]])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family="kda")
def test_a_packed_sequence_with_padding_and_no_norm(family, bounds, both_ways):
    call = layer(family, lengths=[400], heads=1) | {"cu_seqlens": tensor(bounds)}
    for each in (call, call | {"output_gate": None, "norm_weight": None}):
        assert same(*both_ways(lambda each=each: run(each)))


@pytest.mark.gpu
@pytest.mark.parametrize("slot", [1, -1])
@pytest.mark.parametrize("family", families("-pool", names=("kda", "gdn")))
@pytest.mark.simulated("sm_90a", family="kda")
def test_a_prompt_on_a_pool_with_checkpoints(family, slot, both_ways):
    call = layer(family, lengths=[700], heads=1)
    pool = torch.randn(4, *call["initial_state"].mT.shape[1:], device="cuda")
    histories = torch.randn(4, len(call["conv_weight"]), 3, device="cuda").bfloat16()
    checkpoints = {"checkpoint_offsets": tensor([[325, 640]]), "checkpoint_indices": tensor([[0, 3]])}

    def serve():
        states, kept = pool.clone(), histories.clone()
        return prefill(call, states, tensor([slot]), conv_state=kept, **checkpoints), states, kept

    assert same(*both_ways(serve))


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize(
    ("rows", "heads", "spare"), [(1, 32, 68), (1, 32, 2), (4, 8, 68), (1, 2, 128), (1, 60, 68)]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_no_kernel_overtakes_the_one_before_it(family, rows, heads, spare, both_ways):
    """Each of the three is the slowest in some case. In the last, the sweep has to wait for room on the card."""
    calls = [layer(family, length=length, batch=rows, heads=heads) for length in (3001, 2990)]
    in_turn, abreast = both_ways(lambda: [x for call in calls * 5 for x in run(call)], spare)
    assert same(abreast, in_turn)


@pytest.mark.parametrize(
    ("rule", "vectors"), [(KdaChunkRule, 9), (KdaChunkRule, 6), (GdnChunkRule, 7), (GdnChunkRule, 4)]
)
@pytest.mark.parametrize(
    ("batch", "spare"),
    [
        (Batch(1, 8192, 32, 1, False), 68),
        (Batch(2, 8192, 16, 2, False), 68),
        (Batch(1, 8192, 32, 1, True), 68),
        (Batch(1, 8192, 32, 2, True), 0),
        (Batch(1, 8192, 8, 1, False), 0),
        (Batch(1, 8192, 64, 1, False), 0),
        (Batch(1, 64, 32, 1, False), 0),
        (Batch(0, 8192, 32, 0, False), 0),
    ],
)
def test_a_relay_is_for_long_sequences_on_half_of_the_card(rule, vectors, batch, spare):
    """A head moves 9 vectors a token, or 7 if two share a q and a k. With no norm, as in SGLang, it is 6 or 4."""
    rule = rule(Shape(128, 128, BFloat16), "softplus", BFloat16, BFloat16)
    call = ChunkedCall(rule, Card("sm_90a", 132), 1.0, 0.0, {}, False, False, False)
    assert relay.spare_processors(call, batch, batch.heads * 256 * vectors) == spare
