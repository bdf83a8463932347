"""The chunked and the prefill functions with a layer's convolution and norm, against a float64 layer."""

# ruff: noqa: E402

from itertools import accumulate
from statistics import median

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_kernels
from cula_core.errors import ArgumentError
from tests.kernels import layer_cases
from tests.kernels.chunked.test_pool import batch, prefill, state_after, tensor
from tests.kernels.gradient_cases import LIMITS, errors, seeds_for, training_call
from tests.kernels.layer_cases import convolved, differentiated, normed, with_layer
from tests.kernels.prefill_cases import (
    ERROR,
    TOKENS,
    bf16_autocast,
    families,
    make_call,
    reference,
    relative_rms,
    run,
)
from tests.kernels.ranks import ranks

pytestmark = pytest.mark.gpu
LAYER_LIMITS = LIMITS | dict.fromkeys(("conv_weight", "conv_bias", "output_gate", "norm_weight"), LIMITS["v"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ours(**call):
    return run(call)


def beyond_limits(found, expected):
    return {name: x for name, x in errors(found, expected).items() if not x <= LAYER_LIMITS.get(name, ERROR)}


@pytest.mark.parametrize("lengths", [None, [30, 0, 2, 41]], ids=["rows", "packed"])
@pytest.mark.parametrize("family", families())
@pytest.mark.simulated("sm_90a", lengths=[[30, 0, 2, 41]])
def test_results_and_gradients(family, lengths):
    call = with_layer(training_call(family, 70, batch=1 if lengths else 2, lengths=lengths))
    seeds = seeds_for(call)
    found = differentiated(ours, call, seeds)
    assert beyond_limits(found, differentiated(layer_cases.layer, call, seeds, torch.float64)) == {}
    torch.testing.assert_close(differentiated(ours, call, seeds), found, rtol=0, atol=0)


@pytest.mark.parametrize("family", families(names=("kda", "gdn")))
@pytest.mark.simulated("sm_90a", family="kda")
def test_many_draws_of_heads_that_never_forget(family, card):
    card.processors, outputs, states = 32, [], []
    for seed in range(20):
        torch.manual_seed(seed)
        call = with_layer(make_call(family, 2048, shift=-10))
        output, state = map(relative_rms, run(call), layer_cases.layer(**call))
        outputs.append(output)
        states.append(state)
    print(f"output: median {median(outputs):.5f}, largest {max(outputs):.5f}; state {max(states):.5f}")
    assert min(each.summarised for each in card.plans()) > 0
    assert max(states) < ERROR
    assert max(outputs) < ERROR


@pytest.mark.simulated("sm_90a")
def test_a_weight_for_each_head_and_no_gate_under_autocast():
    call = with_layer(training_call("lightning", 40)) | {"norm_weight": torch.randn(16 * 128, device="cuda")}
    del call["output_gate"]
    seeds = seeds_for(call)
    with bf16_autocast():
        found = differentiated(ours, call | {name: call[name].float() for name in "qkv"}, seeds)
    assert (found[0].dtype, found["q"].dtype) == (torch.bfloat16, torch.float32)
    assert beyond_limits(found, differentiated(layer_cases.layer, call, seeds, torch.float64)) == {}


@pytest.mark.parametrize("name", ["norm_weight", "beta", "conv_bias"])
@pytest.mark.simulated("sm_90a")
def test_one_tensor_alone_may_want_a_gradient(name):
    call = with_layer(training_call("kda", 40))
    seeds = seeds_for(call)
    results = run(call | {name: (leaf := call[name].clone().requires_grad_())})
    pairs = [(x, seed) for x, seed in zip(results, seeds, strict=True) if x.requires_grad]
    assert len(pairs) == (1 if name == "norm_weight" else 2)
    (found,) = torch.autograd.grad([x for x, _ in pairs], leaf, [seed for _, seed in pairs])
    assert torch.equal(found, differentiated(ours, call, seeds)[name])


@pytest.mark.simulated("sm_90a")
def test_a_chunked_call_that_is_refused_has_launched_nothing(launches):
    call = with_layer(training_call("kda", 40))
    with pytest.raises(ArgumentError, match="chunk_kda: norm_weight has shape"):
        run(call | {"norm_weight": call["norm_weight"][:5]})
    assert launches == []


def pools(call, slots, history=3):
    pool = torch.randn(slots, *call["initial_state"].mT.shape[1:], device="cuda")
    return pool, torch.randn(slots, history, len(call["conv_weight"]), device="cuda").bfloat16().mT


@pytest.mark.parametrize("history", [3, 4])
@pytest.mark.parametrize("family", families("-pool"))
@pytest.mark.simulated("sm_90a", family="kda")
def test_prefill_takes_and_leaves_the_convolutions_states(family, history):
    lengths, slots = [1, 70, 5, 0, 2], [3, 1, 0, 2, 4]
    call = with_layer(batch(family, lengths))
    pool, kept = pools(call, 9, history)
    kept[4] = pool[4] = call["output_gate"][:, 71:76] = torch.nan
    has_state = tensor([1, 1, 1, 1, 0], torch.bool)
    before = pool.clone(), kept.clone()
    checkpoints = {
        "checkpoint_offsets": tensor([[0, 2], [37, 2], [1, 1], [0, 0], [1, -1]]),
        "checkpoint_indices": tensor([[-1, 8], [5, 6], [8, 8], [8, 8], [7, 8]]),
    }
    o = prefill(call, pool, tensor(slots), conv_state=kept, has_state=has_state, null_slot=0, **checkpoints)

    states, histories = (each[slots].nan_to_num(0) for each in before)
    histories = torch.nn.functional.pad(histories, (4 - history, 0))
    plain, finals = convolved(call | {"initial_state": states}, histories)
    expected, final_states = reference(plain)
    expected = normed(call, expected)
    expected[:, 71:76] = 0
    assert relative_rms(o, expected) < ERROR
    for n in (0, 1, 4):
        assert relative_rms(pool[slots[n]], final_states[n]) < ERROR
        assert torch.equal(kept[slots[n]].double(), finals[n, :, -history:])
    x, starts = torch.cat([call[name][0].flatten(1) for name in "qkv"], 1), [0, *accumulate(lengths)]
    for slot, (n, offset) in {5: (1, 37), 6: (1, 2), 7: (4, 1)}.items():
        assert relative_rms(pool[slot], state_after(plain, n, offset)) < ERROR
        inputs = torch.cat([histories[n], x[starts[n] : starts[n] + offset].T], 1)
        assert torch.equal(kept[slot], inputs[:, -history:])
    assert all(torch.equal(a[[0, 2, 8]], b[[0, 2, 8]]) for a, b in zip((pool, kept), before, strict=True))


@pytest.mark.simulated("sm_90a")
def test_a_prefill_that_is_refused_leaves_the_convolutions_states_alone():
    call = with_layer(batch("kda", [5]))
    pool, kept = pools(call, 2)
    before = kept.clone()
    for wrong in ({"norm_weight": call["norm_weight"][:5]}, {"lower_bound": 1.0}, {"g": call["g"][:, :4]}):
        with pytest.raises(ArgumentError, match="kda_prefill"):
            prefill(call | wrong, pool, tensor([1]), conv_state=kept)
    assert torch.equal(kept, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.simulated("sm_90a")
def test_checkpoints_go_to_a_tensor_of_their_own(dtype):
    call = batch("kda", [40, 20, 9])
    call["initial_state"] = call["initial_state"].mT
    pool = torch.cat([call["initial_state"][:1], call["initial_state"][:2]])
    kept = torch.full((7, 1, 128, 64), torch.nan, device="cuda").to(dtype)
    checkpoints = {
        "checkpoint_offsets": tensor([[32, 5], [20, 3], [1, 1]]),
        "checkpoint_indices": tensor([[0, 6], [2, 7], [1, 1]]),
    }
    prefill(call, pool, tensor([1, 2, 0]), null_slot=0, checkpoint_states=kept, **checkpoints)
    for row, (n, offset) in {0: (0, 32), 6: (0, 5), 2: (1, 20)}.items():
        assert relative_rms(kept[row], state_after(call, n, offset)) < ERROR
    assert kept[[1, 3, 4, 5]].isnan().all()
    assert relative_rms(pool[1:], reference(call)[1][:2]) < ERROR
    assert torch.equal(pool[0], call["initial_state"][0])


@pytest.mark.simulated("sm_90a")
def test_rows_of_that_tensor_are_no_slots_of_the_convolution():
    call = with_layer(batch("kda", [40]))
    pool, histories = pools(call, 2)
    before, kept = histories.clone(), torch.zeros_like(pool[:1])
    plain, finals = convolved(
        call | {"initial_state": pool[1:].clone()}, torch.nn.functional.pad(before[1:], (1, 0))
    )
    checkpoints = {"checkpoint_offsets": tensor([[32]]), "checkpoint_indices": tensor([[0]])}
    prefill(call, pool, tensor([1]), conv_state=histories, checkpoint_states=kept, **checkpoints)
    assert relative_rms(kept[0], state_after(plain, 0, 32)) < ERROR
    assert torch.equal(histories[0], before[0])
    assert torch.equal(histories[1].double(), finals[0, :, 1:])


def across_ranks(lengths, layout):
    """The names of this rank's results that are further from a float64 layer's than they may be."""
    torch.manual_seed(0)
    call = with_layer(training_call("lightning", lengths=lengths, heads=2, sizes=(64, 128)))
    del call["output_gate"], call["norm_weight"]  # a token's norm needs no other token
    call, do = call | {"initial_state": None}, torch.randn_like(call["v"])
    context = cula_kernels.build_cp_context([0, *accumulate(lengths)], layout=layout)
    shared = {*TOKENS, 0}
    own = {name: context.shard(x) if name in shared else x for name, x in call.items()}
    own |= {"cu_seqlens": None, "output_final_state": False, "cp_context": context}
    found = differentiated(ours, own, (context.shard(do), None))
    for name in sorted(found.keys() - shared):
        found[name] = found[name].float().cpu()
        torch.distributed.all_reduce(found[name])
    expected = differentiated(layer_cases.layer, call, (do, None), torch.float64)
    return beyond_limits(
        found, {name: context.shard(x) if name in shared else x.cpu() for name, x in expected.items()}
    )


def refusal(tokens):
    context = cula_kernels.build_cp_context([0, 2 * tokens])
    x = torch.ones(1, tokens, 8, device="cuda")
    weight = torch.ones(8 if torch.distributed.get_rank() or tokens < 3 else 4, 4, device="cuda")
    return cula_kernels.causal_conv1d(x, weight, cp_context=context)


@pytest.mark.simulated("sm_90a")
def test_a_convolution_crosses_ranks(tmp_path):
    with ranks(2, tmp_path) as on_each:
        for layout in ("contiguous", "zigzag"):
            for lengths in ([64], [15, 16, 2, 15, 16], [32, 32]):
                assert on_each(across_ranks, lengths, layout) == [{}, {}]
        assert all("a width of 4 needs 3" in str(each) for each in on_each(refusal, 2))
        own, other = map(str, on_each(refusal, 5))
        assert "weight has shape" in own
        assert "rank 0 refused its arguments" in other
