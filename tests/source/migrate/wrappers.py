"""Seeded random wrappers over `arith`, `vector` and inline asm, written as libraries write them.

A wrapper takes three arguments, whose annotations may lie, and which its caller gives as traced values or as Python
numbers. The caller computes on the result, since a changed sign or a number that turned static shows only then.
"""

import random
from typing import NamedTuple

HEADER = """\
import cutlass
from cutlass import BFloat16, Boolean, Float16, Float32, Float64, Int8, Int16, Int32, Int64
from cutlass import Uint8, Uint16, Uint32, Uint64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm, math, vector
from cutlass.cutlass_dsl import T


def emit(kind, operands, text, constraints):
    return llvm.inline_asm(kind, operands, text, constraints, has_side_effects=False)
"""
INTEGERS = {f"i{width}": (f"Int{width}", f"Uint{width}") for width in (8, 16, 32, 64)}
FLOATS = {"f16": ("Float16",), "f32": ("Float32",), "f64": ("Float64",)}
CLASSES = INTEGERS | FLOATS
COMMON = ["i32"] * 4 + ["f32"] * 3 + list(CLASSES)
INTEGER_CONSTANTS = (0, 1, -1, 3, -7, 100, -128)
FLOAT_CONSTANTS = (0.1, -2.5, 1.0, 1e-3, 1000.3, -0.0)


class Raw(NamedTuple):
    """An expression that gives a raw value. A vector has `length` elements."""

    text: str
    type: str
    length: int = 0


def width(of):
    return int(of[1:])


class Wrapper:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.values, self.names = [], [], 0
        self.types = {name: self.pick(COMMON) for name in "abc"}
        # A static argument is a Python number, which the wrapper has to wrap in a class.
        self.static = {name for name in "abc" if self.chance(0.25)}
        for _ in range(self.random.randint(1, 5)):
            self.keep(self.pick(self.steps)(self))
        result = self.values.pop() if self.chance(0.5) else self.pick(self.steps)(self)
        returned, consumer = self.returned(result)
        signature = ", ".join(
            name + self.pick(["", f": {self.pick(CLASSES[self.pick(COMMON)])}"]) for name in "abc"
        )
        self.source = "\n    ".join([f"def f{seed}({signature}):", *self.lines, f"return {returned}"]) + (
            f"\n\n\ndef call{seed}(i, x):\n    r = f{seed}({', '.join(map(self.argument, 'abc'))})\n"
            f"    return {consumer}\n"
        )

    def pick(self, choices):
        return self.random.choice(list(choices))

    def chance(self, probability):
        return self.random.random() < probability

    def argument(self, name):
        of = self.types[name]
        if name in self.static:
            return repr(self.pick(INTEGER_CONSTANTS if of in INTEGERS else FLOAT_CONSTANTS))
        source = f"i * {self.pick((1, -3, 77777))}" if of in INTEGERS else f"x * {self.pick((1.0, -0.3))}"
        return f"{self.pick(CLASSES[of])}({source})"

    def keep(self, value):
        """Assign `value`, now and then to a name that is in use."""
        if self.values and self.chance(0.2):
            name = self.values.pop(self.random.randrange(len(self.values))).text
        else:
            name, self.names = f"v{self.names}", self.names + 1
        self.lines.append(f"{name} = {value.text}")
        self.values.append(value._replace(text=name))

    def type(self, of, length=0):
        spellings = [f"T.{of}()", f"{self.pick(CLASSES[of])}.mlir_type"]
        return f"ir.VectorType.get([{length}], {self.pick(spellings)})" if length else self.pick(spellings)

    def constant(self, of, choices=None):
        number = self.pick(choices or (INTEGER_CONSTANTS if of in INTEGERS else FLOAT_CONSTANTS))
        spellings = [f"arith.constant({self.type(of)}, {number})", f"{CLASSES[of][0]}({number}).ir_value()"]
        return self.pick(spellings)

    def operand(self, of):
        """A raw scalar of this type: a variable, an argument or a constant."""
        choices = [each.text for each in self.values if (each.type, each.length) == (of, 0)] * 3
        for name, own in self.types.items():
            if own == of:
                choices.append(f"{self.pick(CLASSES[of])}({name}).ir_value()")
                choices += [f"{name}.ir_value()"] * (name not in self.static)
        return self.pick([*choices, self.constant(of)])

    def some_type(self, among):
        present = [each.type for each in self.values if not each.length] + list(self.types.values())
        return self.pick([each for each in present * 3 + COMMON if each in among])

    def integer_step(self):
        of, name = (
            self.some_type(INTEGERS),
            self.pick(
                [
                    "addi",
                    "subi",
                    "muli",
                    "andi",
                    "ori",
                    "xori",
                    "minsi",
                    "maxui",
                    "shli",
                    "shrsi",
                    "shrui",
                    "divsi",
                    "divui",
                    "remsi",
                    "remui",
                    "floordivsi",
                ]
            ),
        )
        if name.startswith("sh"):
            right = self.constant(of, (1, 3, 7))
        elif "div" in name or "rem" in name:
            right = self.constant(of, (3, -5, 8))
        else:
            right = self.operand(of)
        return Raw(f"arith.{name}({self.operand(of)}, {right})", of)

    def float_step(self):
        of = self.some_type(FLOATS)
        name, count = self.pick(
            [(f"arith.{each}", 2) for each in ("addf", "subf", "mulf", "divf", "maxnumf", "minimumf")]
            + [("arith.negf", 1), ("math.absf", 1), ("math.fma", 3)]
        )
        return Raw(f"{name}({', '.join(self.operand(of) for _ in range(count))})", of)

    def constant_step(self):
        of = self.pick(COMMON)
        numbers = (16777217.0, *FLOAT_CONSTANTS) if of in ("f32", "f64") else None
        return Raw(self.constant(of, numbers), of)

    def cast_step(self):
        source = self.some_type(CLASSES)
        to = self.pick(each for each in CLASSES if each != source)
        if source[0] != to[0]:
            if width(source) != width(to) and to in INTEGERS:
                return self.constant_step()  # a float may not fit an integer
            name = "bitcast" if width(source) == width(to) else self.pick(("sitofp", "uitofp"))
        elif source in FLOATS:
            name = "extf" if width(to) > width(source) else "truncf"
        else:
            name = self.pick(("extui", "extsi")) if width(to) > width(source) else "trunci"
        return Raw(f"arith.{name}({self.type(to)}, {self.operand(source)})", to)

    def select_step(self):
        compared, of = self.some_type(CLASSES), self.some_type(CLASSES)
        if compared in INTEGERS:
            start = f"cmpi(arith.CmpIPredicate.{self.pick(('slt', 'ult', 'eq', 'sge'))}"
        else:
            start = f"cmpf(arith.CmpFPredicate.{self.pick(('OLT', 'UGE', 'UNO'))}"
        condition = f"arith.{start}, {self.operand(compared)}, {self.operand(compared)})"
        return Raw(f"arith.select({condition}, {self.operand(of)}, {self.operand(of)})", of)

    def vector_step(self):
        vectors = [each for each in self.values if each.length]
        if not vectors:
            of = self.some_type(("i16", "i32", "f16", "f32"))
            elements = ", ".join(self.operand(of) for _ in range(4))
            whole = self.pick(
                [
                    f"from_elements({self.type(of, 4)}, [{elements}])",
                    f"broadcast({self.type(of, 4)}, {self.operand(of)})",
                ]
            )
            return Raw(f"vector.{whole}", of, 4)
        v, of, length = self.pick(vectors)
        at, other = (
            self.random.randrange(length),
            {"i16": "i32", "i32": "f32", "f16": "i16", "f32": "i32"}[of],
        )
        count = length * width(of) // width(other)
        rows = f"vector.shape_cast(ir.VectorType.get([{length // 2}, 2], T.{of}()), {v})"
        return self.pick(
            [
                Raw(f"vector.extract({v}, [], [{at}])", of),
                Raw(f"llvm.extractelement({v}, {self.constant('i32', (at,))})", of),
                Raw(f"vector.insert({self.operand(of)}, {v}, [], [{at}])", of, length),
                Raw(f"arith.{'muli' if of in INTEGERS else 'mulf'}({v}, {v})", of, length),
                Raw(f"vector.extract({rows}, [], [{at // 2}])", of, 2),
                *[Raw(f"vector.bitcast({self.type(other, count)}, {v})", other, count)] * (count > 1),
            ]
        )

    def asm_step(self):
        """Operands need only have the width of their register."""
        a, b = (self.operand(self.pick(("i32", "i32", "f32"))) for _ in "ab")
        of = self.pick(("i32", "f32"))
        letter, add = ("r", "sub.s32") if of == "i32" else ("f", "sub.rn.f32")
        text, constraints = self.pick(
            [
                (f"{add} $0, $1, $2;", f"={letter},{letter},{letter}"),
                (f"{add} $0, $0, $2;", f"={letter},0,{letter}"),
                ("not.b32 $0, $2;", f"={letter},r,{letter}"),
            ]
        )
        function = self.pick(("llvm.inline_asm", "llvm.inline_asm", "emit"))
        return Raw(f'{function}({self.type(of)}, [{a}, {b}], "{text}", "{constraints}")', of)

    def results_step(self):
        function, index = self.pick(("llvm.inline_asm", "emit")), self.random.randrange(2)
        both = f"llvm.StructType.get_literal([{self.type('i32')}, {self.type('f32')}])"
        text = "neg.s32 $0, $2; cvt.rn.f32.s32 $1, $2;"
        self.lines.append(f'both = {function}({both}, [{self.operand("i32")}], "{text}", "=&r,=f,r")')
        of = ("i32", "f32")[index]
        return Raw(f"llvm.extractvalue({self.type(of)}, both, [{index}])", of)

    steps = (
        *(integer_step, integer_step, float_step, float_step, constant_step, cast_step, cast_step),
        *(select_step, vector_step, vector_step, asm_step, results_step),
    )

    def returned(self, value):
        """What the wrapper returns, and what its caller makes of that."""
        text, of, length = value
        is_integer = of in INTEGERS
        if length:
            own = CLASSES[of][0]
            used = self.pick(["r", "(r >> 1)" if is_integer else "(r * 0.1)", "(r + r)"])
            if self.chance(0.5):
                return f"cute.TensorSSA({text}, ({length},), {self.pick(CLASSES[of])})", f"{used}[1]"
            return text, f"cute.TensorSSA({used}, ({length},), {own})[1]"
        classes = [*CLASSES[of] * 3, *CLASSES[self.pick(INTEGERS if is_integer else FLOATS)]]
        returned = self.pick([text, *(f"{self.pick(classes)}({text})" for _ in "ab")])
        if is_integer:
            return returned, self.pick(
                ["r", "r % 4", "r // 3", "r >> 1", "r < 0", "r + i", "r * r", "Uint64(r)"]
            )
        return returned, self.pick(["r", "r * x", "r * 0.1", "r - 16777216.0", "Float32(r) * x", "r < 0.1"])
