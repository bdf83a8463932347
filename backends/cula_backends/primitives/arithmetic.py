"""Arithmetic through Primitives."""

from typing import Any

from cutlass import Float32

from cula_backends.primitives._common import backend, member, prims, vector
from cula_core.plugin import Call, here

backend.declines("ex2", "lg2", "rcp", "rsqrt", "tanh", because="Primitives leave this function to cute.math")
backend.declines("packed_ex2", "packed_tanh", because="Primitives leave this function to cute.math")
backend.declines("fmax", "lop3", "packed_min", "packed_max", because="Primitives have no such instruction")


def _only_f32x2(call: Call) -> str | None:
    return None if call.modifiers["fmt"] == "f32x2" else "Primitives have packed arithmetic only for f32x2"


def _packed(op: str, operands: tuple[Any, ...], rnd: str, ftz: bool) -> tuple[Any, ...]:
    primitive = getattr(prims, f"{op.removeprefix('packed_')}_packed_f32x2")
    result = primitive(*map(vector, operands), rnd=member("FPRoundingMode", rnd), ftz=ftz or None, loc=here())
    return tuple(result[i] for i in range(2))


def _packed_binary(op: str) -> None:
    @backend.implements(op, refuse=_only_f32x2)
    def binary(a: Any, b: Any, *, fmt: str, rnd: str, ftz: bool) -> tuple[Any, ...]:
        return _packed(op, (a, b), rnd, ftz)


for _op in ("packed_add", "packed_sub", "packed_mul"):
    _packed_binary(_op)


@backend.implements(refuse=_only_f32x2)
def packed_fma(a: Any, b: Any, c: Any, *, fmt: str, rnd: str, ftz: bool) -> tuple[Any, ...]:
    return _packed("packed_fma", (a, b, c), rnd, ftz)


@backend.implements()
def fmin(a: Any, b: Any, c: Any, *, ftz: bool, nan: bool, abs: bool, xorsign_abs: bool) -> Any:
    # With two operands, `abs` is PTX's `xorsign.abs`.
    return Float32(prims.fmin(a, b, c=c, ftz=ftz, nan=nan, abs=abs or xorsign_abs, loc=here()))


def _takes_one_word(call: Call) -> str | None:
    mode = call.modifiers["mode"]
    return (
        f"the prmt primitive takes no second word with {mode}"
        if mode in ("rc8", "ecl", "ecr", "rc16")
        else None
    )


@backend.implements(refuse=_takes_one_word)
def prmt(a: Any, b: Any, selector: Any, *, mode: str | None) -> Any:
    return prims.prmt(a, selector, member("PermuteMode", mode or "default"), hi=b, loc=here())
