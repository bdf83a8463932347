"""How a batch is shared out. On a small card, a small batch needs every kind of share."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from tests.kernels.gradient_cases import assert_gradients_match, gradients, seeds_for
from tests.kernels.prefill_cases import (
    ERROR,
    TOKENS,
    assert_matches,
    families,
    form,
    make_call,
    reference,
    relative_rms,
    run,
    same,
)

pytestmark = pytest.mark.gpu
FAMILIES = families()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def lasting(family, **sizes):
    """A call whose every token, and initial state, shows in its last outputs."""
    call = make_call(family, shift=-10, **sizes)
    if family != "lightning":
        return call | {"beta": call["beta"] - 3}
    return call | {"g_gamma": torch.linspace(-0.001, -0.004, call["v"].shape[2], device="cuda")}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family=["kda", "gdn"])
def test_a_long_sequence_among_short_ones_is_cut(family, card):
    card.processors = 64
    call = lasting(family, lengths=[1, 0, 1700, 17], heads=1)
    assert_matches(call)
    assert card.plans()[0].summarised > 2
    assert_matches(call | {"initial_state": None})
    assert_gradients_match(call, head_sums=False)
    assert min(each.summarised for each in card.plans()) > 0


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family="kda")
def test_history_is_skipped_only_where_it_has_decayed(family, card):
    """Head 0 forgets. Head 1 does not, though in KDA only one of its channels lasts."""
    card.processors = 12
    call = lasting(family, length=2800)
    call["initial_state"] *= 1e4
    if family != "lightning":
        call["dt_bias"][:-1] += 11
    else:
        call["g_gamma"][0] = -1
    o, state = run(call)
    assert card.plans()[0].summarised > 0
    assert_matches(call, (o, state))

    # Only a skipped token can leave no trace of a NaN.
    call["v"][0, 3] = torch.nan
    assert run(call)[1].isnan().flatten(2).any(2).tolist() == [[False, True]]


@pytest.mark.parametrize("family", families(names=("kda", "gdn")))
@pytest.mark.simulated("sm_90a")
def test_a_chain_goes_on_past_a_segment_that_forgets(family, card):
    """That segment's summary has no M, and the others' have."""
    card.processors = 16
    call = lasting(family, length=1500, heads=1)
    call["g"][:, 700:712] = 100
    call["v"][:, :600] *= 100
    o, state = run(call)
    assert card.plans()[0].summarised > 4
    expected, final = reference(call)
    assert relative_rms(o[:, :700], expected[:, :700]) < ERROR
    assert relative_rms(o[:, 720:], expected[:, 720:]) < ERROR
    assert relative_rms(state, final) < ERROR


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family="lightning")
def test_a_handover_changes_no_bit(family, card):
    call = lasting(family, length=150, heads=3)
    whole = run(call), gradients(call, seeds := seeds_for(call))
    assert not any(each.handovers for each in card.plans())
    card.processors = 2
    assert same(run(call), whole[0])
    assert card.plans()[0].handovers == 1
    card.processors = 4
    assert same(gradients(call, seeds).values(), whole[1].values())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family="lightning")
def test_batch_invariance(family, card):
    card.processors = 8
    both = lasting(family, lengths=[3, 1, 700], heads=1) | {"batch_invariant": True}
    alone = both | {name: both[name][:, 4:] for name in TOKENS if name in both}
    alone |= {"cu_seqlens": both["cu_seqlens"][2:] - 4, "initial_state": both["initial_state"][2:]}
    (o, states), (do, d_states) = run(both), seeds_for(both)
    assert same(run(alone), (o[:, 4:], states[2:]))
    found, expected = gradients(both, (do, d_states)), gradients(alone, (do[:, 4:], d_states[2:]))
    assert all(torch.equal(found[name][:, 4:], expected[name]) for name in TOKENS if name in both)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ([0, 40, 0, 0], [0, 40, 40, 40]),
        ([-7, 30, 20, 1 << 20], [0, 30, 30, 50]),
        ([3, 20, 1 << 31, 5], [3, 20, 50, 50]),
        ([-(1 << 32) + 9, 20, (1 << 32) + 25, 50], [0, 20, 50, 50]),
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a")
def test_bounds_are_read_as_their_clamped_running_maximum(family, given, meant):
    call = make_call(family, lengths=[30, 20, 0], heads=1)
    given, meant = (call | {"cu_seqlens": torch.tensor(each, device="cuda")} for each in (given, meant))
    assert_matches(meant, run(given))
    seeds = seeds_for(call)
    assert same(
        gradients(given, seeds).values(), assert_gradients_match(meant, seeds, head_sums=False).values()
    )


@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a")
def test_a_pair_of_blocks_gives_the_bits_of_one(family, v_first, card):
    """The pairs hand a state over too, and go round their ring several times."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper pairs its blocks")
    call = lasting(family, lengths=[500], heads=5) | {"state_v_first": v_first}
    call["cu_seqlens"] = torch.tensor([3, 490], device="cuda")
    card.processors = 2
    alone = run(call), gradients(call, seeds := seeds_for(call))
    assert not any(each.is_paired for each in card.plans())
    card.processors = 8
    assert same(run(call), alone[0])
    assert [(each.is_paired, each.handovers > 0) for each in card.plans()] == [(True, True)]
    assert_matches(call, alone[0])
    card.processors = 16
    assert same(assert_gradients_match(call, seeds, head_sums=False).values(), alone[1].values())
    # A direct call has no plan. It is in pairs, or the 5 heads would have been direct on 8 processors as well.
    expected = [(True, False)] * 4 if family == "lightning" else [(True, False), (False, True)]
    assert [(each.is_direct, each.is_paired) for each in card.plans()] == expected
    if family == "lightning":  # its gradients are forward calls, which need a plan only on a smaller card
        card.processors = 8
        assert same(gradients(call, seeds).values(), alone[1].values())
        assert [each.is_paired for each in card.plans()] == [True] * 4


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family="gdn")
def test_long_rows_that_are_sure_to_go_in_pairs_need_no_plan(family, card):
    """A second sequence, though empty, makes the planner decide. It comes to the same."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper pairs its blocks")
    card.processors = 4
    call = lasting(family, lengths=[1200, 0], heads=2)
    o, states = run(call)
    alone = call | {"cu_seqlens": call["cu_seqlens"][:2], "initial_state": call["initial_state"][:1]}
    assert same(run(alone), (o, states[:1]))
    assert [(each.is_paired, each.is_direct) for each in card.plans()] == [(True, False), (False, True)]


@form("lightning")
@pytest.mark.simulated("sm_90a")
def test_more_sequences_than_the_planner_has_threads(card):
    card.processors = 5
    lengths = [0] * 250 + [3, 20] * 5 + [0] * 270 + [900, 2]
    assert_matches(lasting("lightning", lengths=lengths, heads=1) | {"initial_state": None})


@form("kda")
@pytest.mark.hardware
def test_the_backward_needs_no_more_memory_for_many_sequences():
    def peak(lengths):
        call = make_call("kda", lengths=lengths, heads=16) | {
            "initial_state": None,
            "output_final_state": False,
        }
        seeds = torch.randn_like(call["v"]), None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gradients(call, seeds)
        return torch.cuda.max_memory_allocated() - before

    assert peak([4] * 2048) < 1.1 * peak([8192])
