"""Checks on the shapes of a call: over whole sequences, or of a few tokens on a pool of states."""

from cula_kernels.arguments import Arguments, Shapes

MAX_TOKENS = 2**30
"""The longest T. Tokens are counted in 32 bits, and addresses in 64."""
MAX_STATES = 2**26
"""The most head states in one call, N * HV. It keeps the grid within CUDA's limit."""


def check_sequences(arguments: Arguments, state_v_first: bool, *, beta_per_row: bool = False) -> None:
    """Raise an `ArgumentError` for the first thing wrong with a call that has fla's interface."""
    tensors = arguments.tensors
    for name, axes in (("q", "[B, T, H, K]"), ("v", "[B, T, HV, V]")):
        if tensors[name].ndim != 4:
            arguments.refuse(f"{name} has shape {list(tensors[name].shape)}; pass {axes}")
    arguments.check_heads()
    (b, t, _, k), (_, _, hv, v) = tensors["q"].shape, tensors["v"].shape
    n = b
    if (bounds := tensors.get("cu_seqlens")) is not None:
        if bounds.ndim != 1 or len(bounds) == 0:
            arguments.refuse(f"cu_seqlens has shape {list(bounds.shape)}; pass [N + 1]")
        if b != 1:
            arguments.refuse(
                f"the batch size is {b}, but with cu_seqlens it must be 1; flatten the sequences"
            )
        n = len(bounds) - 1
    if t > MAX_TOKENS or n * hv > MAX_STATES:
        arguments.refuse(
            f"T is {t} and N * HV is {n * hv}, but the limits are {MAX_TOKENS} and {MAX_STATES}; split the call"
        )
    expected = _token_shapes(arguments, "B, T")
    if beta_per_row:
        expected["beta"] = expected["v"]
    expected["initial_state"] = (
        ("[N, HV, V, K]", (n, hv, v, k)) if state_v_first else ("[N, HV, K, V]", (n, hv, k, v))
    )
    arguments.check_shapes(expected)
    arguments.check_devices("q")


def check_pooled(arguments: Arguments, most_tokens: int) -> None:
    """The same for a call that takes from 1 to `most_tokens` tokens a sequence, and a pool."""
    tensors = arguments.tensors
    leading, takes = (
        ("N, 1", "decode takes one token")
        if most_tokens == 1
        else ("N, T", f"verify takes 1 to {most_tokens} tokens")
    )
    for name, axes in (("q", "H, K"), ("v", "HV, V")):
        if len(shape := tensors[name].shape) != 4 or not 1 <= shape[1] <= most_tokens:
            arguments.refuse(
                f"{name} has shape {list(shape)}, but {takes} a sequence; pass [{leading}, {axes}]"
            )
    arguments.check_heads()
    (n, t, _, k), (_, _, hv, v) = tensors["q"].shape, tensors["v"].shape
    check_batch(arguments, n * hv)
    slots = tensors["state"].shape[0] if tensors["state"].ndim == 4 else "slots"
    arguments.check_shapes(
        {
            **_token_shapes(arguments, leading),
            "state": ("[slots, HV, V, K]", (slots, hv, v, k)),
            "indices": ("[N]", (n,)),
            "drafts": ("[N, T, HV, V + 2 K]", (n, t, hv, v + 2 * k)),
        }
    )
    arguments.check_devices("state")


def check_batch(arguments: Arguments, states: int) -> None:
    if states > MAX_STATES:
        arguments.refuse(f"N * HV is {states}, above the {MAX_STATES} of one launch; split N")


def _token_shapes(arguments: Arguments, leading: str) -> Shapes:
    (b, t, h, k), (_, _, hv, v) = arguments.tensors["q"].shape, arguments.tensors["v"].shape
    return {
        "k": (f"[{leading}, H, K]", (b, t, h, k)),
        "v": (f"[{leading}, HV, V]", (b, t, hv, v)),
        "g": (f"[{leading}, HV, K]", (b, t, hv, k)),
        "beta": (f"[{leading}, HV]", (b, t, hv)),
        "A_log": ("[HV]", (hv,)),
        "g_gamma": ("[HV]", (hv,)),
        "dt_bias": ("[HV * K]", (hv * k,)),
        "out": (f"[{leading}, HV, V]", (b, t, hv, v)),
    }
