"""A call of a token-by-token kernel, as both families hand it over."""

from dataclasses import dataclass

import torch

from cula_kernels.arguments import NUMERIC, Arguments
from cula_kernels.recurrent.form import Dtype, Form
from cula_kernels.recurrent.rule import Rule
from cula_kernels.recurrent.tile import RUN
from cula_kernels.results import new_output

IN_RUNS = ("q", "k", "g", "dt_bias")
"""The inputs that are read a run of channels at a time."""


@dataclass(frozen=True)
class Call:
    """Its methods need tensors whose shapes have been checked."""

    arguments: Arguments
    rule: Rule
    scale: float | None
    gate: float

    def tokens(self) -> tuple[torch.Tensor | None, ...]:
        return tuple(map(self.arguments.tensors.get, ("q", "k", "v", "g", "beta")))

    def parameters(self) -> tuple[torch.Tensor | None, ...]:
        tensors = self.arguments.tensors
        return tensors.get("A_log", tensors.get("g_gamma")), tensors.get("dt_bias")

    def numbers(self) -> tuple[float, float]:
        default = self.arguments.tensors["q"].shape[3] ** -0.5
        return default if self.scale is None else float(self.scale), float(self.gate)

    def output(self) -> torch.Tensor:
        tensors = self.arguments.tensors
        return tensors["out"] if "out" in tensors else new_output(tensors["v"])

    def form(self) -> Form:
        tensors = self.arguments.tensors
        (_, _, heads, key_size), (_, _, value_heads, value_size) = tensors["q"].shape, tensors["v"].shape
        pool, beta = tensors.get("state"), tensors.get("beta")
        rates, dt_bias = self.parameters()
        return Form(
            self.rule,
            heads,
            value_heads,
            key_size,
            value_size,
            dtype=NUMERIC[tensors["q"].dtype],
            g_dtype=_dtype(tensors.get("g")),
            beta_dtype=_dtype(beta),
            rates_dtype=_dtype(rates),
            dt_bias_dtype=_dtype(dt_bias),
            index_dtype=_dtype(tensors.get("indices", tensors.get("cu_seqlens"))),
            beta_per_row=beta is not None and beta.ndim == 4,
            aligned=(pool is None or is_packed(pool))
            and all(is_aligned(tensors[name]) for name in IN_RUNS if name in tensors),
        )


def _dtype(tensor: torch.Tensor | None) -> Dtype:
    return None if tensor is None else NUMERIC[tensor.dtype]


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether each run of the last axis is one aligned access."""
    *outer, inner = tensor.stride()
    return (
        inner == 1
        and tensor.data_ptr() % (RUN * tensor.element_size()) == 0
        and all(size == 1 or step % RUN == 0 for size, step in zip(tensor.shape, outer, strict=False))
    )


def is_packed(states: torch.Tensor) -> bool:
    """Whether each head's state is contiguous and aligned."""
    return bool(states.stride(2) == states.shape[3]) and is_aligned(states)
