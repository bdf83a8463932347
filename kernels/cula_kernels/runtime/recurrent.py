"""A call of a token-by-token kernel, and the variant of the kernel that its torch tensors need."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cula_kernels.recurrent.bounds import LOOK_BACK
from cula_kernels.recurrent.share import QUAD
from cula_kernels.recurrent.step import TokenRule
from cula_kernels.recurrent.variant import Dtype, PoolForm, Variant
from cula_kernels.runtime.arguments import NUMERIC, Arguments, Expected
from cula_kernels.runtime.launch import new_output


class Given(NamedTuple):
    """The arguments of a call of `function` that are the same for every recurrence, by name and not yet checked."""

    function: str
    required: Mapping[str, Any]
    optional: Mapping[str, Any]
    numbers: Mapping[str, Any]

    def joined(
        self,
        own: Mapping[str, Expected],
        required: Mapping[str, Any],
        optional: Mapping[str, Any] | None = None,
        numbers: Mapping[str, Any] | None = None,
    ) -> Arguments:
        """These and a recurrence's own."""
        optional, numbers = {**(optional or {}), **self.optional}, {**self.numbers, **(numbers or {})}
        return Arguments(self.function, {**self.required, **required}, optional, numbers, own)


@dataclass(frozen=True)
class TokenCall:
    """A call of a token-by-token kernel. Its methods need tensors whose shapes have been checked."""

    arguments: Arguments
    rule: TokenRule
    rates: str = ""
    """The name of the tensor with one number a head."""
    constant: float = 0.0

    def tokens(self) -> tuple[torch.Tensor | None, ...]:
        return tuple(map(self.arguments.tensors.get, ("q", "k", "v", "g", "beta")))

    def parameters(self) -> tuple[torch.Tensor | None, ...]:
        return tuple(map(self.arguments.tensors.get, (self.rates, "dt_bias")))

    def numbers(self) -> tuple[float, float]:
        scale: Any = self.arguments.numbers["scale"]
        return self.arguments.tensors["q"].shape[3] ** -0.5 if scale is None else float(scale), float(
            self.constant
        )

    def null_slot(self) -> int | None:
        slot: Any = self.arguments.numbers.get("null_slot")
        return None if slot is None else int(slot)

    def bounds(self) -> torch.Tensor | None:
        """`cu_seqlens`, with as much of its running maximum taken as a kernel cannot take."""
        bounds = self.arguments.tensors.get("cu_seqlens")
        return bounds if bounds is None or len(bounds) <= LOOK_BACK + 1 else bounds.cummax(0).values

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
            g_dtype=numeric_of(g),
            beta_dtype=numeric_of(beta),
            rates_dtype=numeric_of(tensors.get(self.rates)),
            dt_bias_dtype=numeric_of(tensors.get("dt_bias")),
            index_dtype=numeric_of(tensors.get("indices", tensors.get("cu_seqlens"))),
            g_per_channel=_has_channels(g),
            beta_per_row=_has_channels(beta),
            aligned=all(is_aligned(tensors[name]) for name in self.in_quads()),
            pool=PoolForm() if pool is None else pool_form(pool, self.null_slot()),
        )


Describe = Callable[..., TokenCall]
"""A recurrence's `(given, flags, g, beta, rates, dt_bias, constant) -> call`. `flags` is whatever decides its rule."""


def is_aligned(tensor: torch.Tensor, multiple: int = QUAD) -> bool:
    """Whether each `multiple` elements of the last axis are one aligned access."""
    *outer, inner = tensor.stride()
    return (
        inner == 1
        and tensor.data_ptr() % (multiple * tensor.element_size()) == 0
        and all(size == 1 or step % multiple == 0 for size, step in zip(tensor.shape, outer, strict=False))
    )


def is_packed(states: torch.Tensor) -> bool:
    """Whether each head's state is contiguous and 16-byte aligned."""
    return bool(states.stride(2) == states.shape[3]) and is_aligned(states, 16 // states.element_size())


def pool_form(pool: torch.Tensor, null_slot: int | None) -> PoolForm:
    layout: Any = "rows" if is_packed(pool) else "channels" if is_packed(pool.mT) else "strided"
    return PoolForm(NUMERIC[pool.dtype], layout, null_slot is not None)


def numeric_of(tensor: torch.Tensor | None) -> Dtype:
    return None if tensor is None else NUMERIC[tensor.dtype]


def _has_channels(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.ndim == 4
