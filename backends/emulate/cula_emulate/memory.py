"""256-bit accesses as two of 128 bits. PTX orders a vector's elements one by one, so no guarantee is lost.

`l2_eviction`, a hint that only 256-bit accesses take, is left out.
"""

from typing import Any

from cutlass import Int32, Int64

from cula_core import inline_ptx
from cula_core.plugin import mnemonic


def ld_global(
    ptr: Int64,
    *,
    num: int = 1,
    dtype: type = Int32,
    sem: str = "weak",
    scope: str = "gpu",
    nc: bool = False,
    cop: str | None = None,
    eviction: str | None = None,
    l2_eviction: str | None = None,
    prefetch: str | None = None,
    cache_policy: Int64 | None = None,
) -> tuple[Any, ...]:
    policy = [] if cache_policy is None else [cache_policy]
    caching = (cop, nc and "nc", eviction, bool(policy) and "L2::cache_hint", prefetch)
    name = mnemonic("ld", _ordering(sem, scope), "global", *caching, "v4.b32")
    code = f"{name} {{$0, $1, $2, $3}}, [$4]{', $5' * len(policy)};"
    halves = [inline_ptx(code, ptr + offset, *policy, outputs=[dtype] * 4) for offset in (0, 16)]
    return (*halves[0], *halves[1])


def st_global(
    ptr: Int64,
    values: tuple[Int32, ...],
    *,
    sem: str = "weak",
    scope: str = "gpu",
    cop: str | None = None,
    eviction: str | None = None,
    l2_eviction: str | None = None,
    cache_policy: Int64 | None = None,
) -> None:
    policy = [] if cache_policy is None else [cache_policy]
    name = mnemonic(
        "st", _ordering(sem, scope), "global", cop, eviction, bool(policy) and "L2::cache_hint", "v4.b32"
    )
    code = f"{name} [$0], {{$1, $2, $3, $4}}{', $5' * len(policy)};"
    for first in (0, 4):
        inline_ptx(code, ptr + 4 * first, *values[first : first + 4], *policy)


def _ordering(sem: str, scope: str) -> str | None:
    return None if sem == "weak" else sem if sem == "volatile" else f"{sem}.{scope}"
