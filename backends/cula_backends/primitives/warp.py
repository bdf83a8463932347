"""Warp exchanges through Primitives."""

from typing import Any

from cutlass import Float32, Uint32

from cula_backends.primitives._common import backend, member, prims
from cula_core.plugin import here, raw

backend.declines("special_register", because="Primitives leave the named special registers to cute.arch")


@backend.implements()
def shfl(value: Any, lane: Any, *, mode: str, width: int, membermask: Any) -> Any:
    clamp = (32 - width) << 8 | (0 if mode == "up" else 31)
    return prims.shfl_sync(_members(membermask), value, lane, clamp, member("Shfl", mode), loc=here())


@backend.implements()
def redux(value: Any, *, op: str, abs: bool, nan: bool, membermask: Any) -> Any:
    prefix = {Float32: "f", Uint32: "u"}.get(type(value), "") if op in ("min", "max") else ""
    kind = member("ReductionKind", op, prefix)
    result = prims.redux_sync(value, kind, _members(membermask), abs=abs or None, nan=nan or None, loc=here())
    return raw.reinterpret(result, type(value))


@backend.implements()
def vote(predicate: Any, *, mode: str, membermask: Any) -> Any:
    return prims.vote_sync(_members(membermask), predicate, member("VoteSync", mode), loc=here())


@backend.implements()
def nanosleep(nanoseconds: Any) -> None:
    prims.nanosleep(nanoseconds, loc=here())


def _members(membermask: Any) -> Any:
    return 0xFFFFFFFF if membermask is None else membermask
