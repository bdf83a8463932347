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
_COMPARED = (*INTEGERS, *HALVES, "f32", "f64")
_ONES = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F800000}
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
    "normal": "__builtin_isnormal({0}) || {0} == 0",
    "subnormal": "__builtin_fpclassify(0, 0, 0, 1, 0, {0})",
}


@translates(*_BITWISE)
def bitwise(i: Instruction) -> str:
    kind = i.need(*INTEGERS, "pred")
    return i.set(0, kind, f" {_BITWISE[i.stem]} ".join(i.sources(kind)))


@translates("not", "cnot")
def complement(i: Instruction) -> str:
    kind = i.need(*INTEGERS, "pred")
    return i.set(0, kind, ("!" if kind == "pred" or i.stem == "cnot" else "~") + i.get(1, kind))


@translates("lop3")
def lop3(i: Instruction) -> str:
    kind, targets = i.need("b32"), i.vector(0)
    value = f"lop3({', '.join(i.sources(kind)[:4])})"
    if not (join := i.take("and", "or")):
        return i.set(0, kind, value)
    test = f"(t != 0) {_BITWISE[join]} {i.get(5, 'pred')}"
    return f"u32 t = {value};" + i.set(targets[0], kind, "t") + i.set(targets[1], "pred", test)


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
    return i.set(0, kind, f"extract_field({i.get(1, kind)}, {_field(i, kind)}, {int(kind[0] == 's')})")


@translates("bfi")
def insert_field(i: Instruction) -> str:
    kind = i.need("b32", "b64")
    return i.set(0, kind, f"insert_field({i.get(1, kind)}, {i.get(2, kind)}, {_field(i, kind)})")


def _field(i: Instruction, kind: str) -> str:
    """The start and the length. An H100 cuts them to a byte, as the ISA says, only for 32 bits."""
    return ", ".join(i.get(each, "u8" if width(kind) == 32 else "u32") for each in (-2, -1))


@translates("prmt.b32")
def permute(i: Instruction) -> str:
    a, b, selector = i.sources("b32")
    if mode := i.take(*_PERMUTATIONS):
        selector = f"(u32[]){{{', '.join(map(str, _PERMUTATIONS[mode]))}}}[{selector} & 3]"
    return i.set(0, "b32", f"permute({a}, {b}, {selector})")


@translates("setp")
def compare(i: Instruction) -> str:
    """Of two results, the second is that of the upper halves if there are any, and else the opposite."""
    tests, targets = _tests(i, i.need(*_COMPARED)), i.vector(0)
    if len(targets) == 1:
        return i.set(0, "pred", _joined(i, tests)[0])
    first, second = _joined(i, [*tests, f"!{tests[0]}"])[:2]
    return f"u32 p = {first}, q = {second};" + i.set(targets[0], "pred", "p") + i.set(targets[1], "pred", "q")


@translates("set")
def compare_to_number(i: Instruction) -> str:
    target = i.need(*_COMPARED)
    tests = _joined(i, _tests(i, i.need(*_COMPARED)))
    bits = width(target) // len(tests)
    true = _ONES.get(target.removesuffix("x2"), (1 << bits) - 1)
    parts = (f"(({test}) ? {true << bits * at}u : 0)" for at, test in enumerate(tests))
    return i.set(0, "b32", " | ".join(parts))


def _tests(i: Instruction, kind: str) -> list[str]:
    """The comparison of each pair of elements, the lower first."""
    name, flushes, form = i.need(*_COMPARISONS), i.take("ftz"), kind.removesuffix("x2").upper()
    test, tests = _COMPARISONS["neu" if name == "ne" and kind in INTEGERS else name], []
    for shift in (0, 16) if kind.endswith("x2") else (0,):
        operands = [i.get(1, kind), i.get(2, kind)]
        if kind in HALVES:
            operands = [f"decode((u16)({each} >> {shift}), {form})" for each in operands]
        if flushes:
            operands = [f"flush_in({each}, {form})" for each in operands]
        tests.append(f"({test.format(*operands)})")
    return tests


def _joined(i: Instruction, tests: list[str]) -> list[str]:
    join = i.take(*_BITWISE)
    return [f"{each} {_BITWISE[join]} {i.get(3, 'pred')}" for each in tests] if join else tests


@translates("testp")
def classify(i: Instruction) -> str:
    return i.set(0, "pred", _CLASSES[i.need(*_CLASSES)].format(i.get(1, i.need("f32", "f64"))))


@translates("selp")
def select(i: Instruction) -> str:
    kind = i.need(*TYPES)
    return i.set(0, kind, f"{i.get(3, 'pred')} ? {i.get(1, kind)} : {i.get(2, kind)}")


@translates("slct")
def select_by_sign(i: Instruction) -> str:
    kind = i.need(*TYPES)
    sign = i.get(3, i.need("s32", "f32"))
    sign = f"flush({sign})" if i.take("ftz") else sign
    return i.set(0, kind, f"{sign} >= 0 ? {i.get(1, kind)} : {i.get(2, kind)}")
