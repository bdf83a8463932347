"""What one operand or result of a form must be, and the normal form in which backends get it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import cute

from cula_core.dsl import origin, raw, scalars
from cula_core.errors import ArgumentError
from cula_core.spec.operands import PointerKind, spell

# For each PTX state space: the type of its addresses, and the CuTe address spaces that may point into it.
_SPACES = {
    "global": (cutlass.Int64, ("gmem", "generic")),
    "generic": (cutlass.Int64, ("gmem", "generic")),
    "shared": (cutlass.Int32, ("smem",)),
    "shared::cluster": (cutlass.Int32, ("smem", "dsmem", "cmem")),
    "tmem": (cutlass.Int32, ("tmem",)),
}


@dataclass(frozen=True)
class Slot:
    """A `dtype` scalar, or a tuple of `count` of them. Make one with the functions below."""

    dtype: Any
    count: int | None = None
    space: str | None = None
    untyped: bool = False
    allowed: Sequence[int] | None = None

    def check(self, kind: Any) -> None:
        """Raise unless an operand of this kind fits."""
        if self.count is None:
            if not self._accepts(kind):
                raise ArgumentError(f"must be {self}, not {spell(kind)}")
            return
        if not isinstance(kind, tuple):
            raise ArgumentError(f"must be a group of {self}, not {spell(kind)}")
        kinds = packed_kinds(kind) if self.untyped else kind
        if len(kinds) != self.count:
            raise ArgumentError(f"must hold {self.count} registers for this form, not {len(kinds)}")
        if not all(map(self._accepts, kinds)):
            raise ArgumentError(f"must be {self}, not {spell(kind)}")

    def convert(self, value: Any) -> Any:
        """`value`, which has passed `check`, in normal form."""
        if self.count is None:
            return self._convert(value)
        values = [
            scalars.numeric(v) for v in (scalars.elements(value) if scalars.is_group(value) else [value])
        ]
        if len(values) != self.count:
            return raw.repack(values, self.dtype)
        return tuple(map(self._convert, values))

    def holds(self, value: Any) -> bool:
        """Whether `value` is in normal form."""
        if self.count is None:
            return type(value) is self.dtype
        return isinstance(value, tuple) and tuple(map(type, value)) == (self.dtype,) * self.count

    def _accepts(self, kind: Any) -> bool:
        if isinstance(kind, PointerKind):
            return self.space is not None and kind.space in (None, *_SPACES[self.space][1])
        floating = issubclass(self.dtype, cutlass.Float)
        if kind in scalars.CONSTANT_TYPES:
            return kind is not float or floating or self.untyped
        if not scalars.is_dtype(kind) or kind.width != self.dtype.width:
            return False
        return self.untyped or kind is self.dtype or not (floating or issubclass(kind, cutlass.Float))

    def _convert(self, value: Any) -> Any:
        if self.space == "shared" and origin.is_remote(value):
            raise ArgumentError(
                "it comes from ops.mapa, but this form reaches only the block's own shared memory; "
                "pass the address that was given to mapa"
            )
        if isinstance(value, cute.Pointer):
            return self.dtype(value.toint())
        if type(value) in scalars.CONSTANT_TYPES:
            if self.allowed is not None and value not in self.allowed:
                raise ArgumentError(f"must be {_spell_allowed(self.allowed)}, not {value}")
            value = scalars.constant(
                value, cutlass.Float32 if self.untyped and type(value) is float else self.dtype
            )
        return raw.reinterpret(scalars.numeric(value), self.dtype)

    def __str__(self) -> str:
        if self.space:
            return (
                f"a {self.space} address (a pointer to {_SPACES[self.space][1][0]} or an {spell(self.dtype)})"
            )
        one = "32-bit word" if self.untyped else spell(self.dtype)
        return f"one {one}" if self.count is None else f"{one} x {self.count}"


def scalar(dtype: Any, allowed: Sequence[int] | None = None) -> Slot:
    """One value. An integer may have either signedness; a constant must lie in `allowed`."""
    return Slot(dtype, allowed=allowed)


def group(dtype: Any, count: int) -> Slot:
    """`count` values of one type."""
    return Slot(dtype, count)


def words(count: int | None = None) -> Slot:
    """`count` 32-bit registers, or one bare register, of any type. Backends get the bits as `Int32`."""
    return Slot(cutlass.Int32, count, untyped=True)


def address(space: str) -> Slot:
    """A pointer or integer address in a PTX state space. Backends get the integer."""
    return Slot(_SPACES[space][0], space=space)


def packed_kinds(kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    """The kinds of a group once 8- and 16-bit elements are packed into 32-bit words."""
    if len(set(kinds)) != 1 or not scalars.is_dtype(kinds[0]) or kinds[0].width not in (8, 16):
        return kinds
    count, rest = divmod(len(kinds) * kinds[0].width, 32)
    if rest:
        raise ArgumentError(f"must fill whole 32-bit registers, which {spell(kinds)} does not")
    return (cutlass.Int32,) * int(count)


def _spell_allowed(allowed: Sequence[int]) -> str:
    if not isinstance(allowed, range):
        return f"one of {', '.join(map(str, allowed))}"
    return f"from {allowed[0]} to {allowed[-1]}" + (
        f", a multiple of {allowed.step}" if allowed.step > 1 else ""
    )
