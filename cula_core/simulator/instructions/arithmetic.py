"""Integer and floating-point arithmetic."""

from functools import reduce

from cula_core.simulator.instruction import HALVES, INTEGERS, Instruction, storage, translates, width

_FLOAT = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "mad": "__builtin_fma{f}({0}, {1}, {2})",
    "neg": "-{0}",
    "abs": "__builtin_fabs{f}({0})",
    "copysign": "__builtin_copysign{f}({1}, {0})",
    "rcp": "1 / {0}",
    "sqrt": "__builtin_sqrt{f}({0})",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "ex2": "__builtin_exp2{f}({0})",
    "lg2": "__builtin_log2{f}({0})",
    "sin": "__builtin_sin(reduced_angle({0}))",
    "cos": "__builtin_cos(reduced_angle({0}))",
    "tanh": "__builtin_tanh{f}({0})",
}
_FLUSHED = {"mul": "multiply_flushed", "div": "divide_flushed", "fma": "fma_flushed", "mad": "fma_flushed"}
"""The fp32 operations whose result may be rounded up to the least normal number, and still be flushed."""
_INTEGER = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "sad": "{2} + ({0} < {1} ? {1} - {0} : {0} - {1})",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    # A GPU does not trap on these, and compilers divide ahead of the test that guards the division.
    "div": "{1} == 0 ? -1 : {1} < 0 && {1} == -1 ? -{0} : {0} / {1}",
    "rem": "{1} == 0 ? -1 : {1} < 0 && {1} == -1 ? 0 : {0} % {1}",
}


@translates(*_FLOAT, *_INTEGER, "addc", "subc", "madc", "mul24", "mad24")
def arithmetic(i: Instruction) -> str:
    if kind := i.take(*INTEGERS):
        return _integer(i, kind)
    if kind := i.take("s16x2", "u16x2"):
        return _integer_pairs(i, kind.removesuffix("x2"))
    kind = i.need("f32", "f64", "f32x2", *HALVES)
    element, lanes = kind.removesuffix("x2"), 2 if kind.endswith("x2") else 1
    rounding = i.take("rn", "rz", "rm", "rp", "full")
    flags = {each for each in ("approx", "ftz", "sat", "relu", "NaN", "xorsign", "abs") if i.take(each)}
    if narrow := i.take("f16", "bf16"):
        # Mixed precision: all operands but the last are halves.
        halves = [f"(f32)decode({i.get(each, narrow)}, {narrow.upper()})" for each in i.operands[1:-1]]
        code = i.set(0, kind, _float(i, element, [*halves, i.get(-1, kind)], flags))
    elif lanes == 1:
        code = i.set(0, kind, _float(i, element, i.sources(kind), flags))
    else:
        sources, field = i.sources(kind), storage(element)
        code = f"union {{ {storage(kind)} all; {field} at[2]; }} d, s[] = {{{{{'}, {'.join(sources)}}}}};"
        for lane in range(lanes):
            operands = [f"s[{index}].at[{lane}]" for index in range(len(sources))]
            code += f"d.at[{lane}] = {_float(i, element, operands, flags)};"
        code += i.set(0, kind, "d.all")
    if rounding in ("rz", "rm", "rp"):
        return f"set_rounding({rounding.upper()}); {code} set_rounding(RN);"
    return code


@translates("dp4a", "dp2a")
def dot_product(i: Instruction) -> str:
    count, a_sign, b_sign = int(i.stem[2]), i.need("u32", "s32")[0], i.need("u32", "s32")[0]
    first = 2 if i.take("lo", "hi") == "hi" else 0
    a = f"({a_sign}{32 // count})({i.get(1, 'b32')} >> {32 // count} * at)"
    loop = f"for (int at = 0; at < {count}; at++) t += {a} * ({b_sign}8)({i.get(2, 'b32')} >> 8 * (at + {first}));"
    return f"u32 t = {i.get(3, 'b32')}; {loop}" + i.set(0, "b32", "t")


def _float(i: Instruction, element: str, operands: list[str], flags: set[str]) -> str:
    """Halves are computed as doubles, and then rounded."""
    form, flushes = element.upper(), "ftz" in flags
    if element in HALVES:
        operands = [f"decode({each}, {form})" for each in operands]
    if flushes:
        flush = {"f32": "flush({})", "f64": "upper_word(flush_in({}, F64))"}.get(element)
        operands = [flush.format(each) if flush else f"flush_in({each}, {form})" for each in operands]
    value = _operation(i.stem, element, operands, flags)
    for flag, wrapper in (("sat", "saturate({})"), ("relu", "relu({})")):
        value = wrapper.format(value) if flag in flags else value
    if element in HALVES:
        return f"encode({value}, {form}, RN, {'FTZ' if flushes else 0})"
    if element == "f64":
        return f"upper_word(flush_in({value}, F64))" if flushes else value
    if i.stem == "copysign" or (flushes and i.stem in _FLUSHED):
        return value
    return f"{'flush_result' if flushes else 'canonical'}({value})"


def _operation(stem: str, element: str, operands: list[str], flags: set[str]) -> str:
    if stem in ("min", "max"):
        chosen = sorted(flags & {"NaN", "xorsign", "abs"})
        options = " | ".join([stem.upper(), *(each.upper() + "_" for each in chosen)])
        return reduce(lambda a, b: f"extreme({a}, {b}, {options})", operands)
    if stem == "div" and "approx" in flags:
        operands = [operands[0], f"divisor({operands[1]})"]
    if element == "f32" and "ftz" in flags and stem in _FLUSHED:
        return f"{_FLUSHED[stem]}({', '.join(operands)})"
    if element in HALVES and stem == "fma":
        return f"sticky_fma({', '.join(operands)})"
    return _FLOAT[stem].format(*operands, f="f" if element == "f32" else "")


def _integer_pairs(i: Instruction, element: str) -> str:
    clips, halves = i.take("relu"), []
    for shift in (0, 16):
        value = _INTEGER[i.stem].format(*(f"({element})({each} >> {shift})" for each in i.sources("b32")))
        halves.append(f"(u32)(u16)({_not_negative(value) if clips else value}) << {shift}")
    return i.set(0, "b32", " | ".join(halves))


def _not_negative(value: str) -> str:
    return f"({value}) < 0 ? 0 : ({value})"


def _product(i: Instruction, kind: str) -> tuple[str, str]:
    """The part of the product that the instruction takes, and its type."""
    part, bits = i.need("lo", "hi", "wide"), width(kind)
    a, b, wide = i.get(1, kind), i.get(2, kind), f"{storage(kind)[0]}{2 * bits}"
    if i.stem.endswith("24"):
        a, b, bits = f"({a} << 8 >> 8)", f"({b} << 8 >> 8)", 16
    if part == "wide":
        return f"({wide}){a} * {b}", wide
    return f"{a} * {b}" if part == "lo" else f"(({wide}){a} * {b} >> {bits})", kind


def _integer(i: Instruction, kind: str) -> str:
    bits, stem = width(kind), i.stem.removesuffix("c")
    with_carry, sets_carry = stem != i.stem, i.take("cc")
    if stem.startswith(("mul", "mad")):
        product, kind = _product(i, kind)
        if stem.startswith("mul"):
            return i.set(0, kind, product)
        stem, operands = "add", [f"({product})", i.get(3, kind)]
    else:
        operands = i.sources(kind)
    if with_carry or sets_carry:
        a, b = (f"(u128)(u{bits}){each}" for each in operands)
        total = _INTEGER[stem].format(_INTEGER[stem].format(a, b), "carry" if with_carry else 0)
        return f"u128 t = {total}; {i.set(0, kind, 't')}" + (
            f"carry = t >> {bits} & 1;" if sets_carry else ""
        )
    if i.take("sat"):
        total = _INTEGER[stem].format(*(f"(s64){each}" for each in operands))
        return f"s64 t = {total};" + i.set(0, kind, "t == (s32)t ? t : t < 0 ? 0x80000000 : 0x7fffffff")
    value = _INTEGER[stem].format(*operands)
    return i.set(0, kind, _not_negative(value) if i.take("relu") else value)
