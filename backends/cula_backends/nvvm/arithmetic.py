"""Arithmetic through the NVVM bindings."""

from typing import Any

from cutlass import Float32

from cula_backends.nvvm._common import backend, build, member
from cula_core.plugin import Call, raw


def _only_f32x2(call: Call) -> str | None:
    return None if call.modifiers["fmt"] == "f32x2" else "the bindings have packed arithmetic only for f32x2"


@backend.implements(refuse=_only_f32x2)
def packed_add(a: Any, b: Any, *, fmt: str, rnd: str, ftz: bool) -> tuple[Any, ...]:
    total = build(
        "add_packed_f32x2",
        res=raw.vector_type(Float32, 2),
        src_a=raw.to_vector(a),
        src_b=raw.to_vector(b),
        rnd=member(("RoundingModeKind", "FPRoundingMode"), rnd),
        ftz=ftz or None,
    )
    return raw.from_vector(total, Float32)
