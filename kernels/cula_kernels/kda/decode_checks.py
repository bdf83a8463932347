"""Checks on the arguments of ``kda_decode``, and the form of kernel that they call for."""

from collections.abc import Collection
from numbers import Real
from typing import NoReturn

import cutlass
import torch

from cula_core.errors import ArgumentError
from cula_kernels.kda.decode_form import HEAD_SIZES, DecodeForm
from cula_kernels.kda.stages import GateKind
from cula_kernels.recurrent.tile import RUN

MAX_STATES = 2**26
"""The most head states in one call, N * HV. It keeps the grid within CUDA's limit."""

_NUMERIC = {
    torch.bfloat16: cutlass.BFloat16,
    torch.float16: cutlass.Float16,
    torch.float32: cutlass.Float32,
    torch.int32: cutlass.Int32,
    torch.int64: cutlass.Int64,
}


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
    tensors |= {name: tensor for name, tensor in optional.items() if tensor is not None}
    _check_kinds(tensors, {"scale": scale, "lower_bound": lower_bound})
    _check_dtypes(tensors)
    _check_sizes(q, v)
    _check_shapes(tensors)
    _check_devices(tensors)

    gate: GateKind = "ready"
    if use_gate_in_kernel:
        gate = "softplus" if lower_bound is None else "bounded"
    return DecodeForm(
        heads=q.shape[2],
        value_heads=v.shape[2],
        key_size=q.shape[3],
        value_size=v.shape[3],
        dtype=_NUMERIC[q.dtype],
        g_dtype=_NUMERIC[g.dtype],
        beta_dtype=_NUMERIC[beta.dtype],
        index_dtype=_NUMERIC[indices.dtype],
        a_log_dtype=None if A_log is None else _NUMERIC[A_log.dtype],
        dt_bias_dtype=None if dt_bias is None else _NUMERIC[dt_bias.dtype],
        gate=gate,
        l2norm=bool(use_qk_l2norm_in_kernel),
        beta_sigmoid=bool(use_beta_sigmoid_in_kernel),
        aligned=state.stride(2) == q.shape[3]
        and all(_is_aligned(x) for x in (q, k, g, state, dt_bias) if x is not None),
    )


def _check_kinds(tensors: dict[str, torch.Tensor], numbers: dict[str, object]) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            kind = getattr(tensor, "layout", type(tensor).__name__)
            _refuse(f"{name} is a {kind}; pass a dense torch.Tensor")
    for name, number in numbers.items():
        if number is not None and not isinstance(number, Real):
            _refuse(f"{name} is a {type(number).__name__}; pass a Python float, or None")


def _check_dtypes(tensors: dict[str, torch.Tensor]) -> None:
    activation = tensors["q"].dtype
    allowed: dict[str, Collection[torch.dtype]] = {
        "q": (torch.bfloat16, torch.float16),
        "state": (torch.float32,),
        "indices": (torch.int32, torch.int64),
        **dict.fromkeys(("k", "v", "out"), (activation,)),
        **dict.fromkeys(("g", "beta", "A_log", "dt_bias"), (activation, torch.float32)),
    }
    for name, tensor in tensors.items():
        if tensor.dtype not in allowed[name]:
            given = "" if name in ("q", "state", "indices") else f"with q in {activation} "
            choices = " or ".join(map(str, allowed[name]))
            _refuse(f"{name} is {tensor.dtype}, but {given}the kernel takes {choices}; convert it")


def _check_sizes(q: torch.Tensor, v: torch.Tensor) -> None:
    for name, tensor, axes in (("q", q, "[N, 1, H, K]"), ("v", v, "[N, 1, HV, V]")):
        if tensor.ndim != 4 or tensor.shape[1] != 1:
            _refuse(
                f"{name} has shape {list(tensor.shape)}, but decode takes one token a sequence; pass {axes}"
            )
        if tensor.shape[3] not in HEAD_SIZES:
            sizes = " or ".join(map(str, HEAD_SIZES))
            _refuse(f"{name} has head size {tensor.shape[3]}, which has no kernel; use {sizes}")
    batch, heads, value_heads = q.shape[0], q.shape[2], v.shape[2]
    if not 0 < heads <= value_heads or value_heads % heads:
        _refuse(
            f"the {value_heads} heads of v cannot be shared out among the {heads} of q; "
            "HV must be a positive multiple of H"
        )
    if batch * value_heads > MAX_STATES:
        _refuse(f"N * HV is {batch * value_heads}, above the {MAX_STATES} of one launch; split N")


def _check_shapes(tensors: dict[str, torch.Tensor]) -> None:
    n, _, h, k = tensors["q"].shape
    _, _, hv, v = tensors["v"].shape
    slots = tensors["state"].shape[0] if tensors["state"].ndim == 4 else "slots"
    expected = {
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
    for name, (axes, shape) in expected.items():
        if name in tensors and tensors[name].shape != shape:
            _refuse(
                f"{name} has shape {list(tensors[name].shape)}, which does not go with q and v; "
                f"pass {axes} = [{', '.join(map(str, shape))}]"
            )


def _check_devices(tensors: dict[str, torch.Tensor]) -> None:
    device = tensors["state"].device
    if device.type != "cuda":
        _refuse(f"state is on {device}, but the kernel runs on CUDA; move every tensor to one GPU")
    for name, tensor in tensors.items():
        if tensor.device != device:
            _refuse(f"{name} is on {tensor.device}, but state is on {device}; move it there")


def _is_aligned(tensor: torch.Tensor) -> bool:
    *outer, inner = tensor.stride()
    return (
        inner == 1
        and tensor.data_ptr() % (RUN * tensor.element_size()) == 0
        and all(size == 1 or step % RUN == 0 for size, step in zip(tensor.shape, outer, strict=False))
    )


def _refuse(reason: str) -> NoReturn:
    raise ArgumentError(f"kda_decode: {reason}")
