"""Arithmetic through Primitives."""

from typing import Any

from cula_backends.primitives._common import backend, member, prims
from cula_core.plugin import Call, here

backend.declines("ex2", "lg2", "rcp", "rsqrt", "tanh", because="Primitives leave this function to cute.math")


def _only_f32x2(call: Call) -> str | None:
    return None if call.modifiers["fmt"] == "f32x2" else "Primitives have packed arithmetic only for f32x2"


@backend.implements(refuse=_only_f32x2)
def packed_add(a: Any, b: Any, *, fmt: str, rnd: str, ftz: bool) -> tuple[Any, ...]:
    return tuple(prims.add_packed_f32x2(a, b, rnd=member("FPRoundingMode", rnd), ftz=ftz or None, loc=here()))
