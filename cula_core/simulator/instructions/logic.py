"""Bit operations, comparisons and selection."""

from cula_core.simulator.instruction import HALVES, INTEGERS, TYPES, Instruction, translates, width

_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_ORDERED = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _ORDERED.items()},
    **{
        f"{name}u": f"{{0}} {sign} {{1}} || __builtin_isunordered({{0}}, {{1}})"
        for name, sign in _ORDERED.items()
    },
    **{name: f"{{0}} {sign} {{1}}" for name, sign in {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}.items()},
    "ne": "{0} < {1} || {0} > {1}",
    "neu": "{0} != {1}",
    "num": "!__builtin_isunordered({0}, {1})",
    "nan": "__builtin_isunordered({0}, {1})",
}
_COUNTS = {
    "popc": "__builtin_popcountll({x})",
    "clz": "{x} ? __builtin_clzll({x}) - (64 - {bits}) : {bits}",
}
_LIMITS = {"wrap": "({0} & 31)", "clamp": "({0} < 32 ? {0} : 32)"}
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}
_CLASSES = {
    "finite": "__builtin_isfinite({0})",
    "infinite": "__builtin_isinf({0}) != 0",
    "number": "{0} == {0}",
    "notanumber": "{0} != {0}",
}


@translates(*_BITWISE)
def bitwise(i: Instruction) -> str:
    kind = i.need(*INTEGERS, "pred")
    return i.set(0, kind, f" {_BITWISE[i.stem]} ".join(i.sources(kind)))


@translates("not", "cnot")
def complement(i: Instruction) -> str:
    kind = i.need(*INTEGERS, "pred")
    return i.set(0, kind, ("!" if kind == "pred" or i.stem == "cnot" else "~") + i.get(1, kind))


@translates("lop3.b32")
def lop3(i: Instruction) -> str:
    return i.set(0, "b32", f"lop3({', '.join(i.sources('b32'))})")


@translates("shl", "shr")
def shift(i: Instruction) -> str:
    kind = i.need(*INTEGERS)
    x, count, bits = i.get(1, kind), i.get(2, "u32"), width(kind)
    beyond = f"{x} >> {bits - 1}" if i.stem == "shr" and kind[0] == "s" else "0"
    return i.set(0, kind, f"{count} < {bits} ? {x} {'<<' if i.stem == 'shl' else '>>'} {count} : {beyond}")


@translates("shf")
def funnel_shift(i: Instruction) -> str:
    low, high, count = i.sources(i.need("b32"))
    count = _LIMITS[i.need(*_LIMITS)].format(count)
    both = f"((u64){high} << 32 | {low})"
    return i.set(0, "b32", f"{both} << {count} >> 32" if i.need("l", "r") == "l" else f"{both} >> {count}")


@translates(*_COUNTS)
def count_bits(i: Instruction) -> str:
    kind = i.need("b32", "b64")
    return i.set(0, "u32", _COUNTS[i.stem].format(x=i.get(1, kind), bits=width(kind)))


@translates("bfind")
def find_bit(i: Instruction) -> str:
    kind = i.need("u32", "u64", "s32", "s64")
    x = "({0} < 0 ? ~{0} : {0})".format(i.get(1, kind))
    position = f"63 - __builtin_clzll({x})"
    return i.set(
        0, "u32", f"!{x} ? -1 : " + (f"{width(kind) - 1} - ({position})" if i.take("shiftamt") else position)
    )


@translates("fns.b32")
def find_nth_bit(i: Instruction) -> str:
    return i.set(0, "b32", f"nth_set_bit({', '.join(i.sources('b32'))})")


@translates("bmsk")
def make_mask(i: Instruction) -> str:
    kind, limit = i.need("b32"), _LIMITS[i.need(*_LIMITS)]
    return i.set(0, kind, f"insert_field(-1, 0, {', '.join(map(limit.format, i.sources(kind)))})")


@translates("szext")
def extend(i: Instruction) -> str:
    kind, length = i.need("u32", "s32"), _LIMITS[i.need(*_LIMITS)].format(i.get(2, "u32"))
    return i.set(0, kind, f"extract_field({i.get(1, kind)}, 0, {length}, {int(kind[0] == 's')})")


@translates("brev")
def reverse_bits(i: Instruction) -> str:
    kind = i.need("b32", "b64")
    return i.set(0, kind, f"reverse_bits({i.get(1, kind)}) >> {64 - width(kind)}")


@translates("bfe")
def extract_field(i: Instruction) -> str:
    kind = i.need(*INTEGERS)
    field = f"{i.get(2, 'u8')}, {i.get(3, 'u8')}"
    return i.set(0, kind, f"extract_field({i.get(1, kind)}, {field}, {int(kind[0] == 's')})")


@translates("bfi")
def insert_field(i: Instruction) -> str:
    kind = i.need("b32", "b64")
    return i.set(
        0, kind, f"insert_field({i.get(1, kind)}, {i.get(2, kind)}, {i.get(3, 'u8')}, {i.get(4, 'u8')})"
    )


@translates("prmt.b32")
def permute(i: Instruction) -> str:
    a, b, selector = i.sources("b32")
    if mode := i.take(*_PERMUTATIONS):
        selector = f"(u32[]){{{', '.join(map(str, _PERMUTATIONS[mode]))}}}[{selector} & 3]"
    return i.set(0, "b32", f"permute({a}, {b}, {selector})")


@translates("setp")
def compare(i: Instruction) -> str:
    kind = i.need(*INTEGERS, "f16", "bf16", "f32", "f64")
    operands = [i.get(1, kind), i.get(2, kind)]
    if kind in HALVES:
        operands = [f"decode({each}, {kind.upper()})" for each in operands]
    if i.take("ftz"):
        operands = [f"flush_in({each}, {kind.upper()})" for each in operands]
    name = i.need(*_COMPARISONS)
    test = _COMPARISONS["neu" if name == "ne" and kind in INTEGERS else name].format(*operands)
    joined = f" {_BITWISE[join]} {i.get(3, 'pred')}" if (join := i.take(*_BITWISE)) else ""
    first, *second = i.vector(0)
    if not second:
        return i.set(first, "pred", f"({test}){joined}")
    return (
        f"u32 p = ({test}){joined}, q = !({test}){joined};"
        + i.set(first, "pred", "p")
        + i.set(second[0], "pred", "q")
    )


@translates("testp")
def classify(i: Instruction) -> str:
    return i.set(0, "pred", _CLASSES[i.need(*_CLASSES)].format(i.get(1, i.need("f32", "f64"))))


@translates("selp")
def select(i: Instruction) -> str:
    kind = i.need(*TYPES)
    return i.set(0, kind, f"{i.get(3, 'pred')} ? {i.get(1, kind)} : {i.get(2, kind)}")
