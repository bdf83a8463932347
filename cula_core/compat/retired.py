"""Functions that CuTeDSL deprecates for one with other arguments or other results. These keep the old ones."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import cutlass
from cutlass import Float32, cute
from cutlass.utils import blackwell_helpers

from cula_core.dsl.inline import inline_ptx
from cula_core.errors import ArgumentError

_LOG2_E = 1.4426950408889634


@cutlass.dsl_user_op
def exp2(a: Any, *, loc: Any = None, ip: Any = None) -> Any:
    """Just `ex2.approx.ftz.f32`. The compiler may fold or regroup `cute.math.exp2`, which changes the value."""
    return inline_ptx("ex2.approx.ftz.f32 $0, $1;", Float32(a), outputs=Float32, pure=True, loc=loc, ip=ip)


@cutlass.dsl_user_op
def exp(a: Any, *, loc: Any = None, ip: Any = None) -> Any:
    return exp2(a * _LOG2_E, loc=loc, ip=ip)


@cutlass.dsl_user_op
def exp_packed_f32x2(a: Any, *, loc: Any = None, ip: Any = None) -> tuple[Any, Any]:
    low, high = cute.arch.mul_packed_f32x2(a, (Float32(_LOG2_E),) * 2, loc=loc, ip=ip)
    return exp2(low, loc=loc, ip=ip), exp2(high, loc=loc, ip=ip)


@cutlass.dsl_user_op
def atomic_max_float32(
    ptr: Any, value: Any, *, positive_only: bool = True, loc: Any = None, ip: Any = None
) -> Any:
    if not hasattr(cute.arch, "atomic_fmax"):
        return cute.arch.atomic_max_float32(ptr, value, positive_only=positive_only, loc=loc, ip=ip)
    return cute.arch.atomic_fmax(ptr, value, sign_bit=False if positive_only else None, loc=loc, ip=ip)


@cutlass.dsl_user_op
def atomicAdd(dst_ptr: Any, val: Any, *, loc: Any = None, ip: Any = None) -> Any:
    return cute.arch.atomic_add(dst_ptr.llvm_ptr, val, sem="relaxed", scope="sys", loc=loc, ip=ip)


@cutlass.dsl_user_op
def group_bulk_copy_modes(src: Any, dst: Any, loc: Any = None, ip: Any = None) -> tuple[Any, ...]:
    return tuple(cute.group_modes(each, 0, cute.rank(each), loc=loc, ip=ip) for each in (src, dst))


@cutlass.dsl_user_op
def make_trivial_tiled_mma(*arguments: Any, **keywords: Any) -> Any:
    """Takes one `ab_dtype`, or an `a_dtype` and a `b_dtype`."""
    return _with_either_dtypes(blackwell_helpers.make_trivial_tiled_mma, [*arguments], keywords)


@cutlass.dsl_user_op
def make_blockscaled_trivial_tiled_mma(*arguments: Any, **keywords: Any) -> Any:
    """Takes one `ab_dtype`, or an `a_dtype` and a `b_dtype`."""
    return _with_either_dtypes(blackwell_helpers.make_blockscaled_trivial_tiled_mma, [*arguments], keywords)


def _with_either_dtypes(make: Callable[..., Any], arguments: list[Any], keywords: dict[str, Any]) -> Any:
    dtypes = [keywords.pop(name) for name in ("ab_dtype", "a_dtype", "b_dtype") if name in keywords]
    leading = 2 if arguments[1:] and isinstance(arguments[1], type) else 1
    dtypes, rest = [*arguments[:leading], *dtypes], arguments[leading:]
    if len(dtypes) not in (1, 2):
        raise ArgumentError(f"compat.{make.__name__} takes `ab_dtype`, or `a_dtype` and `b_dtype`.")
    if "ab_dtype" not in signature(make).parameters:
        return make(dtypes[0], dtypes[-1], *rest, **keywords)
    if dtypes[0] is not dtypes[-1]:
        raise ArgumentError(f"compat.{make.__name__}: operands of two types need CuTeDSL 4.5 or later.")
    return make(dtypes[0], *rest, **keywords)
