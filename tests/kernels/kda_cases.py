"""Random ``kda_decode`` calls, and the float64 recurrence that judges them."""

import torch
import torch.nn.functional as F

OUTPUT_ERROR = 0.005
STATE_ERROR = 1e-5


def make_call(
    batch=5,
    heads=2,
    value_heads=4,
    key_size=128,
    value_size=128,
    *,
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
    q, k = randn(2, batch, 1, heads, key_size)
    g, beta = randn(batch, 1, value_heads, key_size), randn(batch, 1, value_heads)
    if not transforms:
        q, k, beta = F.normalize(q, dim=-1), F.normalize(k, dim=-1), beta.sigmoid()
    call = {
        "q": q.to(dtype),
        "k": k.to(dtype),
        "v": randn(batch, 1, value_heads, value_size).to(dtype),
        "g": (F.logsigmoid(g) if gate == "ready" else g).to(gate_dtype),
        "beta": beta.to(gate_dtype),
        "state": randn(slots, value_heads, value_size, key_size),
        "indices": torch.randperm(slots, device=device)[:batch].to(index_dtype),
        "use_qk_l2norm_in_kernel": transforms,
        "use_beta_sigmoid_in_kernel": transforms,
    }
    if gate != "ready":
        call["use_gate_in_kernel"] = True
        call["A_log"] = randn(value_heads)
        call["dt_bias"] = randn(value_heads * key_size) - 2
    if gate == "bounded":
        call["lower_bound"] = -5.0
    return call


def cloned(call):
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in call.items()}


def reference(call):
    """The output and the whole pool after ``call``, in float64. The call is left unchanged."""
    q, k, v, g, beta = (call[name][:, 0].double() for name in ("q", "k", "v", "g", "beta"))
    value_heads, key_size = g.shape[1:]
    if call.get("use_qk_l2norm_in_kernel"):
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(value_heads // x.shape[1], dim=1) for x in (q, k))
    if call.get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid()
    if call.get("use_gate_in_kernel"):
        a = call["A_log"].double().exp()[:, None] if "A_log" in call else 1.0
        x = g + call["dt_bias"].double().view(value_heads, key_size) if "dt_bias" in call else g
        bounded = "lower_bound" in call
        g = call["lower_bound"] * (a * x).sigmoid() if bounded else -a * F.softplus(x)

    pool = call["state"].to(torch.float64, copy=True)
    live = (call["indices"] >= 0) & (call["indices"] < len(pool))
    slots = call["indices"][live].long()
    s = pool[slots] * g[live].exp()[:, :, None, :]
    u = beta[live][..., None] * (v[live] - torch.einsum("nhvk,nhk->nhv", s, k[live]))
    pool[slots] = s = s + torch.einsum("nhv,nhk->nhvk", u, k[live])
    o = torch.zeros_like(v)
    o[live] = call.get("scale", key_size**-0.5) * torch.einsum("nhvk,nhk->nhv", s, q[live])
    return o[:, None], pool


def relative_rms(got, expected):
    return float((got.double() - expected).norm() / expected.norm())


def assert_matches(call, o, expected):
    """Judge the output and the slots that ``call`` names; every other slot must be as it was."""
    expected_o, expected_pool = expected
    pool = call["state"]
    named = torch.isin(torch.arange(len(pool), device=pool.device), call["indices"])
    assert (o.shape, o.dtype) == (expected_o.shape, call["q"].dtype)
    assert relative_rms(o, expected_o) < OUTPUT_ERROR
    assert relative_rms(pool[named], expected_pool[named]) < STATE_ERROR
    assert torch.equal(pool[~named].double(), expected_pool[~named])
