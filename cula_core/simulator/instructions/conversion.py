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
    values = [value for operand in i.operands[1:] for value in _values(i, operand, source)]
    if i.take("scaled::n2::ue8m0"):
        factors = _values(i, i.operands[-1], "ue8m0x2")
        values = [f"{value} * {factor}" for value, factor in zip(values, factors, strict=False)]
    if i.take("rs"):
        noise, form = i.get(-1, "b32"), target.removesuffix("x2").upper()
        values = [f"round_by_noise({values[at]}, {noise} >> {16 - 16 * at}, {form})" for at in (0, 1)]
    if (ftz := i.take("ftz")) and source == "f32":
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
    if target in ("f32", "f64"):
        code = i.set(0, target, f"flush({values[0]})" if ftz and target == "f32" else values[0])
        return code if rounding == "RN" else f"set_rounding({rounding}); {code} set_rounding(RN);"
    element, flags = target.removesuffix("x2"), "SATFINITE" if i.take("satfinite") else "0"
    if source in ("s64", "u64"):
        values = [f"sticky_double({values[0]})"]
    if (element, source, rounding, flags) == ("bf16", "f32", "RN", "0"):
        codes = [f"round_to_bf16({each})" for each in values]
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
