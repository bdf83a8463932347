"""A call is prepared once, and repeated at any length and batch size."""

# ruff: noqa: E402

import gc
import inspect
import weakref

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_kernels
from cula_core.errors import ArgumentError, BuildError
from cula_kernels.runtime.arguments import Arguments
from cula_kernels.runtime.chunked_entry import ChunkedEntry
from cula_kernels.runtime.entry import Entry
from tests.kernels import pool_cases, prefill_cases
from tests.kernels.gradient_cases import gradients, seeds_for
from tests.kernels.prefill_cases import TOKENS, make_call, run, same
from tests.support import posing_as

LAYER_PARTS = ("causal_conv1d", "rms_norm_gated")
"""They hand on only the arguments that a kernel needs."""
KERNELS = [
    name
    for name in cula_kernels.__all__
    if name not in ("build_cp_context", "fla", "new_journal", "precompile", "nvfp4_quantize", *LAYER_PARTS)
]
LAYOUTS = {
    "contiguous": lambda x: x,
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "channels first": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "in a wider tensor": lambda x: torch.cat([x, x], 2)[:, :, : x.shape[2]],
}
simulated = pytest.mark.simulated("sm_90a")


@pytest.fixture
def prepared(monkeypatch, unprepared):
    """The function of each call that is prepared during the test."""
    functions, begin = [], Arguments.__init__
    monkeypatch.setattr(
        Arguments, "__init__", lambda self, name, *rest: functions.append(name) or begin(self, name, *rest)
    )
    return functions


def laid_out(call, layout):
    return call | {name: LAYOUTS[layout](call[name]) for name in call.keys() & TOKENS}


@pytest.mark.parametrize("name", KERNELS)
def test_a_function_hands_on_its_arguments_in_the_order_of_its_signature(name, monkeypatch):
    function, seen = getattr(cula_kernels, name), []
    for kind in (Entry, ChunkedEntry):
        monkeypatch.setattr(kind, "call", lambda entry, *values: seen.append((entry.name, values)))
    names = tuple(inspect.signature(function).parameters)
    function(**dict(zip(names, names, strict=True)))
    assert seen == [(name, names)]
    assert (function.__code__.co_name, hasattr(function, "__wrapped__")) == (name, False)


@pytest.mark.gpu
@simulated
@pytest.mark.parametrize("layout", LAYOUTS)
def test_chunks_at_new_lengths_and_batch_sizes_are_filled_in(layout, prepared):
    for length, batch in ((24, 2), (40, 3), (8, 1), (24, 2)):
        prefill_cases.assert_matches(laid_out(make_call("kda", length, batch=batch), layout))
    assert prepared == ["chunk_kda"]


@pytest.mark.gpu
@pytest.mark.simulated("sm_90a", family=["kda", "lightning"])
@pytest.mark.parametrize("family", pool_cases.FAMILIES)
def test_a_backward_pass_at_new_lengths_gives_the_bits_of_one_prepared_for_them(family, prepared, unprepared):
    calls = [make_call(family, lengths=lengths) for lengths in ([20, 3], [5, 0, 30])]
    seeds = list(map(seeds_for, calls))
    found = list(map(gradients, calls, seeds))
    assert len(prepared) == 2
    unprepared.clear()
    assert same(found[1].values(), gradients(calls[1], seeds[1]).values())


@pytest.mark.gpu
@simulated
@pytest.mark.parametrize("kind", ["decode", "speculate", "prefill"])
def test_calls_on_a_pool_at_new_sizes_are_filled_in(kind, prepared):
    for batch, length in ((2, 3), (4, 2), (1, 5)):
        call = pool_cases.make_call(batch, length=1 if kind == "decode" else length)
        o, pool = pool_cases.reference(call)
        if kind == "prefill":
            found = cula_kernels.kda_prefill(**pool_cases.packed(call, [length] * batch))
        else:
            found = getattr(pool_cases, kind)(**call)
        assert prefill_cases.relative_rms(found.view(o.shape), o) < prefill_cases.ERROR
        assert prefill_cases.relative_rms(call["state"], pool) < prefill_cases.ERROR
    assert len(prepared) == (2 if kind == "speculate" else 1)


@pytest.mark.gpu
@simulated
def test_a_stride_that_follows_the_length_may_stop_being_aligned():
    call = make_call("kda", 8, batch=2)
    for gap in (8, 1):
        k = call["k"].new_empty(2, 8 * 256 + gap)[:, :-gap].view(call["k"].shape).copy_(call["k"])
        assert same(run(call | {"k": k}), run(call))


@pytest.mark.gpu
@simulated
def test_a_stride_that_one_sequence_never_takes_counts_for_two():
    for batch in (1, 2):
        call = pool_cases.make_call(batch)
        q = call["q"].new_empty(2 * 257).as_strided(call["q"].shape, (257, 256, 128, 1)).copy_(call["q"])
        assert torch.equal(pool_cases.decode(**pool_cases.cloned(call) | {"q": q}), pool_cases.decode(**call))


@pytest.mark.gpu
@simulated
@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("k", lambda x: x[:, 1:], "k has shape"),
        ("beta", lambda x: x[:, 1:], "beta has shape"),
        ("initial_state", lambda x: x[1:], "initial_state has shape"),
        ("cu_seqlens", lambda x: x[1:], "initial_state has shape"),
        ("cu_seqlens", lambda x: x[:0], "cu_seqlens has shape"),
        ("g", lambda x: x.half(), "g is torch.float16"),
    ],
)
def test_sizes_that_disagree_are_refused_once_the_call_is_prepared(name, spoil, message):
    run(call := make_call("kda", lengths=[3, 2]))
    with pytest.raises(ArgumentError, match=message):
        run(call | {name: spoil(call[name])})


@pytest.mark.gpu
@simulated
def test_a_size_past_its_limit_is_refused_once_the_call_is_prepared():
    pool_cases.verify(**pool_cases.make_call(2, length=2))
    with pytest.raises(ArgumentError, match="verify takes 1 to 16"):
        pool_cases.verify(**pool_cases.make_call(2, length=17))


@pytest.mark.gpu
@simulated
def test_a_tensor_given_twice_is_prepared_once_and_then_told_apart(prepared):
    call = make_call("kda", 5)
    for each in (call | {"k": call["q"]}, call | {"k": call["q"]}, call):
        prefill_cases.assert_matches(each)
    assert len(prepared) == 1


@pytest.mark.gpu
@simulated
def test_a_prepared_call_keeps_no_tensor_alive(unprepared):
    calls = [make_call("kda", 5), pool_cases.make_call(1)]
    gradients(calls[0], seeds_for(calls[0]))
    run(calls[0])
    pool_cases.decode(**calls[1])
    tensors = [weakref.ref(x) for call in calls for x in call.values() if torch.is_tensor(x)]
    del calls
    gc.collect()
    assert unprepared
    assert not any(each() is not None for each in tensors)


@pytest.mark.gpu
@simulated
@pytest.mark.filterwarnings("ignore::cula_core.errors.UntestedBuildWarning")
def test_an_untested_cutedsl_is_refused_unless_it_is_allowed(monkeypatch):
    call = pool_cases.make_call(1, 1, 1, 64, 64, family="lightning")
    expected = pool_cases.reference(call)
    with posing_as("4.99.0"):
        with pytest.raises(BuildError, match="CULA_ALLOW_UNTESTED=1"):
            pool_cases.decode(**call)
        monkeypatch.setenv("CULA_ALLOW_UNTESTED", "1")
        pool_cases.assert_matches(call, pool_cases.decode(**call), expected)
