"""Random prefill calls, and the float64 recurrence that judges them."""

from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

ERROR = 0.005
TOKENS = ("q", "k", "v", "g", "beta")

form = pytest.mark.xdist_group


def families(group="", names=("kda", "gdn", "lightning")):
    return [pytest.param(family, marks=form(family + group)) for family in names]


def make_call(
    family, length=100, *, batch=1, lengths=None, heads=2, value_heads=None, sizes=(128, 128),
    dtype=torch.bfloat16, gate="bounded", shift=0.0, device="cuda",
):  # fmt: skip
    """Keyword arguments for the family's chunked function. A negative `shift` weakens a delta rule's gates."""

    def randn(*shape):
        return torch.randn(*shape, device=device)

    (key_size, value_size), value_heads = sizes, value_heads or heads
    length = length if lengths is None else sum(lengths)
    q, k = randn(2, batch, length, heads, key_size).to(dtype)
    call = {
        "q": q,
        "k": k,
        "v": randn(batch, length, value_heads, value_size).to(dtype),
        "output_final_state": True,
    }
    call["initial_state"] = randn(
        batch if lengths is None else len(lengths), value_heads, key_size, value_size
    )
    if lengths is not None:
        call["cu_seqlens"] = torch.tensor([0, *lengths], device=device).cumsum(0)
    if family == "lightning":
        return call | {"layer_idx": 23, "num_layers": 24}
    channels = (key_size,) if family == "kda" else ()
    g, beta = randn(batch, length, value_heads, *channels), randn(batch, length, value_heads)
    if gate == "ready":
        q, k = (F.normalize(x.float(), dim=-1).to(dtype) for x in (q, k))
        return call | {"q": q, "k": k, "g": F.logsigmoid(g - shift), "beta": beta.sigmoid()}
    return call | {
        "g": g.to(dtype),
        "beta": beta.to(dtype),
        "A_log": 0.1 * randn(value_heads),
        "dt_bias": randn(value_heads, *channels).flatten() + shift,
        **({"lower_bound": -5.0 if gate == "bounded" else None} if family == "kda" else {}),
        **dict.fromkeys(
            ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True
        ),
    }


@contextmanager
def bf16_autocast():
    """`torch.autocast` turns itself off where there is no real card."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


def comparable(error):
    """Tests take the `max` of errors, which would pass over a NaN."""
    assert not error.isnan(), "the error is NaN"
    return float(error)


def relative_rms(got, expected):
    error = (got.double() - expected).norm()
    return comparable(error and error / expected.norm())


def same(a, b):
    return all(map(torch.equal, a, b))


def family_of(call):
    return "lightning" if "g" not in call else "kda" if call["g"].ndim == 4 else "gdn"


def run(call):
    import cula_kernels

    name = {"kda": "chunk_kda", "gdn": "chunk_gated_delta_rule", "lightning": "chunk_lightning_attn"}
    return getattr(cula_kernels, name[family_of(call)])(**call)


def reference(call):
    """The output and the final states of `call`, token by token in float64."""
    q, k, v = (call[name].double() for name in "qkv")
    batch, length, heads, _ = v.shape
    if call.get("use_qk_l2norm_in_kernel"):
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (q, k))
    decay, beta = _log_decay(call, k).exp(), _beta(call)
    spans = [(b, 0, length) for b in range(batch)]
    if "cu_seqlens" in call:
        spans = [(0, *span) for span in pairwise(call["cu_seqlens"].tolist())]
    flip = torch.Tensor.transpose if call.get("state_v_first") else lambda x, *_: x
    initial = v.new_zeros(len(spans), heads, k.shape[3], v.shape[3])
    if call.get("initial_state") is not None:
        initial = flip(call["initial_state"].double(), 2, 3)
    # Unbinding once, and stacking once, keeps autograd's work linear in the length.
    queries, keys, values, decays = (x.flatten(0, 1).unbind() for x in (q, k, v, decay))
    betas = beta is not None and beta.flatten(0, 1).unbind()
    outputs, finals = [v.new_zeros(v.shape[2:])] * (batch * length), []
    for state, (b, start, stop) in zip(initial, spans, strict=True):
        for t in range(b * length + start, b * length + stop)[:: -1 if call.get("reverse") else 1]:
            state = state * decays[t][:, :, None]
            key, u = keys[t][:, None], values[t][:, None]
            if betas:
                u = betas[t].view(heads, 1, -1) * (u - key @ state)
            state = state.baddbmm(key.mT, u)
            outputs[t] = (queries[t][:, None] @ state)[:, 0]
        finals.append(state)
    o = torch.stack(outputs).view(v.shape) if outputs else v
    return o * call.get("scale", k.shape[3] ** -0.5), flip(torch.stack(finals), 2, 3)


def _log_decay(call, k):
    heads = k.shape[2]
    if "g_gamma" in call:
        return call["g_gamma"].double()[:, None].expand(k.shape)
    if "g" not in call:
        slope = -8 / heads * (1 - call["layer_idx"] / call["num_layers"])
        return (slope * torch.arange(heads, device=k.device).double())[:, None].expand(k.shape)
    g = call["g"].double().reshape(*k.shape[:3], -1) if k.numel() else k
    if not call.get("use_gate_in_kernel"):
        return g
    a = call["A_log"].double().exp()[:, None] if "A_log" in call else 1.0
    x = g + call["dt_bias"].double().view(heads, -1) if "dt_bias" in call else g
    return -a * F.softplus(x) if call.get("lower_bound") is None else call["lower_bound"] * (a * x).sigmoid()


def _beta(call):
    if not call.get("use_beta_sigmoid_in_kernel"):
        return call["beta"].double() if "beta" in call else None
    return call["beta"].double().sigmoid() * (2 if call.get("allow_neg_eigval") else 1)


def assert_matches(call, result=None):
    """Judge the output, and each sequence's final state by itself."""
    (o, states), (expected_o, expected_states) = result or run(call), reference(call)
    assert (o.shape, o.dtype) == (expected_o.shape, call["q"].dtype)
    assert (states.shape, states.dtype) == (expected_states.shape, torch.float32)
    assert relative_rms(o, expected_o) < ERROR
    assert max(map(relative_rms, states, expected_states)) < ERROR
