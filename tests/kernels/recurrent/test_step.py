"""A recurrence that the package does not have runs on the shared kernels as they are."""

# ruff: noqa: E402

from dataclasses import dataclass

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from cula_core.errors import ArgumentError
from cula_kernels import commit_drafts
from cula_kernels.device.math import exp
from cula_kernels.recurrent.step import Prepared
from cula_kernels.runtime.arguments import Expected
from cula_kernels.runtime.decode import NO_LAYER, run_decode
from cula_kernels.runtime.recurrent import TokenCall
from cula_kernels.runtime.speculative import given_to_verify, run_verify
from tests.kernels.pool_cases import assert_matches, make_call, reference

NAMES = ("q", "k", "v", "g", "beta", "state", "indices")
OWN = {"g": Expected("..., HV"), "beta": Expected("..., HV"), "dt_bias": Expected("HV")}


@dataclass(frozen=True)
class HeadGateRule:
    def transform(self, share, inputs, head):
        bias = inputs.dt_bias[head]
        return lambda token: Prepared(token.q, token.k, (exp(token.g[0] + bias),) * len(token.k), token.beta)


def describe(given, _flags, g, beta, _rates, dt_bias, _constant):
    return TokenCall(given.joined(OWN, {"g": g, "beta": beta, "dt_bias": dt_bias}), HeadGateRule())


def decode(call, bias):
    tensors = (*map(call.get, NAMES), None, bias, None)
    return run_decode("head_gate", describe, None, tensors, None, None, None, NO_LAYER)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 3], ids=["decode", "verify"])
def test_it_equals_kda_with_that_gate_in_every_channel(length):
    call = make_call(2, 1, 2, length=length, gate="ready", transforms=False)
    g, bias = call["g"][..., 0], -torch.rand(2, device="cuda")
    expected = reference(call | {"g": (g + bias)[..., None].expand_as(call["g"])})
    if length == 1:
        o = decode(call | {"g": g}, bias)
    else:
        required = tuple(map(call.get, ("q", "k", "v", "state", "indices")))
        given = given_to_verify("head_gate", required, (None,) * 4, (None,) * 3)
        o, drafts = run_verify(describe(given, None, g, call["beta"], None, bias, None))
        commit_drafts(drafts, call["state"], call["indices"], torch.full_like(call["indices"], length))
    assert_matches(call, o, expected)


def test_a_gate_for_each_channel_is_refused_in_its_terms():
    call = make_call(device="cpu")
    with pytest.raises(ArgumentError, match=r"head_gate: g has shape .* pass \[N, 1, HV\] = \[5, 1, 4\]"):
        decode(call, torch.zeros(4))
