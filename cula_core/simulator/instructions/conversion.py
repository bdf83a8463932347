"""`cvt`, and `mov` with its packing and unpacking."""

from cula_core.simulator.instruction import INTEGERS, TYPES, Instruction, storage, translates, width

_NARROW = {
    "f16": 16,
    "bf16": 16,
    "tf32": 32,
    "e4m3": 8,
    "e5m2": 8,
    "e2m3": 8,
    "e3m2": 8,
    "e2m1": 4,
    "ue8m0": 8,
}
"""The formats that `encode` and `decode` know, and the bits that each takes in a register."""
_KINDS = (*INTEGERS, "f32", "f64", *_NARROW, *(f"{name}x2" for name in _NARROW))
_TO_INTEGER = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


@translates("mov")
def move(i: Instruction) -> str:
    kind, targets, sources = i.need(*TYPES), i.vector(0), i.vector(1)
    if len(targets) == len(sources) == 1:
        return i.set(0, kind, i.get(1, kind))
    bits = width(kind) // max(len(targets), len(sources))
    if len(sources) > 1:
        parts = (f"(u64){i.get(each, f'b{bits}')} << {bits * index}" for index, each in enumerate(sources))
        return i.set(0, kind, " | ".join(parts))
    parts = (i.set(each, f"b{bits}", f"t >> {bits * index}") for index, each in enumerate(targets))
    return f"u64 t = {i.get(1, kind)};" + "".join(parts)


@translates("cvt")
def convert(i: Instruction) -> str:
    target, source = i.need(*_KINDS), i.need(*_KINDS)
    if target in INTEGERS and source in INTEGERS:
        value = i.get(1, source)
        return i.set(0, target, _clamped(f"(s128){value}", target) if i.take("sat") else value)
    if (target, source) == ("f32", "bf16") and not i.modifiers:
        return i.set(0, "b32", f"{i.get(1, 'b16')} << 16")
    keeps_nan = "64" in source + target or (source == target and not i.modifiers)
    values, flushes = _numbers(i, target, source), i.take("ftz")
    # An H100 does not flush what it converts to f16.
    if flushes and source == "f32" and target != "f16":
        values = [f"flush({each})" for each in values]
    if whole := i.take(*_TO_INTEGER):
        values = [f"__builtin_{_TO_INTEGER[whole]}({each})" for each in values]
    if target in INTEGERS:
        i.ignore("sat")
        of_nan = f"1ul << {width(target) - 1}" if "64" in source + target else "0"
        return f"f64 x = {values[0]};" + i.set(0, target, f"x != x ? {of_nan} : {_clamped('x', target)}")
    for flag, function in (("sat", "saturate"), ("relu", "relu")):
        values = [f"{function}({each})" for each in values] if i.take(flag) else values
    rounding = (i.take("rn", "rna", "rz", "rm", "rp") or "rn").upper()
    if target not in ("f32", "f64"):
        return _narrowed(i, values, target.removesuffix("x2"), source, rounding)
    value = f"flush({values[0]})" if flushes and target == "f32" else values[0]
    code = i.set(0, target, value if keeps_nan or source in INTEGERS else f"canonical({value})")
    return code if rounding == "RN" else f"set_rounding({rounding}); {code} set_rounding(RN);"


@translates("cvt.pack.sat")
def pack(i: Instruction) -> str:
    kind = i.need(*(f"{sign}{bits}" for sign in "su" for bits in (2, 4, 8, 16)))
    bits, rest = int(kind[1:]), i.get(3, "b32") if i.take("b32") else "0"
    least = -(1 << bits - 1) if kind[0] == "s" else 0
    most, code = least + (1 << bits) - 1, f"u32 t = {rest};"
    i.need("s32")
    for value in (i.get(1, "s32"), i.get(2, "s32")):
        clamped = f"{value} < {least} ? {least} : {value} > {most} ? {most} : {value}"
        code += f"t = t << {bits} | (({clamped}) & {(1 << bits) - 1});"
    return code + i.set(0, "b32", "t")


def _numbers(i: Instruction, target: str, source: str) -> list[str]:
    """What is to be converted, after any scaling or stochastic rounding."""
    values = [value for operand in i.operands[1:] for value in _values(i, operand, source)]
    if i.take("scaled::n2::ue8m0"):
        factors = _values(i, i.operands[-1], "ue8m0x2")
        values = [f"{value} * {factor}" for value, factor in zip(values, factors, strict=False)]
    if i.take("rs"):
        noise, form = i.get(-1, "b32"), target.removesuffix("x2").upper()
        values = [f"round_by_noise({values[at]}, {noise} >> {16 - 16 * at}, {form})" for at in (0, 1)]
    return values


def _narrowed(i: Instruction, values: list[str], element: str, source: str, rounding: str) -> str:
    flags = "SATFINITE" if i.take("satfinite") else "0"
    if source in ("s64", "u64"):
        values = [f"sticky_double({values[0]})"]
    if (element, source, rounding, flags) == ("bf16", "f32", "RN", "0"):
        codes = [f"round_to_bf16({each})" for each in values]
    elif rounding == "RNA":
        codes = [f"round_to_tf32({values[0]}, {flags})"]
    else:
        codes = [f"encode({each}, {element.upper()}, {rounding}, {flags})" for each in values]
    return i.set(0, "b32", f" << {_NARROW[element]} | ".join(codes))


def _values(i: Instruction, operand: str, kind: str) -> list[str]:
    """The numbers in an operand, the upper one first."""
    if (element := kind.removesuffix("x2")) not in _NARROW:
        return [i.get(operand, kind)]
    bits = _NARROW[element]
    shifts = (0,) if element == kind else (bits, 0)
    word = i.get(operand, "b32")
    return [f"decode({word} >> {shift} & {(1 << bits) - 1}u, {element.upper()})" for shift in shifts]


def _clamped(value: str, kind: str) -> str:
    bits, ctype = width(kind) - (kind[0] == "s"), storage(kind)
    most = f"({ctype}){(1 << bits) - 1}ull"
    least = f"(-{most} - 1)" if kind[0] == "s" else "0"
    return f"{value} >= {most} ? {most} : {value} <= {least} ? {least} : ({ctype}){value}"
