"""The states that verify stores for each token, and those that a commit leaves on its way."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from cula_core.errors import ArgumentError
from cula_kernels import commit_drafts, flush_journal, new_journal
from tests.kernels import pool_cases
from tests.kernels.chunked.test_pool import tensor
from tests.kernels.pool_cases import (
    NARROW_STATE_ERROR,
    OUTPUT_ERROR,
    STATE_ERROR,
    cloned,
    follow,
    lineage,
    make_call,
    packed,
    verify_states,
    with_token_states,
)
from tests.kernels.prefill_cases import relative_rms

pytestmark = [pytest.mark.gpu, pytest.mark.simulated("sm_90a")]
FORMS = {
    "kda": {"family": "kda"},
    "gdn": {"family": "gdn", "pool_dtype": torch.bfloat16, "key_size": 96, "value_size": 192},
    "lightning": {"family": "lightning", "by_channel": True, "dtype": torch.float32},
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_state(state, expected):
    assert relative_rms(state, expected) < (
        STATE_ERROR if state.dtype == torch.float32 else NARROW_STATE_ERROR
    )


@pytest.mark.parametrize("form", FORMS)
def test_each_token_has_a_slot_and_a_sequence_starts_from_the_last_accepted(form):
    call = make_call(4, 1, 2, length=3, slots=12, **FORMS[form]) | {"null_slot": 0}
    slots, accepted, lengths = [[1, 2, 3], [6, 0, 4], [0, 0, 0], [7, 8, 9]], [2, 3, 1, 1], [3, 3, 2, 1]
    before = cloned(call) | {"indices": tensor([2, 4, 0, 7])}
    tables = {"indices": tensor(slots), "accepted": tensor(accepted)}
    outputs = verify_states(**packed(call, lengths, spare=2) | tables)[0].split([*lengths, 2])

    written = [1, 2, 3, 6, 4, 7]
    for n in (0, 1, 3):
        for t in range(lengths[n]):
            o, state = follow(before, n, list(range(t + 1)))
            assert relative_rms(outputs[n][t], o) < OUTPUT_ERROR
            if slots[n][t]:
                assert_state(call["state"][slots[n][t]], state)
    others = [slot for slot in range(12) if slot not in written]
    assert torch.equal(call["state"][others], before["state"][others])
    assert not outputs[2].any()
    assert not outputs[4].any()


@pytest.mark.parametrize("form", FORMS)
def test_a_tree_leaves_its_states_in_a_tensor_of_their_own(form):
    call = make_call(4, 1, 2, length=6, **FORMS[form])
    parents = [[-1, 0, 0, 2, 1, -1], [0, 0, 1, 2, 3, 4], [-1] * 6, [-1] * 6]
    call = with_token_states(call, torch.float32) | {"parents": tensor(parents)}
    call["indices"][2] = call["token_indices"][3] = -1
    before = cloned(call)
    o = verify_states(**call)

    for n in (0, 1):
        for t in range(6):
            expected, state = follow(call, n, lineage(parents[n], t))
            assert relative_rms(o[n, t], expected) < OUTPUT_ERROR
            assert_state(call["token_states"][4 - n, t], state)
    assert not o[2:].any()
    assert torch.equal(call["state"], before["state"])
    assert torch.equal(call["token_states"][:3], before["token_states"][:3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_states": None}, "token_indices and parents need token_states"),
        ({"token_indices": None}, "token_states needs token_indices"),
        ({"token_states": None, "token_indices": None}, r"indices has shape \[2\]; pass \[N, T\]"),
    ],
)
def test_the_two_ways_to_store_do_not_mix(change, message):
    with pytest.raises(ArgumentError, match=message):
        verify_states(**with_token_states(make_call(2, length=3)) | change)


@pytest.mark.parametrize("has_journal", [False, True])
@pytest.mark.parametrize("form", ["kda", "lightning"])
def test_a_commit_leaves_checkpoints_on_its_way(form, has_journal):
    call = make_call(3, 1, 2, length=4, slots=10, **FORMS[form]) | {
        "indices": tensor([1, 2, 0]),
        "null_slot": 0,
    }
    pool, parents, every = call["state"], [[-1, 0, 0, 2]] * 3, torch.arange(10, device="cuda")
    journal = new_journal(form, pool, key_heads=1) if has_journal else None

    def flushed():
        state = pool.clone()
        if has_journal:
            flush_journal(state, journal.clone(), every)
        return state

    # Both a sequence's slot and a checkpoint's have entries in their journals.
    pool_cases.speculate(**call | {"indices": tensor([1, 5, 6]), "journal": journal})
    before = call | {"state": flushed()}
    tree = {"parents": tensor(parents), "null_slot": 0, "journal": journal}
    _, drafts = pool_cases.verify(**call | tree)
    kept = {
        "checkpoint_offsets": tensor([[2, 0, 3], [3, -1, 1], [1, 1, 1]]),
        "checkpoint_indices": tensor([[5, 4, 3], [6, 7, 0], [8, 8, 8]]),
    }
    commit_drafts(drafts, pool, call["indices"], tensor([4, 2, 4]), **tree, **kept)

    after = flushed()
    for slot, (n, tokens) in {1: (0, [0, 2, 3]), 3: (0, [0, 2, 3]), 5: (0, [0, 2]), 2: (1, [0, 1])}.items():
        assert_state(after[slot], follow(before, n, tokens)[1])
    assert torch.equal(after[4], before["state"][1])
    assert torch.equal(after[[0, 6, 7, 8, 9]], before["state"][[0, 6, 7, 8, 9]])
