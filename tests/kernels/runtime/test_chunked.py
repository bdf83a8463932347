"""A wrong prefill call is refused before any launch, so these tests need no GPU."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from cula_core.errors import ArgumentError
from tests.kernels.prefill_cases import make_call, run


@pytest.mark.parametrize(
    ("family", "change", "cause"),
    [
        ("kda", lambda c: {}, "chunk_kda: q is on cpu"),
        ("kda", lambda c: {"q": c["q"].float()}, "q is torch.float32"),
        ("kda", lambda c: {"k": c["k"].half()}, "k is torch.float16, but with q in torch.bfloat16"),
        ("kda", lambda c: {"v": c["v"][0]}, r"pass \[B, T, HV, V\]"),
        ("kda", lambda c: {"v": c["v"][..., :96]}, "head size 96"),
        ("kda", lambda c: {"g": c["g"][:, 1:]}, r"g has shape \[1, 9, 2, 128\]"),
        ("gdn", lambda c: {}, "chunk_gated_delta_rule: q is on cpu"),
        ("gdn", lambda c: {"g": c["g"][:, 1:]}, r"g has shape .*pass \[B, T, HV\]"),
        ("gdn", lambda c: {"dt_bias": c["dt_bias"].repeat(128)}, "dt_bias has shape"),
        ("kda", lambda c: {"beta": 1.0}, "beta is a float"),
        ("kda", lambda c: {"initial_state": c["initial_state"].half()}, "initial_state is torch.float16"),
        (
            "kda",
            lambda c: {"cu_seqlens": torch.tensor([0, 4, 10])},
            r"pass \[N, HV, K, V\] = \[2, 2, 128, 128\]",
        ),
        ("kda", lambda c: {"cu_seqlens": torch.tensor([0.0, 10])}, "cu_seqlens is torch.float32"),
        ("kda", lambda c: {"lower_bound": 5.0}, "need a negative one"),
        ("kda", lambda c: {"lower_bound": None, "safe_gate": True}, "need a negative one"),
        (
            "kda",
            lambda c: {"allow_neg_eigval": True, "use_beta_sigmoid_in_kernel": False},
            "allow_neg_eigval",
        ),
        ("kda", lambda c: {"cp_context": object()}, "must come from build_cp_context"),
        ("kda", lambda c: {"return_intermediate_states": True, "g": c["g"].requires_grad_()}, "no_grad"),
        ("kda", lambda c: {"A_log": c["A_log"][1:].requires_grad_()}, "A_log has shape"),
        (
            "lightning",
            lambda c: {"g_gamma": torch.zeros(2, requires_grad=True)},
            "g_gamma requires a gradient",
        ),
        ("lightning", lambda c: {}, "chunk_lightning_attn: q is on cpu"),
        ("lightning", lambda c: {"layer_idx": 25}, "layer 25 of 24"),
        ("lightning", lambda c: {"layer_idx": None}, "layer None of 24"),
        ("lightning", lambda c: {"scale": "1"}, "scale is a str"),
    ],
)
def test_a_wrong_call_names_its_cause(family, change, cause):
    call = make_call(family, 10, device="cpu")
    with pytest.raises(ArgumentError, match=cause):
        run(call | change(call))


def test_packed_sequences_need_a_batch_of_one():
    with pytest.raises(ArgumentError, match="with cu_seqlens it must be 1"):
        run(make_call("kda", batch=2, lengths=[3, 4], device="cpu"))


def test_an_unknown_keyword_is_never_ignored():
    with pytest.raises(TypeError, match=r"chunk_kda.*head_first"):
        run(make_call("kda", 10, device="cpu") | {"head_first": True})
