"""One spelling for the opcodes that PTX defines to mean the same. The conformance kit and lint share it."""

import re
from functools import lru_cache
from typing import NamedTuple

_TYPE = re.compile(r"[bsuf]\d+(x\d)?|bf16(x2)?|tf32|u?e\dm\d(x\d)?|pred")
_PLACE = re.compile(r"(global|shared|local|param|const)(::\w+)?|row|col")
# Modifiers that only restate a default, by an instruction's name and kind. The first that fits counts.
_DEFAULTS = {
    "ld": {"weak", "L1::evict_normal"},
    "st": {"weak", "L1::evict_normal"},
    "atom": {"relaxed", "gpu"},
    "red": {"relaxed", "gpu"},
    "fence": {"acq_rel"},
    "bar": {"cta"},
    "barrier.cluster.arrive": {"release"},
    "barrier.cluster.wait": {"acquire"},
    "barrier": {"cta"},
    "mbarrier.arrive": {"release", "cta"},
    "mbarrier.try_wait": {"acquire", "cta"},
    "mbarrier.test_wait": {"acquire", "cta"},
    "mbarrier.expect_tx": {"relaxed", "cta"},
    "cp.tensor": {"tile", "cta_group::1"},
    "tcgen05.mma": {"collector::a::discard", "collector::b0::discard"},
}
# With one of these modifiers, an instruction gives the same bits for either signedness.
_SIGN_BLIND = {
    **dict.fromkeys(("atom", "red", "redux", "cp"), ("add", "and", "or", "xor", "exch", "cas")),
    **dict.fromkeys(("mul", "mad"), ("lo",)),
    "setp": ("eq", "ne"),
}
_COPIES = ("ld", "ldu", "st", "mov", "selp")


class Opcode(NamedTuple):
    """An opcode's parts. PTX takes `modifiers` in any order; only that of the places and of the types counts."""

    name: str
    modifiers: frozenset[str]
    places: tuple[str, ...]
    types: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join([self.name, *sorted(self.modifiers), *self.places, *self.types])


@lru_cache(4096)
def split(opcode: str) -> Opcode:
    """`opcode` in parts, each as it is written."""
    name, *parts = opcode.split(".")
    places, types = tuple(filter(_PLACE.fullmatch, parts)), tuple(filter(_TYPE.fullmatch, parts))
    return Opcode(name, frozenset(parts).difference(places, types), places, types)


def defaults(opcode: Opcode) -> set[str]:
    """The modifiers that `opcode` has whether it writes them or not."""
    for start, names in _DEFAULTS.items():
        name, *modifiers = start.split(".")
        if name == opcode.name and opcode.modifiers.issuperset(modifiers):
            return names
    return set()


@lru_cache(4096)
def meaning(opcode: Opcode) -> Opcode:
    """Equal for two opcodes that differ only in order, in defaults or in types that give the same bits."""
    name, modifiers, places, types = opcode
    if name == "barrier" and "aligned" in modifiers and "cluster" not in modifiers:
        name, modifiers = "bar", modifiers - {"aligned"}
    if name in _COPIES:
        # A narrow signed load extends its sign.
        kept = ("s8", "s16") if name.startswith("ld") else ()
        types = tuple(each if each in kept else re.sub(r"^[suf](\d+)$", r"b\1", each) for each in types)
    elif (name in ("add", "sub") and "sat" not in modifiers) or modifiers.intersection(
        _SIGN_BLIND.get(name, ())
    ):
        types = tuple(re.sub(r"^[su]", "b", each) for each in types)
    elif name == "shr":
        types = tuple(re.sub(r"^u", "b", each) for each in types)
    places = tuple(place.removesuffix("::cta") for place in places)
    return Opcode(name, modifiers - defaults(opcode), places, types)


def width(ptx_type: str) -> int:
    """The bits in a register of a PTX type, such as `b32`, `f16x2` or `pred`."""
    match = re.fullmatch(r"[a-z]+(\d+)(?:x(\d))?", ptx_type)
    return int(match[1]) * int(match[2] or 1) if match else 1
