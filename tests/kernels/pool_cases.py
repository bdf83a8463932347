"""Random calls on a pool of states, and the float64 recurrence that judges them."""

import torch
import torch.nn.functional as F

import cula_kernels
from tests.kernels import prefill_cases
from tests.kernels.prefill_cases import TOKENS, relative_rms

OUTPUT_ERROR = 0.005
STATE_ERROR = 1e-5
NARROW_STATE_ERROR = 0.002
"""One rounding to bf16 gives 0.0017."""
FAMILIES = ("kda", "gdn", "lightning")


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
    pool_dtype=torch.float32,
    by_channel=False,
    device="cuda",
):
    """Keyword arguments for one call. Without ``transforms``, q, k and beta come ready to use.

    With ``by_channel`` the pool is stored `[K, V]`.
    """

    def randn(*shape):
        return torch.randn(*shape, device=device)

    slots = batch + 3 if slots is None else slots
    q, k = randn(2, batch, length, heads, key_size)
    channels = () if family == "gdn" else (key_size,)
    g, beta = randn(batch, length, value_heads, *channels), randn(batch, length, value_heads)
    pool = randn(slots, value_heads, value_size, key_size).to(pool_dtype)
    if not transforms:
        q, k, beta = F.normalize(q, dim=-1), F.normalize(k, dim=-1), beta.sigmoid()
    call = {
        "q": q.to(dtype),
        "k": k.to(dtype),
        "v": randn(batch, length, value_heads, value_size).to(dtype),
        "g": (F.logsigmoid(g) if gate == "ready" else g).to(gate_dtype),
        "beta": beta.to(gate_dtype),
        "state": pool.mT.contiguous().mT if by_channel else pool,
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
        call["dt_bias"] = randn(value_heads, *channels).flatten() - 2
    if gate == "bounded":
        call["lower_bound"] = -5.0
    return call


class Layer(torch.nn.Module):
    """A module that calls the function with that name, for `torch.export`."""

    def __init__(self, name):
        super().__init__()
        self.function = getattr(cula_kernels, name)

    def forward(self, call):
        return self.function(**call)


def cloned(call):
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in call.items()}


def family_of(call):
    return "lightning" if "g" not in call else "kda" if call["g"].ndim == 4 else "gdn"


def decode(**call):
    return getattr(cula_kernels, f"{family_of(call)}_decode")(**call)


def verify(**call):
    return getattr(cula_kernels, f"{family_of(call)}_verify")(**call)


def verify_states(**call):
    return getattr(cula_kernels, f"{family_of(call)}_verify_states")(**call)


def with_token_states(call, dtype=None):
    """``call`` with a row of states for each sequence, in reverse order, and a spare row 0."""
    (batch, length), pool = call["v"].shape[:2], call["state"]
    kept = torch.randn(batch + 1, length, *pool.shape[1:], device=pool.device).to(dtype or pool.dtype)
    rows = torch.arange(batch, 0, -1, device=pool.device).int()
    return call | {
        "token_states": kept if pool.stride(3) == 1 else kept.mT.contiguous().mT,
        "token_indices": rows,
    }


def speculate(counts=None, path=None, **call):
    """Verify, and then commit ``counts`` tokens, or all of them."""
    o, drafts = verify(**call)
    counts = torch.full_like(call["indices"], drafts.shape[1]) if counts is None else counts
    tree = {"parents": call.get("parents")} if path is None else {"path": path}
    cula_kernels.commit_drafts(
        drafts,
        call["state"],
        call["indices"],
        counts,
        **tree,
        null_slot=call.get("null_slot"),
        journal=call.get("journal"),
    )
    return o


def as_kda(call):
    """Gated DeltaNet is KDA with the same gate in every channel."""
    if family_of(call) != "gdn":
        return call
    size = call["q"].shape[3]
    biases = {"dt_bias": call["dt_bias"].repeat_interleave(size)} if "dt_bias" in call else {}
    return call | biases | {"g": call["g"][..., None].expand(-1, -1, -1, size)}


def live_rows(call):
    indices = call["indices"]
    return (indices >= 0) & (indices < len(call["state"])) & (indices != call.get("null_slot", -1))


def reference(call):
    """The output and the whole pool after ``call``, in float64. The call is left unchanged."""
    call = as_kda(call)
    pool, o = call["state"].to(torch.float64, copy=True), torch.zeros_like(call["v"], dtype=torch.float64)
    live = live_rows(call)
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
    named = torch.isin(torch.arange(len(pool), device=pool.device), call["indices"][live_rows(call)])
    assert (o.shape, o.dtype) == (expected_o.shape, call["q"].dtype)
    assert relative_rms(o, expected_o) < OUTPUT_ERROR
    limit = STATE_ERROR if pool.dtype == torch.float32 else NARROW_STATE_ERROR
    assert relative_rms(pool[named], expected_pool[named]) < limit
    assert torch.equal(pool[~named].double(), expected_pool[~named])


def with_layer(call, width=4, history=3, *, convolves=True, normalises=True, channels_last=False):
    """``call`` with a layer's convolution before it and gated norm after it."""
    q, v = call["q"], call["v"]
    channels, layer = 2 * q[0, 0].numel() + v[0, 0].numel(), {}
    if convolves:
        kept = torch.randn(len(call["state"]), channels, history, device=q.device).to(q.dtype)
        layer["conv_state"] = kept.mT.contiguous().mT if channels_last else kept
        layer["conv_weight"] = torch.randn(channels, width, device=q.device) / 2
        layer["conv_bias"] = torch.randn(channels, device=q.device).to(q.dtype)
    if normalises:
        layer["output_gate"] = torch.randn_like(v)
        layer["norm_weight"] = torch.randn(v.shape[3], device=q.device)
    return call | layer


def layer_reference(call):
    """`reference` for a fused step, and the convolution's pool after it."""
    plain, live, kept = dict(call), live_rows(call), call.get("conv_state")
    if kept is not None:
        kept, slots = kept.clone(), call["indices"][live].long()
        x = torch.cat([call[name].flatten(1) for name in "qkv"], dim=1)
        window = torch.cat([kept[slots], x[live, :, None].to(kept.dtype)], dim=2)
        kept[slots] = window[..., 1:]
        weight, x = call["conv_weight"].double(), x.double()
        x[live] = F.silu((window[..., -weight.shape[1] :] * weight).sum(2) + call.get("conv_bias", 0))
        parts = x.split([call[name][0].numel() for name in "qkv"], dim=1)
        plain |= {name: part.view(call[name].shape) for name, part in zip("qkv", parts, strict=True)}
    o, pool = reference(plain)
    if call.keys() & {"output_gate", "norm_weight"}:
        o = o * (o.square().mean(3, keepdim=True) + call.get("norm_eps", 1e-5)).rsqrt()
        if "norm_weight" in call:
            o = o * call["norm_weight"].view(-1, o.shape[3])
        if "output_gate" in call:
            activation = call.get("gate_activation", "silu" if family_of(call) == "gdn" else "sigmoid")
            o[live] *= (torch.sigmoid if activation == "sigmoid" else F.silu)(
                call["output_gate"][live].double()
            )
    return (o, pool), kept


def assert_layer_right(call):
    expected, kept = layer_reference(call)
    assert_matches(call, decode(**call), expected)
    assert kept is None or torch.equal(call["conv_state"], kept)


def lineage(parents, t):
    """The tokens from the root down to ``t``."""
    tokens = []
    while t >= 0:
        tokens.insert(0, t)
        t = parents[t] if parents[t] < t else -1
    return tokens


def follow(call, n, tokens):
    """The last output and the state of sequence ``n`` after these of its tokens, in float64."""
    picked = {name: call[name][n : n + 1, tokens] for name in call.keys() & TOKENS}
    state = call["state"][call["indices"][n : n + 1].long()]
    o, final = prefill_cases.reference(
        as_kda(call | picked) | {"initial_state": state, "state_v_first": True}
    )
    return o[0, -1], final[0]


def tree_reference(call):
    """`reference` where each token follows its parent, and each state takes the lineage of token `counts - 1`."""
    pool, o = call["state"].to(torch.float64, copy=True), torch.zeros_like(call["v"], dtype=torch.float64)
    for n in live_rows(call).nonzero().flatten().tolist():
        parents = call["parents"][n].tolist()
        for t in range(len(parents)):
            o[n, t], state = follow(call, n, lineage(parents, t))
            if t == call["counts"][n] - 1:
                pool[call["indices"][n]] = state
    return o, pool


def random_trees(call):
    """``call`` with a tree for each sequence, and its last token accepted."""
    (batch, length), device = call["v"].shape[:2], call["v"].device
    parents = torch.arange(length, device=device) - torch.randint(1, 4, (batch, length), device=device)
    return call | {"parents": parents.int(), "counts": torch.full_like(call["indices"], length)}


def packed(call, lengths, spare=0):
    """``call`` with only the first ``lengths`` tokens of its sequences, end to end, and ``spare`` tokens of NaN."""

    def pack(x):
        rest = x.new_full((spare, *x.shape[2:]), torch.nan)
        return torch.cat([*(row[:length] for row, length in zip(x, lengths, strict=True)), rest])[None]

    bounds = torch.tensor([0, *lengths], device=call["v"].device).cumsum(0).int()
    return call | {name: pack(call[name]) for name in call.keys() & TOKENS} | {"cu_seqlens": bounds}
