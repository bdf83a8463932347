"""Verify followed by commit is plain decode of the accepted tokens."""

# ruff: noqa: E402

import re

import pytest

from cula_core.errors import ArgumentError

torch = pytest.importorskip("torch", exc_type=ImportError)

from cula_kernels import commit_drafts
from tests.kernels.pool_cases import (
    FAMILIES,
    STATE_ERROR,
    TOKENS,
    assert_matches,
    cloned,
    decode,
    lineage,
    make_call,
    packed,
    random_trees,
    reference,
    relative_rms,
    speculate,
    tree_reference,
    verify,
)

gpu = pytest.mark.gpu
families = pytest.mark.parametrize("family", FAMILIES)


def counts(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device="cuda")


def assert_right(call):
    expected = reference(call)
    assert_matches(call, speculate(**call), expected)


@gpu
@families
def test_every_length_and_count_from_one_compile(family, compiles):
    for length in (1, 2, 4, 5, 8, 9, 13, 16):
        call = make_call(length + 1, 1, 1, family=family, length=length)
        assert_right(call | {"counts": counts(*range(length + 1))})
    assert [type(each).__name__ for each in compiles] == ["VerifyKernel", "CommitKernel"]


@gpu
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((64, 64), {"gate": "bounded", "gate_dtype": torch.bfloat16}),
        ((128, 64), {"gate": "ready", "transforms": False, "dtype": torch.float16}),
        ((64, 128), {"family": "lightning", "index_dtype": torch.int64, "dtype": torch.float16}),
        ((96, 192), {"family": "gdn"}),
        ((96, 64), {"pool_dtype": torch.bfloat16, "by_channel": True}),
        ((128, 256), {"pool_dtype": torch.bfloat16}),
        ((64, 192), {"by_channel": True}),
    ],
    ids=str,
)
def test_other_forms(sizes, options):
    for length in (3, 7, 14):
        call = make_call(3, 3, 3, *sizes, length=length, **options)
        assert_right(call | {"counts": counts(length, 2, 1, dtype=torch.int64)})


@gpu
@families
def test_equals_decode_of_the_accepted_tokens(family):
    call = make_call(4, family=family, length=6)
    plain, accepted = cloned(call), counts(0, 6, 1, 4)
    o = speculate(**call, counts=accepted)
    for t in range(6):
        token = {name: plain[name][:, t : t + 1] for name in plain.keys() & TOKENS}
        live = accepted > t
        expected = decode(**plain | token | {"indices": plain["indices"].where(live, -1)})
        assert relative_rms(o[live, t], expected[live, 0].double()) < 1e-3
    assert relative_rms(call["state"], plain["state"].double()) < STATE_ERROR / 10


@gpu
@families
@pytest.mark.simulated("sm_90a", family="kda")
def test_verify_and_a_count_of_zero_leave_the_pool_alone(family):
    call = make_call(3, family=family, length=4)
    before = call["state"].clone()
    speculate(**call, counts=counts(0, -1, -(2**31)))
    assert torch.equal(call["state"], before)


@gpu
@pytest.mark.simulated("sm_90a")
def test_counts_past_the_end_are_clamped():
    call = make_call(2, length=4)
    other = cloned(call)
    speculate(**call, counts=counts(5, 2**32, dtype=torch.int64))
    speculate(**other, counts=counts(4, 4, dtype=torch.int64))
    assert torch.equal(call["state"], other["state"])


@gpu
@pytest.mark.parametrize("shift", [-12, 100])
def test_nearly_repeated_keys_under_weak_and_steep_gates(shift):
    call = make_call(length=16)
    call["k"] = call["k"][:, :1] + 0.01 * call["k"]
    call["beta"] += 8
    call["dt_bias"] += shift
    assert_right(call)


@gpu
@families
@pytest.mark.parametrize(("length", "kept"), [(4, 1), (8, 3), (16, 10)])
def test_rejected_tokens_may_hold_anything(family, length, kept):
    call = make_call(2, family=family, length=length) | {"counts": counts(kept, kept)}
    spoilt = cloned(call)
    for name in call.keys() & TOKENS:
        spoilt[name][:, kept:] = torch.nan
    assert torch.equal(speculate(**call)[:, :kept], speculate(**spoilt)[:, :kept])
    assert torch.equal(call["state"], spoilt["state"])


@gpu
@families
def test_each_token_of_a_tree_follows_its_own_lineage(family):
    for length in (4, 7, 16):
        call = random_trees(make_call(3, 1, 1, family=family, length=length))
        call["parents"][0, 0] = 0  # as SGLang marks the root
        call["counts"][1:] = counts(0, length // 2)
        by_path, expected = cloned(call), tree_reference(call)
        assert_matches(call, speculate(**call), expected)
        paths = [
            lineage(row, count - 1)
            for row, count in zip(call["parents"].tolist(), call["counts"].tolist(), strict=True)
        ]
        path = counts(*([*each, *[-1] * (length - len(each))] for each in paths))
        speculate(**by_path | {"path": path, "counts": counts(*map(len, paths))})
        assert torch.equal(by_path["state"], call["state"])


@gpu
def test_a_branch_of_nan_spoils_no_other():
    call = make_call(1, 1, 1, length=6) | {"parents": counts([-1, 0, 0, 1, 2, 4]), "counts": counts(6)}
    spoilt = cloned(call)
    for name in TOKENS:
        spoilt[name][:, [1, 3]] = torch.nan
    assert torch.equal(speculate(**call)[:, [0, 2, 4, 5]], speculate(**spoilt)[:, [0, 2, 4, 5]])
    assert torch.equal(call["state"], spoilt["state"])


@gpu
@families
@pytest.mark.simulated("sm_90a", family="gdn")
def test_packed_sequences_of_different_lengths(family):
    """Every count is T, so the drafts past a sequence's end have to change nothing."""
    for room in (3, 8, 16):
        lengths = [2, 0, room, 1, 1]
        call = make_call(5, 1, 2, family=family, length=room)
        call["indices"][3] = -1
        expected_o, expected_pool = reference(call | {"counts": counts(*lengths)})
        ragged = packed(call, lengths, spare=3)
        o = speculate(**ragged, max_drafts=room)
        assert_matches(
            call, o, (packed({"v": expected_o}, lengths, spare=3)["v"].nan_to_num(), expected_pool)
        )


@gpu
@pytest.mark.simulated("sm_90a")
def test_packed_bounds_padded_with_zeros_and_a_sequence_past_the_room():
    call = make_call(3, 1, 2, length=6)
    expected_o, expected_pool = reference(call | {"counts": counts(4, 0, 0)})
    expected_o[:, 4:] = 0
    ragged = packed(call, [6, 0, 0]) | {"cu_seqlens": counts(0, 6, 0, 0)}
    assert_matches(call, speculate(**ragged, max_drafts=4), (expected_o[:1], expected_pool))


@gpu
@pytest.mark.hardware
def test_a_graph_replays_with_new_lengths_trees_and_slots():
    def new_call(lengths):
        call = random_trees(make_call(3, length=6)) | {"counts": counts(*lengths)}
        return call, packed(call, lengths, spare=18 - sum(lengths))

    _, captured = new_call([6, 6, 6])
    speculate(**captured)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = speculate(**captured)
    for lengths in ([1, 6, 3], [5, 0, 2]):
        call, ragged = new_call(lengths)
        for name in filter(lambda name: torch.is_tensor(ragged[name]), ragged):
            captured[name].copy_(ragged[name])
        expected_o, expected_pool = tree_reference(call)
        graph.replay()
        expected_o = packed({"v": expected_o}, lengths, spare=18 - sum(lengths))["v"].nan_to_num()
        assert_matches(captured, o, (expected_o, expected_pool))


@gpu
@pytest.mark.simulated("sm_90a")
def test_drafts_go_into_a_slice_of_a_larger_buffer():
    call = make_call(3, length=5)
    call["indices"][1] = -1
    frame = torch.full((5, 8, 4, 384), torch.nan, device="cuda")
    drafts = frame[1:4, :5]
    assert verify(**call, drafts=drafts)[1] is drafts
    assert torch.equal(drafts, verify(**call)[1])
    assert not drafts[1].any()
    assert frame.isnan().sum() == frame.numel() - drafts.numel()
    expected = reference(call)[1]
    commit_drafts(drafts, call["state"], call["indices"], counts(5, 5, 5))
    assert relative_rms(call["state"], expected) < STATE_ERROR
    with pytest.raises(ArgumentError, match="rows of drafts are not contiguous"):
        verify(**call, drafts=torch.zeros(3, 5, 4, 385, device="cuda")[..., 1:])


@families
@pytest.mark.parametrize(
    ("length", "extra", "message"),
    [
        (17, {}, "verify takes 1 to 16 tokens a sequence"),
        (0, {}, "verify takes 1 to 16 tokens a sequence"),
        (4, {"drafts": torch.zeros(5, 4, 4, 256)}, "pass [N, T, HV, V + 2 K] = [5, 4, 4, 384]"),
        (4, {"drafts": torch.zeros(5, 4, 4, 384).half()}, "drafts is torch.float16"),
        (4, {"parents": torch.zeros(5, 3).int()}, "pass [N, T] = [5, 4]"),
        (4, {"cu_seqlens": torch.zeros(6).int()}, "with cu_seqlens it must be 1"),
        (4, {}, "state is on cpu"),
    ],
)
def test_verify_refuses(family, length, extra, message):
    with pytest.raises(ArgumentError, match=re.escape(message)):
        verify(**make_call(family=family, length=length, device="cpu"), **extra)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("counts", 2, "counts is a int; pass a dense torch.Tensor"),
        ("counts", torch.zeros(2), "counts is torch.float32"),
        ("counts", torch.zeros(3).int(), "pass [N] = [2]"),
        ("drafts", torch.zeros(2, 17, 1, 192), "T from 1 to 16"),
        ("path", torch.zeros(3, 2).int(), "pass [N, P] with N = 2"),
        ("parents", torch.zeros(2, 3).int(), "pass [N, T] = [2, 4]"),
        ("null_slot", 0.0, "null_slot is a float; pass a Python int"),
        ("drafts", torch.zeros(2, 4, 2, 192), "pass [N, T, HV, V + 2 K] = [2, 4, 1, 192]"),
        ("state", torch.zeros(3, 1, 64, 32), "state has shape [3, 1, 64, 32]"),
        ("state", torch.zeros(3, 1, 64, 64), "state is on cpu"),
    ],
)
def test_commit_refuses(name, value, message):
    call = {"drafts": torch.zeros(2, 4, 1, 192), "state": torch.zeros(3, 1, 64, 64)}
    call |= dict.fromkeys(("indices", "counts"), torch.zeros(2).int())
    with pytest.raises(ArgumentError, match=re.escape(message)):
        commit_drafts(**call | {name: value})
