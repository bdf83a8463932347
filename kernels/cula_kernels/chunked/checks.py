"""Checks on the arguments that every chunked prefill takes."""

import torch

from cula_kernels.arguments import NUMERIC, Arguments
from cula_kernels.chunked.problem import Shape

MAX_TOKENS = 2**30
"""The longest T. Tokens are counted in 32 bits, and addresses in 64."""
MAX_STATES = 2**26
"""The most head states in one call, N * HV. It keeps the grid within CUDA's limit."""


def checked_shape(arguments: Arguments, state_v_first: bool) -> Shape:
    """The shape of kernel that serves this call, or an `ArgumentError` for the first thing wrong with it."""
    tensors = arguments.tensors
    for name, axes in (("q", "[B, T, H, K]"), ("v", "[B, T, HV, V]")):
        if tensors[name].ndim != 4:
            arguments.refuse(f"{name} has shape {list(tensors[name].shape)}; pass {axes}")
    arguments.check_heads()
    (b, t, h, k), (_, _, hv, v) = tensors["q"].shape, tensors["v"].shape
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
    arguments.check_shapes(
        {
            "k": ("[B, T, H, K]", (b, t, h, k)),
            "v": ("[B, T, HV, V]", (b, t, hv, v)),
            "g": ("[B, T, HV, K]", (b, t, hv, k)),
            "beta": ("[B, T, HV]", (b, t, hv)),
            "A_log": ("[HV]", (hv,)),
            "g_gamma": ("[HV]", (hv,)),
            "dt_bias": ("[HV * K]", (hv * k,)),
            "initial_state": ("[N, HV, V, K]", (n, hv, v, k))
            if state_v_first
            else ("[N, HV, K, V]", (n, hv, k, v)),
        }
    )
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if tensor.requires_grad:
                arguments.refuse(
                    f"{name} requires a gradient, but this kernel is forward only; call it under torch.no_grad()"
                )
    arguments.check_devices("q")
    return Shape(k, v, NUMERIC[tensors["q"].dtype])
