"""The torch function that takes a recurrence by its name: `new_journal`."""

from typing import Final

import torch

from cula_core.errors import ArgumentError
from cula_kernels.recurrent.variant import JournalForm
from cula_kernels.runtime.arguments import pool_fault

_BY_CHANNEL: Final = {"kda": True, "gdn": False, "lightning": False}
"""Whether each recurrence's decay differs between channels."""


def new_journal(
    kind: str, state: torch.Tensor, *, key_heads: int | None = None, drafts: bool = True
) -> torch.Tensor:
    """An empty journal for a pool: fp32 zeros, `[slots, n]`, on its device.

    Given as `journal`, it keeps each slot's latest updates, so that most steps only read the state. A slot's state is
    then the pool's advanced by its row, and every call on that slot needs both until `flush_journal`.

    Args:
        kind: The recurrence: "kda", "gdn" or "lightning".
        state: The pool, `[slots, HV, V, K]`.
        key_heads: H, the heads of `q` and `k`. Value heads that share a key then keep it once. By default it is HV.
        drafts: Whether verify will use it. One that serves only decode and prefill takes half the memory, or less.

    Raises:
        ArgumentError: For an unknown kind, or a shape that has no kernel.
    """
    if (by_channel := _BY_CHANNEL.get(str(kind).strip().lower())) is None:
        raise ArgumentError(f"new_journal: kind is {kind!r}; pass one of {', '.join(map(repr, _BY_CHANNEL))}")
    if not isinstance(state, torch.Tensor):
        raise ArgumentError(f"new_journal: state is a {type(state).__name__}; pass a torch.Tensor")
    if fault := pool_fault(state):
        raise ArgumentError(f"new_journal: {fault}")
    slots, heads, value_size, key_size = state.shape
    key_heads = heads if key_heads is None else key_heads
    if not isinstance(key_heads, int) or key_heads < 1 or heads % key_heads:
        raise ArgumentError(f"new_journal: key_heads is {key_heads!r}; pass an int that divides HV = {heads}")
    form = JournalForm(
        heads, value_size, key_size, heads // key_heads, by_channel, state.element_size() == 2, bool(drafts)
    )
    return state.new_zeros((slots, form.size), dtype=torch.float32)
