"""Random calls on a pool of states, and the float64 recurrence that judges them."""

import torch
import torch.nn.functional as F

import cula_kernels
from tests.kernels import prefill_cases
from tests.kernels.prefill_cases import TOKENS, relative_rms

OUTPUT_ERROR = 0.005
STATE_ERROR = 1e-5


def make_call(
    batch=5,
    heads=2,
    value_heads=4,
    key_size=128,
    value_size=128,
    *,
    family="kda",
    length=1,
    slots=None,
    dtype=torch.bfloat16,
    gate_dtype=torch.float32,
    index_dtype=torch.int32,
    gate="softplus",
    transforms=True,
    device="cuda",
):
    """Keyword arguments for one call. Without ``transforms``, q, k and beta come ready to use."""

    def randn(*shape):
        return torch.randn(*shape, device=device)

    slots = batch + 3 if slots is None else slots
    q, k = randn(2, batch, length, heads, key_size)
    g, beta = randn(batch, length, value_heads, key_size), randn(batch, length, value_heads)
    if not transforms:
        q, k, beta = F.normalize(q, dim=-1), F.normalize(k, dim=-1), beta.sigmoid()
    call = {
        "q": q.to(dtype),
        "k": k.to(dtype),
        "v": randn(batch, length, value_heads, value_size).to(dtype),
        "g": (F.logsigmoid(g) if gate == "ready" else g).to(gate_dtype),
        "beta": beta.to(gate_dtype),
        "state": randn(slots, value_heads, value_size, key_size),
        "indices": torch.randperm(slots, device=device)[:batch].to(index_dtype),
        "use_qk_l2norm_in_kernel": transforms,
        "use_beta_sigmoid_in_kernel": transforms,
    }
    if family == "lightning":
        shared = {name: call[name] for name in ("q", "k", "v", "state", "indices")}
        return shared | {"g_gamma": -torch.rand(value_heads, device=device).square()}
    if gate != "ready":
        call["use_gate_in_kernel"] = True
        call["A_log"] = randn(value_heads)
        call["dt_bias"] = randn(value_heads * key_size) - 2
    if gate == "bounded":
        call["lower_bound"] = -5.0
    return call


def cloned(call):
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in call.items()}


def decode(**call):
    return (cula_kernels.kda_decode if "g" in call else cula_kernels.lightning_decode)(**call)


def verify(**call):
    return (cula_kernels.kda_verify if "g" in call else cula_kernels.lightning_verify)(**call)


def speculate(counts=None, **call):
    """Verify, and then commit ``counts`` tokens, or all of them."""
    o, drafts = verify(**call)
    counts = torch.full_like(call["indices"], o.shape[1]) if counts is None else counts
    cula_kernels.commit_drafts(drafts, call["state"], call["indices"], counts)
    return o


def reference(call):
    """The output and the whole pool after ``call``, in float64. The call is left unchanged."""
    pool, o = call["state"].to(torch.float64, copy=True), torch.zeros_like(call["v"], dtype=torch.float64)
    live = (call["indices"] >= 0) & (call["indices"] < len(pool))
    slots = call["indices"][live].long()
    sequences = call | {name: call[name][live] for name in call.keys() & TOKENS}
    sequences |= {"initial_state": pool[slots], "state_v_first": True}
    o[live], pool[slots] = prefill_cases.reference(sequences)
    if "counts" in call:
        for i, (slot, count) in enumerate(zip(slots, call["counts"][live].clamp(min=0), strict=True)):
            accepted = {name: sequences[name][i : i + 1, :count] for name in call.keys() & TOKENS}
            initial = {"initial_state": sequences["initial_state"][i : i + 1]}
            pool[slot] = prefill_cases.reference(sequences | accepted | initial)[1][0]
    return o, pool


def assert_matches(call, o, expected):
    """Judge the output and the slots that ``call`` names; every other slot must be as it was."""
    expected_o, expected_pool = expected
    pool = call["state"]
    named = torch.isin(torch.arange(len(pool), device=pool.device), call["indices"])
    assert (o.shape, o.dtype) == (expected_o.shape, call["q"].dtype)
    assert relative_rms(o, expected_o) < OUTPUT_ERROR
    assert relative_rms(pool[named], expected_pool[named]) < STATE_ERROR
    assert torch.equal(pool[~named].double(), expected_pool[~named])
