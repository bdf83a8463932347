"""What the plugins of both engines share, once they are switched on."""

from collections.abc import Callable
from typing import Any, Final, NamedTuple

import torch

from cula_core.errors import ArgumentError, BuildError, CompileError, UnsupportedError
from cula_kernels.gdn.api import gdn_decode, gdn_prefill, gdn_verify_states
from cula_kernels.integrations.engine import is_switched_on
from cula_kernels.kda.api import kda_decode, kda_prefill, kda_verify_states
from cula_kernels.runtime.launch import card_of
from cula_kernels.runtime.recurrent import stored_form

REFUSALS: Final = (ArgumentError, BuildError, CompileError, UnsupportedError)
"""What a call raises, before it launches anything, if no kernel serves it."""


class DeltaFunctions(NamedTuple):
    name: str
    prefill: Callable[..., torch.Tensor]
    decode: Callable[..., torch.Tensor]
    verify_states: Callable[..., torch.Tensor]


KDA: Final = DeltaFunctions("KDA", kda_prefill, kda_decode, kda_verify_states)
GDN: Final = DeltaFunctions("Gated DeltaNet", gdn_prefill, gdn_decode, gdn_verify_states)


def raw_gates(A_log: torch.Tensor, dt_bias: torch.Tensor, lower_bound: float | None = None) -> dict[str, Any]:
    """The keywords for q, k, g and beta as a layer's projections give them."""
    return {
        "A_log": A_log,
        "dt_bias": dt_bias,
        "lower_bound": lower_bound,
        "use_qk_l2norm_in_kernel": True,
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
    }


def split_qkv(mixed: torch.Tensor, pool: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """q, k and v, each `[1, tokens, heads, size]`, as views of `[1, tokens, channels]`."""
    _, heads, values, keys = pool.shape
    width = (mixed.shape[2] - heads * values) // 2
    q, k, v = mixed.split([width, width, heads * values], 2)
    return q.unflatten(2, (-1, keys)), k.unflatten(2, (-1, keys)), v.unflatten(2, (heads, values))


def check_pool(pool: torch.Tensor) -> None:
    """Raise for a pool that the kernels could serve, but that an engine is better off keeping."""
    card = card_of(pool)
    if card is not None and card.arch != "sm_90a" and not is_switched_on("CULA_ALLOW_UNTESTED"):
        raise UnsupportedError(
            f"the card is {card.arch}, and the kernels have run only on sm_90a. CULA_ALLOW_UNTESTED=1 tries them."
        )
    if stored_form(pool).layout == "strided":
        raise UnsupportedError(
            "its states are not contiguous and 16-byte aligned, so prefill would copy them all."
        )


def described(name: str, pool: torch.Tensor) -> str:
    _, heads, values, keys = pool.shape
    return f"{name}, {heads} heads of {keys} x {values} in {str(pool.dtype).removeprefix('torch.')}"
