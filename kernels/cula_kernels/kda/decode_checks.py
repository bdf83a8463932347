"""Checks on the arguments of ``kda_decode``, and the form of kernel that they call for."""

import torch

from cula_kernels.arguments import NUMERIC, Arguments
from cula_kernels.kda.decode_form import DecodeForm
from cula_kernels.kda.stages import gate_kind
from cula_kernels.recurrent.tile import RUN

MAX_STATES = 2**26
"""The most head states in one call, N * HV. It keeps the grid within CUDA's limit."""


def checked_form(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
    indices: torch.Tensor,
    *,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    scale: float | None = None,
    lower_bound: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    out: torch.Tensor | None = None,
) -> DecodeForm:
    """The form that serves this call, or an ``ArgumentError`` for the first thing wrong with it."""
    optional = {"A_log": A_log, "dt_bias": dt_bias, "out": out}
    tensors = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "state": state, "indices": indices}
    arguments = Arguments("kda_decode", tensors, optional, {"scale": scale, "lower_bound": lower_bound})
    _check_sizes(arguments)
    _check_shapes(arguments)
    arguments.check_devices("state")
    return DecodeForm(
        heads=q.shape[2],
        value_heads=v.shape[2],
        key_size=q.shape[3],
        value_size=v.shape[3],
        dtype=NUMERIC[q.dtype],
        g_dtype=NUMERIC[g.dtype],
        beta_dtype=NUMERIC[beta.dtype],
        index_dtype=NUMERIC[indices.dtype],
        a_log_dtype=None if A_log is None else NUMERIC[A_log.dtype],
        dt_bias_dtype=None if dt_bias is None else NUMERIC[dt_bias.dtype],
        gate=gate_kind(use_gate_in_kernel, lower_bound),
        l2norm=bool(use_qk_l2norm_in_kernel),
        beta_sigmoid=bool(use_beta_sigmoid_in_kernel),
        aligned=state.stride(2) == q.shape[3]
        and all(_is_aligned(x) for x in (q, k, g, state, dt_bias) if x is not None),
    )


def _check_sizes(arguments: Arguments) -> None:
    for name, axes in (("q", "[N, 1, H, K]"), ("v", "[N, 1, HV, V]")):
        if len(shape := arguments.tensors[name].shape) != 4 or shape[1] != 1:
            arguments.refuse(
                f"{name} has shape {list(shape)}, but decode takes one token a sequence; pass {axes}"
            )
    arguments.check_heads()
    if (states := len(arguments.tensors["q"]) * arguments.tensors["v"].shape[2]) > MAX_STATES:
        arguments.refuse(f"N * HV is {states}, above the {MAX_STATES} of one launch; split N")


def _check_shapes(arguments: Arguments) -> None:
    tensors = arguments.tensors
    n, _, h, k = tensors["q"].shape
    _, _, hv, v = tensors["v"].shape
    slots = tensors["state"].shape[0] if tensors["state"].ndim == 4 else "slots"
    expected: dict[str, tuple[str, tuple[int | str, ...]]] = {
        "k": ("[N, 1, H, K]", (n, 1, h, k)),
        "v": ("[N, 1, HV, V]", (n, 1, hv, v)),
        "g": ("[N, 1, HV, K]", (n, 1, hv, k)),
        "beta": ("[N, 1, HV]", (n, 1, hv)),
        "state": ("[slots, HV, V, K]", (slots, hv, v, k)),
        "indices": ("[N]", (n,)),
        "A_log": ("[HV]", (hv,)),
        "dt_bias": ("[HV * K]", (hv * k,)),
        "out": ("[N, 1, HV, V]", (n, 1, hv, v)),
    }
    arguments.check_shapes(expected)


def _is_aligned(tensor: torch.Tensor) -> bool:
    *outer, inner = tensor.stride()
    return (
        inner == 1
        and tensor.data_ptr() % (RUN * tensor.element_size()) == 0
        and all(size == 1 or step % RUN == 0 for size, step in zip(tensor.shape, outer, strict=False))
    )
