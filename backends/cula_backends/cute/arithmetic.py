"""Arithmetic through `cute.math` and `cute.arch`."""

import inspect
from typing import Any

from cutlass import Float32, cute

from cula_backends.cute._common import backend, lacks
from cula_core.plugin import Call, here

_MATH = {"ex2": "exp2", "lg2": "log2", "rcp": "rcp", "rsqrt": "rsqrt", "tanh": "tanh"}


def _only_f32x2(call: Call) -> str | None:
    return None if call.modifiers["fmt"] == "f32x2" else "cute.arch has packed arithmetic only for f32x2"


@backend.implements(refuse=_only_f32x2)
def packed_add(a: Any, b: Any, *, fmt: str, rnd: str, ftz: bool) -> tuple[Any, ...]:
    return tuple(cute.arch.add_packed_f32x2(a, b, rnd=rnd, ftz=ftz or None, loc=here()))


def _no_approx(call: Call) -> str | None:
    name = _MATH[call.op]
    if reason := lacks(cute.math, name):
        return reason
    if "approx" not in inspect.signature(getattr(cute.math, name)).parameters:
        return (
            f"this build's cute.math.{name} has only `fastmath`, which leaves the instruction to the compiler"
        )
    return None


def _approximate(op: str) -> None:
    @backend.implements(op, refuse=_no_approx)
    def approximate(x: Any, *, ftz: bool) -> Any:
        return Float32(getattr(cute.math, _MATH[op])(x, approx=True, ftz=ftz, loc=here()))


for _op in ("ex2", "lg2", "rcp", "rsqrt"):
    _approximate(_op)


@backend.implements(refuse=_no_approx)
def tanh(x: Any) -> Any:
    return Float32(cute.math.tanh(x, approx=True, loc=here()))
