"""One spelling for opcodes that PTX defines to mean the same."""

import re

_TYPE = re.compile(r"[bsuf]\d+(x\d)?|bf16(x2)?|tf32|u?e\dm\d(x\d)?|pred")
_SYNONYMS = {"shared::cta": "shared"}

# Modifiers that only restate a default, by the start of the opcode.
_DEFAULTS = {
    "ld.": {"weak", "ca", "L1::evict_normal"},
    "st.": {"weak", "wb", "L1::evict_normal"},
    "atom.": {"relaxed", "gpu"},
    "red.": {"relaxed", "gpu"},
    "fence.": {"acq_rel"},
    "mbarrier.arrive": {"release", "cta"},
    "mbarrier.try_wait": {"acquire", "cta"},
    "mbarrier.test_wait": {"acquire", "cta"},
    "mbarrier.expect_tx": {"relaxed", "cta"},
    "cp.async.bulk.tensor": {"tile"},
    "cp.reduce.async.bulk.tensor": {"tile"},
    "tcgen05.mma": {"collector::a::discard", "collector::b0::discard"},
}
_SIGN_BLIND = {"add", "and", "or", "xor", "exch", "cas"}


def canonical(opcode: str) -> str:
    """`opcode` without default modifiers, with the rest in a fixed order, and with types that only move bits erased."""
    root, *parts = (_SYNONYMS.get(part, part) for part in opcode.split("."))
    defaults = set().union(*(names for start, names in _DEFAULTS.items() if opcode.startswith(start)))
    types = [part for part in parts if _TYPE.fullmatch(part)]
    modifiers = [part for part in parts if part not in defaults and part not in types]
    if root in ("ld", "st", "mov") and len(types) == 1:
        vector = next((part for part in modifiers if re.fullmatch(r"v\d", part)), "v1")
        modifiers = [part for part in modifiers if part != vector]
        types = [f"b{int(vector[1]) * width(types[0])}"]
    elif root in ("atom", "red", "redux") and _SIGN_BLIND.intersection(modifiers):
        types = [re.sub(r"^[su]", "b", name) for name in types]
    return ".".join([root, *sorted(modifiers), *types])


def width(ptx_type: str) -> int:
    """The bits in a register of a PTX type, such as `b32`, `f16x2` or `pred`."""
    match = re.fullmatch(r"[a-z]+(\d+)(?:x(\d))?", ptx_type)
    return int(match[1]) * int(match[2] or 1) if match else 1
