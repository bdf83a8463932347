"""Seeded random programs: steps on a few registers of every type, within loops and branches.

One warp runs a program. `Reference` works it out in Python, and `trace` makes device code of it.
"""

import math
import random
from dataclasses import dataclass
from functools import partial

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, cute

from tests.programs.numbers import FORMATS, edges, number
from tests.programs.steps import FAMILIES, LANES, TYPES, WORD, Step

REGISTERS = [dtype for dtype in TYPES for _ in range(4 if dtype in (Int32, Float32) else 2)]
CELLS = 4


@dataclass(frozen=True)
class Constant:
    dtype: type
    bits: int
    plain: bool

    def traced(self):
        value = number(self.bits, self.dtype)
        return value if self.plain else self.dtype(value)

    def __str__(self):
        return f"{'' if self.plain else self.dtype.__name__}({number(self.bits, self.dtype)})"


@dataclass(frozen=True)
class Call:
    """Operands are constants or the numbers of registers."""

    step: Step
    operands: tuple
    results: tuple


@dataclass(frozen=True)
class Block:
    """A `for`, `while` or `if`. Two bits of a lane's control word give its turns, or pick the `else` if they are 0."""

    kind: str
    bit: int
    body: tuple
    otherwise: tuple = ()


# The control word's lower half is the same in all lanes.
UNIFORM_BITS, ALL_BITS = range(0, 16, 2), range(0, 32, 2)


class Program:
    def __init__(self, seed):
        self.seed, self._random = seed, random.Random(seed)
        # A program that keeps to a few steps feeds them each other's results more often.
        self._steps = [self._random.choice(self._random.choice(FAMILIES)) for _ in range(6)]
        self.body = self._block(depth=0, converged=True)
        shared = self._random.getrandbits(16)
        self.controls = [self._random.getrandbits(16) << 16 | shared for _ in LANES]
        self.registers = [[self._value(dtype) for _ in LANES] for dtype in REGISTERS]
        self.cells = {
            space: [[self._value(Int32) for _ in range(CELLS)] for _ in LANES]
            for space in ("global", "shared")
        }
        calls = list(_calls(self.body))
        self.used = sorted(
            {r for call in calls for r in (*call.operands, *call.results) if isinstance(r, int)}
        )
        self.spaces = sorted({call.step.memory for call in calls} - {None})

    def __str__(self):
        return "\n".join([f"program {self.seed}:", *_listing(self.body, "  ")])

    def _block(self, depth, converged):
        draw, items = self._random, []
        for _ in range(draw.randint(3, 5) if depth == 0 else draw.randint(1, 2)):
            if depth < 2 and draw.random() < (0.6 if depth == 0 else 0.25):
                kind, bit = draw.choice(["for", "while", "if", "if"]), draw.choice(ALL_BITS)
                inner = partial(self._block, depth + 1, converged and bit in UNIFORM_BITS)
                items.append(
                    Block(kind, bit, inner(), inner() if kind == "if" and draw.random() < 0.4 else ())
                )
            elif steps := [step for step in self._steps if converged or not step.warp]:
                items.append(self._call(draw.choice(steps)))
        return tuple(items)

    def _call(self, step):
        draw, operands, results = self._random, [], []
        for kind in step.takes:
            dtype = draw.choice([Int32, Int32, Uint32, Float32]) if kind == WORD else kind
            if draw.random() < 0.25:
                plain = step.plain and dtype in (Boolean, Int32, Float32) and draw.random() < 0.7
                operands.append(Constant(dtype, draw.choice(edges(dtype)), plain))
            else:
                operands.append(self._register(dtype, operands, ()))
        for dtype in step.gives:
            results.append(self._register(dtype, operands, results))
        return Call(step, tuple(operands), tuple(results))

    def _register(self, dtype, liked, taken):
        """Half of the time, one that the call already reads."""
        free = [r for r, each in enumerate(REGISTERS) if each is dtype and r not in taken]
        again = [r for r in free if r in liked]
        return self._random.choice(again if again and self._random.random() < 0.5 else free)

    def _value(self, dtype):
        draw = self._random
        if draw.random() < 0.25:
            return draw.choice(edges(dtype))
        if dtype in FORMATS:
            return FORMATS[dtype].bits(math.ldexp(draw.uniform(-1, 1), draw.randint(-6, 6)))
        return draw.getrandbits(dtype.width)


class Reference:
    """The registers and memory that a program leaves. None is a value that depends on a NaN's bits."""

    def __init__(self, program):
        self.controls = program.controls
        self.registers = [list(lanes) for lanes in program.registers]
        self.cells = {space: [list(cells) for cells in lanes] for space, lanes in program.cells.items()}
        self._run(program.body, list(LANES))

    def _run(self, items, lanes):
        for item in items if lanes else ():
            if isinstance(item, Call):
                self._call(item, lanes)
                continue
            for turn in range(1 if item.kind == "if" else 3):
                self._run(item.body, [lane for lane in lanes if self.controls[lane] >> item.bit & 3 > turn])
            self._run(item.otherwise, [lane for lane in lanes if self.controls[lane] >> item.bit & 3 == 0])

    def _call(self, call, lanes):
        step, unknown = call.step, (None,) * len(call.results)
        inputs = [[x.bits] * 32 if isinstance(x, Constant) else self.registers[x] for x in call.operands]
        if step.warp:
            known = all(None not in each for each in inputs)
            rows = list(zip(*_tuple(step.model(*inputs)), strict=True)) if known else [unknown] * 32
        else:
            rows = []
            for lane in lanes:
                operands = [each[lane] for each in inputs]
                if step.memory:
                    rows.append(_tuple(step.model(self.cells[step.memory][lane], *operands)))
                else:
                    rows.append(unknown if None in operands else _tuple(step.model(*operands)))
        for lane, row in zip(lanes, rows, strict=True):
            for register, bits in zip(call.results, row, strict=False):
                self.registers[register][lane] = (
                    None if bits is None else bits % (1 << REGISTERS[register].width)
                )


def trace(items, used, control, addresses, state):
    """Emit `items` on `state`, which holds the registers numbered `used`, and return the new state."""
    for item in items:
        if isinstance(item, Block):
            body, otherwise = (
                partial(trace, part, used, control, addresses) for part in (item.body, item.otherwise)
            )
            state = {"for": _for, "while": _while, "if": _if}[item.kind](
                body, otherwise, control >> item.bit & 3, state
            )
            continue
        registers = dict(zip(used, state, strict=True))
        operands = [x.traced() if isinstance(x, Constant) else registers[x] for x in item.operands]
        results = item.step.emit(*([addresses[item.step.memory]] if item.step.memory else []), *operands)
        for register, value in zip(item.results, _tuple(results), strict=False):
            assert type(value) is REGISTERS[register], f"{item.step.name} gave a {type(value).__name__}"
            registers[register] = value
        state = tuple(registers.values())
    return state


@cute.jit
def _for(body, otherwise, turns, state):
    for _ in cutlass.range(turns, unroll=1):
        state = body(state)
    return state


@cute.jit
def _while(body, otherwise, turns, state):
    while turns > 0:
        state = body(state)
        turns -= 1
    return state


@cute.jit
def _if(body, otherwise, turns, state):
    if turns != 0:
        state = body(state)
    else:
        state = otherwise(state)
    return state


def _tuple(result):
    return result if isinstance(result, tuple) else (result,)


def _calls(items):
    for item in items:
        yield from [item] if isinstance(item, Call) else _calls((*item.body, *item.otherwise))


def _listing(items, indent):
    def names(operands):
        return ", ".join(f"r{x}" if isinstance(x, int) else str(x) for x in operands)

    for item in items:
        if isinstance(item, Call):
            step = f"{item.step.name} {item.step.memory or ''}"
            yield f"{indent}{names(item.results) or '_'} = {step}({names(item.operands)})"
            continue
        yield f"{indent}{item.kind} control >> {item.bit} & 3:"
        yield from _listing(item.body, indent + "  ")
        if item.otherwise:
            yield f"{indent}else:"
            yield from _listing(item.otherwise, indent + "  ")
