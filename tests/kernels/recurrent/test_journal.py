"""A pool with a journal, held to the float64 recurrence over the life of its slots."""

# ruff: noqa: E402

from itertools import product

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_kernels
from cula_core.errors import ArgumentError
from cula_kernels import commit_drafts, flush_journal, new_journal
from cula_kernels.recurrent.variant import JournalForm
from cula_kernels.runtime.arguments import KEY_SIZES, VALUE_SIZES
from tests.kernels import pool_cases
from tests.kernels.chunked.test_pool import batch, prefill, tensor
from tests.kernels.pool_cases import FAMILIES, OUTPUT_ERROR, STATE_ERROR, cloned, decode, make_call, speculate
from tests.kernels.prefill_cases import TOKENS, families, relative_rms

pytestmark = pytest.mark.gpu
SLOTS = 5


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Life:
    """A pool with its journal, and the states that its slots should have."""

    def __init__(self, family, sizes=(128, 128), heads=(1, 2), **form):
        self.shape, self.form = (3, *heads, *sizes), {"family": family, "slots": SLOTS, **form}
        self.first = make_call(*self.shape, **self.form)
        if family == "lightning":
            self.first["g_gamma"] /= 50
        else:
            self.first["dt_bias"] -= 3
        self.state, self.exact = self.first["state"], self.first["state"].double()
        self.journal = new_journal(family, self.state, key_heads=heads[0])

    def call(self, slots, length=1):
        fresh = make_call(*self.shape, **self.form, length=length)
        tokens = {name: fresh[name] for name in fresh.keys() & TOKENS}
        return self.first | tokens | {"indices": tensor(slots), "journal": self.journal}

    def decode(self, slots):
        call = self.call(slots)
        expected, self.exact = pool_cases.reference(call | {"state": self.exact})
        return relative_rms(decode(**call), expected)

    def speculate(self, slots, counts, length=4):
        call = self.call(slots, length) | {"counts": tensor(counts)}
        expected, self.exact = pool_cases.reference(call | {"state": self.exact})
        return relative_rms(speculate(**call), expected)

    def flushed(self):
        state, journal = self.state.clone(), self.journal.clone()
        flush_journal(state, journal, torch.arange(SLOTS, device="cuda"))
        return state


FORMS = [
    pytest.param({}, id="fp32"),
    pytest.param({"pool_dtype": torch.bfloat16}, id="bf16"),
    pytest.param({"by_channel": True, "sizes": (96, 192)}, id="KV-96-192"),
    pytest.param(
        {"pool_dtype": torch.float16, "by_channel": True, "sizes": (64, 64), "heads": (3, 3)}, id="fp16"
    ),
    pytest.param({"pool_dtype": torch.bfloat16, "by_channel": True, "sizes": (96, 192)}, id="bf16-KV-96-192"),
    pytest.param({"sizes": (128, 256), "heads": (2, 6)}, id="128-256"),
]


@pytest.mark.simulated("sm_90a", form={})
@pytest.mark.simulated("sm_90a", "sm_80", "sm_120a", family="gdn", form={"pool_dtype": torch.bfloat16})
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_slots_fill_and_fold_at_different_steps(family, form):
    life = Life(family, **form)
    untouched = life.state[4].clone()
    errors = [life.decode([0, 1 + step % 2, -1 if step % 3 else 3]) for step in range(20)]
    for counts in ([4, 0, 2], [3, 4, 4], [1, 4, 9], [4, 4, 0], [4, 4, 1], [2, 3, 3]):
        errors += [life.speculate([2, 0, 3], counts), life.decode([3, SLOTS, 1])]
    assert max(errors) < OUTPUT_ERROR
    limit = STATE_ERROR if life.state.dtype == torch.float32 else OUTPUT_ERROR
    assert relative_rms(life.flushed(), life.exact) < limit < relative_rms(life.state, life.exact)
    assert torch.equal(life.state[4], untouched)
    assert not life.journal[4].any()


@pytest.mark.simulated("sm_90a", family="gdn")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_state_is_written_at_every_ninth_step(family):
    life, written = Life(family), []
    for step in range(1, 19):
        before = life.state.clone()
        life.decode([0, 1, 2])
        written += [step] * (not torch.equal(life.state, before))
    assert written == [9, 18]


POOLS = [torch.float32, torch.bfloat16]


@pytest.mark.simulated("sm_90a", family="kda")
@pytest.mark.parametrize("dtype", POOLS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_rejected_draft_leaves_no_trace(family, dtype):
    life = Life(family, pool_dtype=dtype)
    pools = cloned({"state": life.state, "journal": life.journal})
    untouched = life.state[0].clone()
    for _ in range(6):
        call = life.call([0, 1, 2], 4) | {"counts": tensor([0, 1, 3])}
        spoilt, is_rejected = cloned(call) | pools, torch.arange(4, device="cuda") >= call["counts"][:, None]
        for name in spoilt.keys() & TOKENS:
            spoilt[name][is_rejected] = torch.nan
        assert torch.equal(speculate(**call)[~is_rejected], speculate(**spoilt)[~is_rejected])
    flush_journal(*pools.values(), tensor([0, 1, 2]))
    assert torch.equal(life.flushed(), pools["state"])
    assert torch.equal(pools["state"][0], untouched)


@pytest.mark.simulated("sm_90a", family="gdn", length=5)
@pytest.mark.simulated("sm_90a", family="kda", length=16)
@pytest.mark.parametrize("length", [5, 16])
@pytest.mark.parametrize("family", FAMILIES)
def test_trees(family, length):
    life = Life(family)
    plain, parents = life.state.clone(), tensor([[(t - 1) // 2 for t in range(length)]] * 3)
    for _ in range(6):
        call = life.call([0, 1, 2], length) | {"parents": parents, "counts": tensor([length, 4, 3])}
        expected = speculate(**call | {"state": plain, "journal": None})
        assert relative_rms(speculate(**call), expected) < 1e-3
    assert relative_rms(life.flushed(), plain) < STATE_ERROR


@pytest.mark.simulated("sm_80", "sm_120a", dtype=torch.float32)
@pytest.mark.parametrize("dtype", POOLS)
def test_the_most_drafts_on_the_largest_heads(dtype):
    """They need the most shared memory. The second round has to store the states."""
    life = Life("kda", sizes=(128, 256), heads=(1, 1), pool_dtype=dtype)
    assert max(life.speculate([0, 1, -1], [16, 9, 3], 16) for _ in range(2)) < OUTPUT_ERROR
    assert relative_rms(life.flushed(), life.exact) < (
        STATE_ERROR if dtype == torch.float32 else OUTPUT_ERROR
    )


@pytest.mark.simulated("sm_90a")
def test_packed_drafts_on_a_strided_pool():
    """A count above a sequence's length accepts all its tokens, and no more."""
    life = Life("gdn")
    plain, life.state = life.state, life.state.repeat_interleave(2, 3)[..., ::2]
    packed = {
        "cu_seqlens": tensor([0, 4, 4, 7]),
        "max_drafts": 4,
        "counts": tensor([3, 2, 4]),
        "state": life.state,
    }
    for _ in range(7):
        call = life.call([0, 1, 2], 4) | packed
        call |= {name: call[name].flatten(0, 1)[None, :8] for name in TOKENS}
        expected = speculate(**call | {"state": plain, "journal": None})
        assert relative_rms(speculate(**call), expected) < 1e-3
    flush_journal(life.state, life.journal, call["indices"])
    assert relative_rms(life.state, plain) < STATE_ERROR


@pytest.mark.simulated("sm_90a")
def test_drafts_wait_through_a_flush_and_are_committed_once():
    life = Life("gdn")
    life.decode([0, 1, 2])
    call, counts = life.call([0, 1, 2], 4), tensor([2, 4, 0])
    _, life.exact = pool_cases.reference(call | {"state": life.exact, "counts": counts})
    _, drafts = pool_cases.verify(**call)
    assert drafts.shape == (3, 4, 2, 0)
    flush_journal(life.state, life.journal, call["indices"])
    for _ in range(2):
        commit_drafts(drafts, life.state, call["indices"], counts, journal=life.journal)
    assert relative_rms(life.flushed(), life.exact) < STATE_ERROR
    with pytest.raises(ArgumentError, match="verify left them in a journal"):
        commit_drafts(drafts, life.state, call["indices"], counts)


@pytest.mark.simulated("sm_90a")
def test_a_journal_for_decode_alone_is_smaller():
    life = Life("gdn", pool_dtype=torch.bfloat16)
    full, life.journal = life.journal, new_journal("gdn", life.state, key_heads=1, drafts=False)
    assert life.journal.nbytes <= full.nbytes / 2
    assert max(life.decode([0, 1, 2]) for _ in range(11)) < OUTPUT_ERROR
    with pytest.raises(ArgumentError, match="no room for drafts"):
        life.speculate([0, 1, 2], [1, 1, 1])


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize(("of_keys", "of_values"), [(1e-12, 1e20), (1e9, 1e-25)])
def test_entries_in_16_bits_keep_the_range_of_bf16(of_keys, of_values):
    life = Life("lightning", pool_dtype=torch.bfloat16)
    life.state.zero_(), life.exact.zero_()
    for _ in range(3):
        call = life.call([0, 1, 2])
        call |= {"k": call["k"] * of_keys, "v": call["v"] * of_values}
        expected, life.exact = pool_cases.reference(call | {"state": life.exact})
        assert relative_rms(decode(**call), expected) < OUTPUT_ERROR
    assert relative_rms(life.flushed(), life.exact) < OUTPUT_ERROR


@pytest.mark.simulated("sm_90a")
def test_no_two_journals_of_a_pool_have_one_size():
    for heads, value_size, key_size in product((1, 2, 6, 64), VALUE_SIZES, KEY_SIZES):
        groups = [group for group in range(1, heads + 1) if heads % group == 0]
        forms = [JournalForm(heads, value_size, key_size, *each) for each in product(groups, *[(0, 1)] * 3)]
        assert len({each.size for each in forms}) == len(forms)


@pytest.mark.simulated("sm_90a", family="gdn")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_fused_step(family):
    life, channels = Life(family), 4 * 128
    layer = {
        "conv_state": torch.randn(SLOTS, channels, 3, device="cuda").bfloat16(),
        "conv_weight": torch.randn(channels, 4, device="cuda"),
        "output_gate": torch.randn_like(life.first["v"]),
    }
    plain = cloned({"state": life.state, "conv_state": layer["conv_state"], "journal": None})
    for _ in range(11):
        call = life.call([3, -1, 0]) | layer
        assert relative_rms(decode(**call), decode(**call | plain)) < 1e-3
    assert relative_rms(life.flushed(), plain["state"]) < STATE_ERROR
    assert torch.equal(layer["conv_state"], plain["conv_state"])


@pytest.mark.simulated("sm_90a", family="lightning")
@pytest.mark.parametrize("family", families("-pool"))
def test_prefill_takes_a_slots_journal_and_leaves_none(family):
    """The rows go on, start afresh, are empty and are padding. Of the checkpoints only the first is kept."""
    pool = torch.randn(8, 1, 128, 64, device="cuda")
    journal, slots = new_journal(family, pool), torch.arange(8, device="cuda")
    for _ in range(3):
        step = make_call(8, 1, 1, 64, 128, family=family)
        decode(**step | {"state": pool, "indices": slots, "journal": journal})
    plain, before = pool.clone(), (pool.clone(), journal.clone())
    flush_journal(plain, journal.clone(), slots)
    call, indices = batch(family, [20, 3, 0, 2]), tensor([0, 1, 2, -1])
    options = {
        "has_state": tensor([1, 0, 0, 1], torch.bool),
        "checkpoint_offsets": tensor([[7, 21], [-1, -1], [0, 0], [1, 1]]),
        "checkpoint_indices": tensor([[3, 4], [4, 4], [5, 5], [6, 6]]),
    }
    o = prefill(call, pool, indices, **options, journal=journal)
    assert torch.equal(o, prefill(call, plain, indices, **options))
    left = [2, 4, 5, 6, 7]
    assert all(torch.equal(now[left], then[left]) for now, then in zip((pool, journal), before, strict=True))
    assert torch.equal(pool[[0, 1, 3]], plain[[0, 1, 3]])
    flush_journal(pool, journal, slots)
    assert torch.equal(pool, plain)


@pytest.mark.simulated("sm_90a")
def test_a_slot_is_its_state_and_its_row_in_an_engines_pages():
    life = Life("gdn")
    sizes = [life.state[0].numel(), life.journal.shape[1], 4]
    pages = torch.zeros(SLOTS, sum(sizes), device="cuda")
    state, life.journal, _ = pages.split(sizes, 1)
    life.state = life.first["state"] = state.view_as(life.state).copy_(life.state)
    errors = [life.decode([0, 1, -1]) for _ in range(3)]
    pages[2], life.exact[2], pages[1], life.exact[1] = pages[0], life.exact[0], 0, 0
    errors += [life.decode([0, 1, 2]) for _ in range(7)]
    assert max(errors) < OUTPUT_ERROR
    assert relative_rms(life.flushed(), life.exact) < STATE_ERROR


@pytest.mark.simulated("sm_90a")
def test_blocks_prefetch_for_later_ones_whose_rows_may_be_padding():
    """There is more than one wave of blocks."""
    call = make_call(280, 1, 2, family="gdn", pool_dtype=torch.bfloat16)
    call["indices"][::7], call["indices"][3::7] = -1, 2**31 - 1
    journal, exact = new_journal("gdn", call["state"], key_heads=1), call["state"]
    for _ in range(2):
        expected, exact = pool_cases.reference(call | {"state": exact})
        assert relative_rms(decode(**call, journal=journal), expected) < OUTPUT_ERROR


@pytest.mark.hardware
@pytest.mark.parametrize("family", FAMILIES)
def test_a_graph_replays_with_the_bits_of_plain_calls(family):
    call = Life(family, heads=(8, 32)).call([0, 2, 3])
    eager, out = cloned(call), torch.empty_like(call["v"])
    decode(**cloned(call), out=out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        decode(**call, out=out)
    for _ in range(20):
        graph.replay()
        assert torch.equal(out, decode(**eager))
    assert all(torch.equal(call[name], eager[name]) for name in ("state", "journal"))


@pytest.mark.parametrize("decay", [0.9, 0.99, 0.999])
@pytest.mark.parametrize("family", FAMILIES[:2])
def test_a_bf16_pool_drifts_at_most_half_as_far(family, decay):
    """The slot's state is read through an fp32 copy of the pool, or the flush would add a rounding of its own."""
    call = make_call(1, 2, 2, family=family, length=4096, gate="ready", pool_dtype=torch.bfloat16, slots=1)
    call["g"].fill_(decay).log_()
    _, exact = pool_cases.reference(call)
    plain, journal = call["state"].clone(), new_journal(family, call["state"])
    for t in range(4096):
        step = call | {name: call[name][:, t : t + 1] for name in TOKENS}
        decode(**step | {"state": plain})
        decode(**step, journal=journal)
    flush_journal(state := call["state"].float(), journal, call["indices"])
    drifts = relative_rms(state, exact), relative_rms(plain, exact)
    print(f"{drifts[0]:.4f} with a journal, and {drifts[1]:.4f} without")
    assert drifts[0] <= drifts[1] / 2


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize(
    ("journal", "message"),
    [
        (lambda pool: new_journal("gdn", pool), "one decay a head"),
        (lambda pool: new_journal(" KDA", pool, key_heads=1), "keeps 1 heads of keys, but k has 2"),
        (lambda pool: new_journal("kda", pool)[:, :-32], "fit no journal of this pool"),
        (lambda pool: new_journal("kda", pool)[1:], r"pass \[slots, n\]"),
        (lambda pool: new_journal("kda", pool).half(), r"journal is torch\.float16"),
        (lambda pool: new_journal("kda", pool).T.contiguous().T, "not contiguous"),
        (lambda pool: new_journal("mamba", pool), "kind is 'mamba'"),
        (lambda pool: new_journal("kda", pool, key_heads=3), "divides HV = 4"),
        (lambda pool: new_journal("kda", pool[0]), r"pass \[slots, HV, V, K\]"),
    ],
)
def test_a_journal_that_does_not_fit_is_refused(journal, message):
    call = make_call()
    with pytest.raises(ArgumentError, match=message):
        cula_kernels.kda_decode(**call, journal=journal(call["state"]))


@pytest.mark.simulated("sm_90a")
def test_a_step_can_ignore_a_slots_journal_and_can_flush_it():
    life = Life("gdn")
    for _ in range(3):
        life.decode([0, 1, 2])
    life.exact[0] = life.state[0]
    before, call = life.state.clone(), life.call([0, 1, 2])
    expected, life.exact = pool_cases.reference(call | {"state": life.exact})
    o = decode(**call, has_journal=tensor([0, 3, 3]), flush=tensor([0, 1, 0], torch.bool))
    assert relative_rms(o, expected) < OUTPUT_ERROR
    assert relative_rms(life.state[1], life.exact[1]) < STATE_ERROR
    assert torch.equal(life.state[[0, 2]], before[[0, 2]])
    assert relative_rms(life.flushed(), life.exact) < STATE_ERROR
    with pytest.raises(ArgumentError, match="has_journal and flush are about a journal"):
        decode(**call | {"journal": None}, flush=tensor([0, 1, 0]))
