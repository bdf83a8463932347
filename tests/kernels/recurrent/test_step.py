"""A recurrence that the package does not have runs on the shared kernels as they are."""

# ruff: noqa: E402

from dataclasses import dataclass
from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from cula_core.errors import ArgumentError
from cula_kernels import commit_drafts
from cula_kernels.device.math import exp
from cula_kernels.recurrent.step import Prepared
from cula_kernels.runtime.arguments import Expected
from cula_kernels.runtime.decode import DECODE, DecodeCall
from cula_kernels.runtime.entry import Entry
from cula_kernels.runtime.speculative import VERIFY, VerifyCall
from tests.kernels.pool_cases import assert_matches, make_call, reference

NAMES = ("q", "k", "v", "g", "beta", "state", "indices")
OWN = {"g": Expected("..., HV"), "beta": Expected("..., HV"), "dt_bias": Expected("HV")}


@dataclass(frozen=True)
class HeadGateRule:
    def transform(self, share, inputs, head):
        bias = inputs.dt_bias[head]
        return lambda token: Prepared(token.q, token.k, (exp(token.g[0] + bias),) * len(token.k), token.beta)


Tensor = torch.Tensor


def head_gate_decode(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, indices: Tensor, dt_bias: Tensor
):
    return DECODE_ENTRY.call(q, k, v, g, beta, state, indices, dt_bias)


def head_gate_verify(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, indices: Tensor, dt_bias: Tensor
):
    return VERIFY_ENTRY.call(q, k, v, g, beta, state, indices, dt_bias)


def prepare(kind, arguments):
    arguments.take(OWN)
    return kind(arguments, HeadGateRule())


DECODE_ENTRY = Entry(head_gate_decode, DECODE, partial(prepare, DecodeCall))
VERIFY_ENTRY = Entry(head_gate_verify, VERIFY, partial(prepare, VerifyCall))


def decode(call, bias):
    return head_gate_decode(*map(call.get, NAMES), bias)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 3], ids=["decode", "verify"])
def test_it_equals_kda_with_that_gate_in_every_channel(length):
    call = make_call(2, 1, 2, length=length, gate="ready", transforms=False)
    g, bias = call["g"][..., 0], -torch.rand(2, device="cuda")
    expected = reference(call | {"g": (g + bias)[..., None].expand_as(call["g"])})
    if length == 1:
        o = decode(call | {"g": g}, bias)
    else:
        o, drafts = head_gate_verify(*map((call | {"g": g}).get, NAMES), bias)
        commit_drafts(drafts, call["state"], call["indices"], torch.full_like(call["indices"], length))
    assert_matches(call, o, expected)


def test_a_gate_for_each_channel_is_refused_in_its_terms():
    call = make_call(device="cpu")
    with pytest.raises(
        ArgumentError, match=r"head_gate_decode: g has shape .* pass \[N, 1, HV\] = \[5, 1, 4\]"
    ):
        decode(call, torch.zeros(4))
