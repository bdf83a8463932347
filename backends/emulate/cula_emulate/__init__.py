"""Blackwell's register-level ops, made of instructions that every supported card has. Right, and not fast."""

from typing import Any

from cula_core.plugin import Backend, Call
from cula_emulate import arithmetic, conversion, memory, warp_matrix

__all__ = ["backend"]

backend = Backend("emulate", priority=0, api=1, emulates=True)


def _blackwell_only(call: Call) -> str | None:
    return "it emulates only the forms that Hopper lacks" if "sm_90a" in call.form.targets else None


_function: Any
for _function in (
    *(arithmetic.packed_add, arithmetic.packed_sub, arithmetic.packed_mul, arithmetic.packed_fma),
    *(conversion.pack, conversion.unpack, memory.ld_global, memory.st_global),
    warp_matrix.mma_sync_block_scale,
):
    backend.implements(refuse=_blackwell_only)(_function)
