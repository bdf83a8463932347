"""Prefill in place on a pool, and the states that it keeps from within sequences."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_kernels
from tests.kernels.prefill_cases import (
    ERROR,
    TOKENS,
    families,
    family_of,
    form,
    make_call,
    reference,
    relative_rms,
    run,
    same,
)

pytestmark = pytest.mark.gpu
FAMILIES = families("-pool")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tensor(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device="cuda")


def batch(family, lengths, heads=1):
    call = make_call(family, lengths=lengths, heads=heads, sizes=(64, 128), shift=-8) | {
        "state_v_first": True
    }
    if family != "lightning":
        return call | {"beta": call["beta"] - 3}
    return call | {"g_gamma": torch.full((heads,), -0.002, device="cuda")}


def prefill(call, pool, indices, **options):
    others = ("initial_state", "output_final_state", "state_v_first", "layer_idx", "num_layers")
    function = getattr(cula_kernels, family_of(call) + "_prefill")
    return function(
        **{k: x for k, x in call.items() if k not in others}, state=pool, indices=indices, **options
    )


def state_after(call, sequence, tokens):
    start = int(call["cu_seqlens"][sequence])
    part = {name: call[name][:, start : start + tokens] for name in TOKENS if name in call}
    part |= {"cu_seqlens": tensor([0, tokens]), "initial_state": call["initial_state"][sequence, None]}
    return reference(call | part)[1][0]


@pytest.mark.parametrize("transposed", [False, True], ids=["VK", "KV"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("is_cut", [False, True], ids=["whole", "cut"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family="kda", is_cut=False, dtype=torch.float32, transposed=False)
@pytest.mark.simulated("sm_90a", family="kda", is_cut=True, dtype=torch.bfloat16, transposed=True)
def test_a_mixed_batch_with_checkpoints(family, is_cut, dtype, transposed, card):
    """On Hopper a pair of blocks takes the long sequence, unless it is cut."""
    card.processors = 32 if is_cut else 4
    call = batch(family, [1, 1600, 5, 0, 32, 2, 3])
    pool = torch.randn(14, 1, 128, 64, device="cuda").to(dtype)
    pool = pool.mT.contiguous().mT if transposed else pool
    pool[4] = torch.nan
    before, slots, live = pool.clone(), [3, 1, -1, 2, 4, 0, 14], [0, 1, 4]
    has_state = tensor([1, 1, 1, 0, 0, 1, 1], torch.bool)
    call["initial_state"] = torch.where(
        has_state[:, None, None, None], pool[tensor(slots).clamp(0, 13)].float(), 0
    )
    kept = {(1, 1584): 5, (1, 16): 6, (1, 320): 7, (1, 0): 8, (4, 32): 9, (4, 16): 10}
    offsets = [[16, 2, -16, 0], [1584, 16, 320, 0], [0] * 4, [0] * 4, [32, 16, 16, 48], [0] * 4, [0] * 4]
    targets = [[11, 11, 11, 0], [5, 6, 7, 8], [11] * 4, [11] * 4, [9, 10, 12, 11], [11] * 4, [-1] * 4]
    out = torch.full((1, 1643, 2, 128), torch.nan, dtype=torch.bfloat16, device="cuda")
    options = {"checkpoint_offsets": tensor(offsets), "checkpoint_indices": tensor(targets, torch.int64)}
    o = prefill(call, pool, tensor(slots), has_state=has_state, null_slot=0, out=out[:, :, :1], **options)

    (plan,) = card.plans()
    if torch.cuda.get_device_capability() == (9, 0):
        assert plan.is_paired != is_cut
    assert plan.summarised or not is_cut
    expected, finals = reference(call)
    expected[:, 1601:1606] = expected[:, 1638:] = 0
    assert (o.data_ptr(), bool(out[:, :, 1].isnan().all())) == (out.data_ptr(), True)
    assert relative_rms(o, expected) < ERROR
    assert not o[:, 1601:1606].any()
    assert not o[:, 1638:].any()
    assert max(relative_rms(pool[slots[each]], finals[each]) for each in live) < ERROR
    assert max(relative_rms(pool[slot], state_after(call, *place)) for place, slot in kept.items()) < ERROR
    assert torch.equal(pool[10], pool[12])
    assert torch.equal(pool[[0, 2, 11, 13]], before[[0, 2, 11, 13]])


def keeping(call, offsets, dtype=torch.float32):
    """The output, the final states, and the states `[N, C]` that are kept at `offsets`, or else NaN."""
    initial, offsets = call["initial_state"], tensor(offsets)
    pool = torch.cat([initial, initial.new_full((offsets.numel(), *initial.shape[1:]), torch.nan)]).to(dtype)
    indices, kept = torch.arange(len(pool), device="cuda").split([len(initial), offsets.numel()])
    o = prefill(call, pool, indices, checkpoint_offsets=offsets, checkpoint_indices=kept.view_as(offsets))
    return o, pool[indices], pool[kept].unflatten(0, offsets.shape)


def assert_kept(call, offsets, kept):
    for sequence, length in enumerate(call["cu_seqlens"].diff().tolist()):
        for offset, state in zip(offsets[sequence], kept[sequence], strict=True):
            if 0 <= offset <= length:
                assert relative_rms(state, state_after(call, sequence, offset)) < ERROR, (sequence, offset)
            else:
                assert state.isnan().all()


@pytest.mark.simulated("sm_90a", family="kda")
@pytest.mark.parametrize(("processors", "heads"), [(2, 3), (4, 1), (32, 1)], ids=["handed", "paired", "cut"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_at_any_offset_is_kept_and_changes_no_other_bit(family, processors, heads, card):
    card.processors, length = processors, 1601 if processors == 32 else 150
    call = batch(family, [1, length, 21], heads)
    call["initial_state"] = call["initial_state"].mT
    offsets = [[1, 2, 0, -1, 1, 17], [length, 1, 37, 33, 48, length - 40], [21, 22, 15, 16, 17, 15]]
    *results, kept = keeping(call, offsets)
    (plan,) = card.plans()
    assert (plan.summarised > 0) == (processors == 32)
    assert plan.handovers or processors > 2
    assert_kept(call, offsets, kept)
    assert same(results, keeping(call, [[-1]] * 3)[:2])


@pytest.mark.simulated("sm_90a", family="lightning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_at_every_offset(family, dtype):
    """There are more of them than a warp has lanes. A narrow pool does not round the state that goes on."""
    call = batch(family, [40])
    call["initial_state"] = call["initial_state"].mT.to(dtype).float()
    offsets = [torch.randperm(42).tolist()]
    *results, kept = keeping(call, offsets, dtype)
    assert_kept(call, offsets, kept)
    assert same(results, keeping(call, [[-1]], dtype)[:2])


@pytest.mark.hardware
@pytest.mark.parametrize("family", FAMILIES)
def test_a_graph_replays_with_new_offsets(family):
    call = batch(family, [700, 30], heads=2)
    initial = call["initial_state"] = call["initial_state"].mT
    pool, indices, offsets = initial.new_zeros(6, 2, 128, 64), tensor([0, 1]), tensor([[16, 32], [0, 16]])
    options = {"checkpoint_offsets": offsets, "checkpoint_indices": tensor([[2, 3], [4, 5]])}
    prefill(call, pool, indices, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        prefill(call, pool, indices, **options)
    for each in ([[699, 5], [30, 31]], [[64, 333], [7, 9]]):
        offsets.copy_(tensor(each))
        pool[:2], pool[2:] = initial, torch.nan
        graph.replay()
        assert_kept(call, each, pool[2:].unflatten(0, (2, 2)))


@form("lightning-pool")
@pytest.mark.simulated("sm_90a")
def test_repeated_calls_and_pools_of_any_strides(card):
    card.processors = 2
    call, indices = batch("lightning", [150], heads=3), tensor([1])
    pools = torch.randn(2, 3, 128, 64, device="cuda").repeat(2, 1, 1, 1, 1).unbind()
    strided = torch.zeros(2, 3, 128, 129, device="cuda")[..., 1::2].copy_(pools[0])
    results = []
    for pool in (*pools, strided):
        version = pool._version
        results.append((prefill(call, pool, indices), pool))
        assert pool._version > version
    assert card.plans()[0].handovers == 1
    assert all(same(each, results[0]) for each in results[1:])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("family", FAMILIES[:2])
@pytest.mark.simulated("sm_90a", family="kda")
def test_intermediate_states_are_those_before_each_chunk(family, packed, card):
    card.processors = 16
    lengths = [64, 0, 1300] if packed else [70, 70]
    call = batch(family, lengths) | {"chunk_size": 64 if packed else 32}
    call["initial_state"] = call["initial_state"].mT
    given = call
    if not packed:
        rows = {name: call[name].unflatten(1, (2, 70))[0] for name in TOKENS}
        given = call | rows | {"cu_seqlens": None}
    o, final, kept = run(given | {"return_intermediate_states": True})
    places = [(n, t) for n, length in enumerate(lengths) for t in range(0, length, call["chunk_size"])]
    assert (kept.shape, kept.dtype) == ((len(o), len(places) // len(o), 1, 128, 64), torch.bfloat16)
    pairs = zip(kept.flatten(0, 1), places, strict=True)
    assert max(relative_rms(state, state_after(call, *place)) for state, place in pairs) < ERROR
    expected = reference(call)
    assert max(relative_rms(o.flatten(0, 1), expected[0][0]), relative_rms(final, expected[1])) < ERROR


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family="kda")
def test_a_short_call_needs_no_plan_and_gives_the_same_bits(family, card):
    """It has padded and empty rows, falling bounds, tokens outside every sequence, and a checkpoint."""
    call = batch(family, [3, 40, 5, 0, 17, 4]) | {"cu_seqlens": tensor([2, 3, 43, 48, 9, 65, 67])}
    pool, indices, results = torch.randn(7, 1, 128, 64, device="cuda"), tensor([4, 0, -1, 2, 1, 7]), []
    kept = {"checkpoint_offsets": tensor([[21]] * 6), "checkpoint_indices": tensor([[5]] * 6)}
    for card.processors in (12, 4):
        results.append((prefill(call, own := pool.clone(), indices, **kept), own))
    assert [each.is_direct for each in card.plans()] == [True, False]
    assert same(*results)
    assert (results[0][1] != pool).flatten(1).any(1).tolist() == [True, True, False, False, True, True, False]
