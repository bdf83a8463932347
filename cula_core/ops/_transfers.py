"""What one load or store moves."""

from typing import Any, Literal, NamedTuple

from cutlass import Float64, Int8, Int32, Int64, Uint8

from cula_core.ops._types import FLOATS, INTEGERS, common_type
from cula_core.spec import Slot, group, mnemonic, require, words
from cula_core.spec.operands import spell
from cula_core.spec.slots import packed_kinds

LoadElement = Literal["u8", "s8", "u16", "s16", "b32", "b64"]
StoreElement = Literal["b8", "b16", "b32", "b64"]

_TYPES = (Int8, Uint8, *INTEGERS, *FLOATS)


class Transfer(NamedTuple):
    """The registers of an access: their slot, their place in the PTX, their type modifiers and their bits in memory."""

    slot: Slot
    registers: str
    suffix: str
    bits: int


def loaded(num: int, dtype: Any, element: str, most_bits: int = 128) -> Transfer:
    """For a load of `num` elements into registers of `dtype`."""
    if element == "b32":
        require(
            dtype.width == 32,
            f"`dtype` must be 32 bits wide, not {spell(dtype)}, unless `element` gives the size",
        )
    elif element == "b64" and dtype is Int32:
        dtype = Int64
    return _transfer("result", group(dtype, num), element, most_bits)


def stored(values: tuple[Any, ...], element: str, most_bits: int = 128) -> Transfer:
    """For a store of registers of the kinds `values`."""
    if element == "b32":
        return _transfer("values", words(len(packed_kinds(values))), element, most_bits)
    of_constants = (Float64 if float in values else Int64,) if element == "b64" else ()
    dtype = common_type((*values, *of_constants), _TYPES)
    return _transfer("values", group(dtype, len(values)), element, most_bits)


def _transfer(name: str, slot: Slot, element: str, most_bits: int) -> Transfer:
    count, bits, dtype = slot.count or 0, int(element[1:]), slot.dtype
    *counts, most = [each for each in (1, 2, 4, 8) if each * bits <= most_bits and (each < 8 or bits == 32)]
    require(
        count in (*counts, most),
        f"it moves {', '.join(map(str, counts))} or {most} registers, not {count}; split the group",
    )
    fits = dtype.width == bits or (dtype.width > bits and dtype not in FLOATS)
    require(
        element == "b32" or (dtype in _TYPES and fits),
        f"a register of {spell(dtype)} does not hold {element}",
    )
    suffix = mnemonic(count > 1 and f"v{count}", element)
    return Transfer(slot, f"${name}" if count > 1 else f"${name}[0]", suffix, count * bits)
