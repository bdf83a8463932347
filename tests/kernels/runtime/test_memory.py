"""A tensor whose memory is not its value, or is another's too, is used rightly or refused by name."""

# ruff: noqa: E402

import random

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor

import cula_kernels
from cula_core.errors import ArgumentError
from cula_kernels.runtime.memory import extent_of, overlaps_itself, share_memory
from tests.kernels import pool_cases
from tests.kernels.gradient_cases import gradients, seeds_for
from tests.kernels.pool_cases import cloned
from tests.kernels.prefill_cases import make_call, run, same


def on_a_card(test):
    return pytest.mark.gpu(pytest.mark.simulated("sm_90a")(test))


def prefill(**call):
    return cula_kernels.lightning_prefill(**call)


def packed_call():
    return pool_cases.packed(pool_cases.make_call(2, 2, 2, length=40, family="lightning"), [40, 20])


POOL_CALLS = {
    "decode": (pool_cases.decode, lambda: pool_cases.make_call(3, 4, 4)),
    "speculate": (pool_cases.speculate, lambda: pool_cases.make_call(3, length=3)),
    "prefill": (prefill, packed_call),
}


class Weight(torch.nn.Parameter):
    """As engines have. Its memory is its value."""


def freed(x):
    x = torch.stack([x] * 17)[16]
    x.untyped_storage().resize_(0)
    return x


LAZY = {
    "negated": lambda x: (-x)._neg_view(),
    "pending": AsyncCollectiveTensor,
}
REFUSED = {
    "is a TwoTensor": lambda x: TwoTensor(x, x),
    "is a FakeTensor": lambda x: FakeTensorMode().from_tensor(x),
    "is a torch.sparse_coo": torch.Tensor.to_sparse,
    "is on meta": lambda x: x.to("meta"),
    "is a tensor under a torch.func transform": torch._to_functional_tensor,
    "has had its storage freed": freed,
}


@on_a_card
@pytest.mark.parametrize("kind", LAZY)
def test_a_lazy_input_gives_the_bits_of_its_value(kind):
    expected = run(call := make_call("kda", 5))
    for name in ("v", "A_log", "initial_state"):
        assert same(run(call | {name: LAZY[kind](call[name])}), expected)
    call = pool_cases.make_call(2)
    expected = pool_cases.decode(**cloned(call))
    assert torch.equal(pool_cases.decode(**call | {"dt_bias": LAZY[kind](call["dt_bias"])}), expected)


@on_a_card
def test_a_subclass_with_plain_memory_is_read_as_it_is():
    call = make_call("kda", 5)
    assert same(run(call | {"A_log": Weight(call["A_log"], requires_grad=False)}), run(call))


@on_a_card
def test_a_zero_tensor_is_zeros_and_a_lazy_gradient_is_its_value():
    call = make_call("kda", 5)
    zeros = torch._efficientzerotensor(call["v"].shape, dtype=torch.bfloat16, device=call["v"].device)
    assert same(run(call | {"v": 0 * call["v"]}), run(call | {"v": zeros}))
    seeds = seeds_for(call)
    assert same(gradients(call, seeds).values(), gradients(call, list(map(LAZY["negated"], seeds))).values())


@on_a_card
@pytest.mark.parametrize("message", REFUSED)
def test_any_other_is_refused_by_name_after_a_plain_call(message):
    for function, call, names in (
        (run, make_call("kda", 5), ("k", "A_log", "initial_state")),
        (lambda call: pool_cases.decode(**call), pool_cases.make_call(2), ("v", "dt_bias", "indices")),
    ):
        function(call)
        for name in names:
            with pytest.raises(ArgumentError, match=f": {name} {message}"):
                function(call | {name: REFUSED[message](call[name])})


@on_a_card
def test_a_transform_is_refused_by_name():
    call = make_call("kda", 5)
    for transform, v in ((torch.func.vmap, call["v"][None]), (torch.func.grad, call["v"])):
        with pytest.raises(ArgumentError, match=r"v is a tensor under a torch\.func transform"):
            transform(lambda v: run(call | {"v": v})[0].sum())(v)


@on_a_card
def test_what_is_written_in_place_may_not_be_lazy():
    pool_cases.decode(**(call := pool_cases.make_call(2)))
    with pytest.raises(ArgumentError, match="state is a lazily negated"):
        pool_cases.decode(**call | {"state": call["state"]._neg_view()})


@on_a_card
@pytest.mark.parametrize("kind", ["decode", "prefill"])
@pytest.mark.parametrize("name", "qkv")
@pytest.mark.parametrize("shift", [None, 0, 128])
def test_an_out_may_overlap_an_input(kind, name, shift):
    """It is the same tensor, another on the same memory, or one head further on."""
    function, make = POOL_CALLS[kind]
    call = make()
    plain = cloned(call) | {"out": torch.empty_like(call["v"])}
    expected = function(**plain)
    for _ in range(2):
        memory, size = call["v"].new_empty(call["v"].numel() + 128), call["v"].numel()
        given = memory[:size].view(expected.shape).copy_(call[name])
        out, again = (
            given if shift is None else memory[shift : shift + size].view(expected.shape),
            cloned(call),
        )
        assert function(**again | {name: given, "out": out}) is out
        assert same((out, again["state"]), (expected, plain["state"]))


@on_a_card
@pytest.mark.parametrize("kind", POOL_CALLS)
def test_a_pool_may_overlap_nothing_and_what_is_written_not_itself(kind):
    function, make = POOL_CALLS[kind]
    call = make()
    call["out"] = torch.empty_like(call["v"])
    function(**call)
    before = call["state"].clone()
    inside = call["state"].view(torch.bfloat16).flatten()[-call["v"].numel() :].view(call["v"].shape)
    changes = [
        ({"out": inside}, "out overlaps state|state overlaps out"),
        ({"out": call["out"][:, :, :1].expand_as(inside)}, "out is expanded"),
    ]
    if kind != "speculate":  # verify only reads it
        changes += [
            ({"v": inside}, "state overlaps v"),
            ({"state": call["state"][:1].expand_as(before)}, "state is expanded"),
        ]
    for change, message in changes:
        with pytest.raises(ArgumentError, match=message):
            function(**call | change)
    assert torch.equal(call["state"], before)


@on_a_card
def test_tensors_may_interleave_in_an_engines_pages():
    call = pool_cases.make_call(2)
    plain, size = cloned(call), call["state"][0].numel()
    pages = call["state"].new_empty(len(call["state"]), size + 256)
    call["state"] = pages[:, :size].view(call["state"].shape).copy_(call["state"])
    out = pages[:2, size:].view(torch.bfloat16).view(call["v"].shape)
    assert torch.equal(pool_cases.decode(**call, out=out), pool_cases.decode(**plain))
    assert torch.equal(call["state"], plain["state"])


def test_random_views_share_memory_exactly_when_they_share_an_element():
    draw, memory, verdicts = random.Random(0).randint, torch.arange(400), set()
    for _ in range(300):
        a, b = (
            memory.as_strided([draw(1, 4) for _ in "xyz"], [draw(0, 30) for _ in "xyz"], draw(0, 40))
            for _ in "ab"
        )
        verdicts.add(shared := bool(torch.isin(a.flatten().clone(), b.flatten().clone()).any()))
        assert share_memory(a, b) == shared
        assert extent_of(a) == 8 * int(a.max() - a.min() + 1)
        assert overlaps_itself(a) or a.unique().numel() == a.numel()
    assert verdicts == {False, True}
