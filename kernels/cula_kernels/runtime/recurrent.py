"""From torch tensors to a launch of the decode kernel or of the sequence kernel."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from cula_core import fingerprint
from cula_kernels.recurrent.decode import DecodeKernel
from cula_kernels.recurrent.sequence import Ends, SequenceKernel
from cula_kernels.recurrent.share import QUAD
from cula_kernels.recurrent.step import TokenRule
from cula_kernels.recurrent.variant import Dtype, Variant
from cula_kernels.runtime.arguments import MAX_STATES, NUMERIC, Arguments
from cula_kernels.runtime.launch import (
    Launch,
    OutputAndState,
    card_at,
    card_of,
    copied,
    new_output,
    new_states,
)

shortcuts: dict[Hashable, tuple[Launch, int, float]] = {}
"""For the few facts that tell one model's decode calls from another's: the latest aligned kernel, the largest batch
that it takes, and its default scale."""

_MISMATCHES = (AttributeError, TypeError, ValueError, BufferError, RuntimeError)
"""What a wrong argument raises on a shortcut: in Python, in TVM-FFI's checks, or as torch hands a tensor over."""


@dataclass(frozen=True)
class TokenCall:
    """A call of a token-by-token kernel. Its methods need tensors whose shapes have been checked."""

    arguments: Arguments
    rule: TokenRule
    scale: float | None
    rates: torch.Tensor | None = None
    constant: float = 0.0

    def tokens(self) -> tuple[torch.Tensor | None, ...]:
        return tuple(map(self.arguments.tensors.get, ("q", "k", "v", "g", "beta")))

    def parameters(self) -> tuple[torch.Tensor | None, ...]:
        return self.rates, self.arguments.tensors.get("dt_bias")

    def numbers(self) -> tuple[float, float]:
        default = self.arguments.tensors["q"].shape[3] ** -0.5
        return default if self.scale is None else float(self.scale), float(self.constant)

    def output(self) -> torch.Tensor:
        tensors = self.arguments.tensors
        return tensors["out"] if "out" in tensors else new_output(tensors["v"])

    def in_quads(self) -> list[str]:
        """The names of the inputs that are read a quad of channels at a time."""
        names = ("q", "k", "g", "dt_bias") if _has_channels(self.arguments.tensors.get("g")) else ("q", "k")
        return [name for name in names if name in self.arguments.tensors]

    def variant(self) -> Variant:
        tensors = self.arguments.tensors
        (_, _, heads, key_size), (_, _, value_heads, value_size) = tensors["q"].shape, tensors["v"].shape
        pool, g, beta = tensors.get("state"), tensors.get("g"), tensors.get("beta")
        return Variant(
            self.rule,
            heads,
            value_heads,
            key_size,
            value_size,
            dtype=NUMERIC[tensors["q"].dtype],
            g_dtype=_dtype(g),
            beta_dtype=_dtype(beta),
            rates_dtype=_dtype(self.rates),
            dt_bias_dtype=_dtype(tensors.get("dt_bias")),
            index_dtype=_dtype(tensors.get("indices", tensors.get("cu_seqlens"))),
            g_per_channel=_has_channels(g),
            beta_per_row=_has_channels(beta),
            aligned=(pool is None or is_packed(pool))
            and all(is_aligned(tensors[name]) for name in self.in_quads()),
        )


def run_decode(
    describe: Callable[..., TokenCall],
    flags: Hashable,
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    state: Any,
    indices: Any,
    rates: Any,
    dt_bias: Any,
    out: Any,
    scale: Any,
    constant: Any,
) -> torch.Tensor:
    """Launch the decode kernel, in as little host time as can be. What a recurrence lacks is None.

    `describe` takes the arguments after it and gives the call. `flags` is whatever else decides its rule.

    A call like an earlier one takes a shortcut to that kernel, whose TVM-FFI entry checks every shape, dtype, stride,
    alignment and device in C before it launches. A call that fails there, or has no shortcut, is checked in Python.
    That names the fault, or finds that the call needs another kernel, or meets the same error again and raises it.
    """
    like = None
    try:
        if (index := state.get_device()) >= 0:
            batch, _, heads, key_size = q.shape
            _, value_heads, value_size, _ = state.shape
            code = fingerprint(card_at(index).arch)
            like = (
                describe,
                flags,
                code,
                heads,
                value_heads,
                key_size,
                value_size,
                q.dtype,
                rates is None,
                dt_bias is None,
            )
            if (shortcut := shortcuts.get(like)) is not None and 0 < batch <= shortcut[1]:
                o = new_output(v) if out is None else out
                factor = shortcut[2] if scale is None else scale
                number = 0.0 if constant is None else constant
                shortcut[0](q, k, v, g, beta, state, indices, rates, dt_bias, o, factor, number)
                return o
    except _MISMATCHES:
        pass  # Nothing was launched.
    return _decode_checked(
        describe(flags, q, k, v, g, beta, state, indices, rates, dt_bias, out, scale, constant), like
    )


def _decode_checked(call: TokenCall, like: Hashable | None) -> torch.Tensor:
    call.arguments.check_pooled(1)
    pool, indices = call.arguments.tensors["state"], call.arguments.tensors["indices"]
    o, variant = call.output(), call.variant()
    if len(o) > 0:
        launch = card_of(pool).launcher(DecodeKernel, variant)
        if variant.aligned and like is not None:
            most = MAX_STATES // variant.value_heads
            shortcuts[like] = _without_keywords(launch), most, variant.key_size**-0.5
        launch(*call.tokens(), pool, indices, *call.parameters(), o, *call.numbers())
    return o


def run_sequences(
    call: TokenCall, *, output_final_state: bool, v_first: bool, reverse: bool = False
) -> OutputAndState:
    """The call has passed `check_sequences`."""
    tensors = call.arguments.tensors
    o, bounds, initial = call.output(), tensors.get("cu_seqlens"), tensors.get("initial_state")
    final = new_states(tensors["q"], o, bounds, v_first) if output_final_state else None
    if o.numel() == 0 or (bounds is not None and len(bounds) == 1):
        if final is not None:
            final = final.zero_() if initial is None else final.copy_(initial.detach())
        return o.zero_(), final

    for name in call.in_quads():
        if not is_aligned(tensors[name]):
            tensors[name] = copied(tensors[name])
    if initial is not None and not is_packed(initial):
        initial = copied(initial)
    ends = Ends(initial is not None, final is not None, bool(v_first), bool(reverse))
    states = (each if v_first or each is None else each.mT for each in (initial, final))
    launch = card_of(o).launcher(SequenceKernel, call.variant(), ends)
    launch(*call.tokens(), *call.parameters(), bounds, *states, o, *call.numbers())
    return o, final


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether each quad of the last axis is one aligned access."""
    *outer, inner = tensor.stride()
    return (
        inner == 1
        and tensor.data_ptr() % (QUAD * tensor.element_size()) == 0
        and all(size == 1 or step % QUAD == 0 for size, step in zip(tensor.shape, outer, strict=False))
    )


def is_packed(states: torch.Tensor) -> bool:
    """Whether each head's state is contiguous and aligned."""
    return bool(states.stride(2) == states.shape[3]) and is_aligned(states)


def _without_keywords(launch: Launch) -> Launch:
    """The TVM-FFI function itself, where CuTeDSL has put Python around it to take keywords."""
    unwrap = getattr(launch, "__tvm_ffi_object__", None)
    return launch if unwrap is None else unwrap()


def _dtype(tensor: torch.Tensor | None) -> Dtype:
    return None if tensor is None else NUMERIC[tensor.dtype]


def _has_channels(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.ndim == 4
