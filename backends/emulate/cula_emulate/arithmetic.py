"""f32x2 arithmetic, which PTX defines as the scalar instruction on each half."""

from cutlass import Float32

from cula_core import inline_ptx
from cula_core.plugin import mnemonic

Pair = tuple[Float32, ...]


def packed_add(a: Pair, b: Pair, *, fmt: str, rnd: str = "rn", ftz: bool = False) -> Pair:
    return _by_halves("add", rnd, ftz, a, b)


def packed_sub(a: Pair, b: Pair, *, fmt: str, rnd: str = "rn", ftz: bool = False) -> Pair:
    return _by_halves("sub", rnd, ftz, a, b)


def packed_mul(a: Pair, b: Pair, *, fmt: str, rnd: str = "rn", ftz: bool = False) -> Pair:
    return _by_halves("mul", rnd, ftz, a, b)


def packed_fma(a: Pair, b: Pair, c: Pair, *, fmt: str, rnd: str = "rn", ftz: bool = False) -> Pair:
    return _by_halves("fma", rnd, ftz, a, b, c)


def _by_halves(name: str, rnd: str, ftz: bool, *pairs: Pair) -> Pair:
    operands = ", ".join(f"${index}" for index in range(len(pairs) + 1))
    code = f"{mnemonic(name, rnd, ftz and 'ftz', 'f32')} {operands};"
    return tuple(inline_ptx(code, *halves, outputs=Float32, pure=True) for halves in zip(*pairs, strict=True))
