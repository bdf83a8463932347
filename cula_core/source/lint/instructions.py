"""From an inline-asm site to the op call that has its form."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from cula_core.binary import opcodes
from cula_core.source.analysis.strings import HOLE
from cula_core.source.lint import ptx
from cula_core.source.lint.forms import TabledForm
from cula_core.source.lint.matching import Match, instruction_forms, slot_of, whole_forms

# The DSL class that each constraint letter usually carries. `n` and `i` are constants of any width.
CARRIED = {"b": "Boolean", "h": "Int16", "r": "Int32", "l": "Int64", "f": "Float32", "d": "Float64"}
DSL_CLASS = re.compile(r"(B?Float|Int|Uint)\d+|Boolean")

# An argument: source text, the number of one of the site's inputs, or a tuple of those.
_Argument = str | int | tuple[str | int, ...]


@dataclass(frozen=True)
class OpCall:
    """A call that replaces a whole site.

    `inputs` gives the DSL class to which an input must be reinterpreted, where the op tells classes apart or
    would refuse the constraint's usual one. `outputs` gives the site's output for each result of the op, whose
    class is `returns`.
    """

    op: str
    arguments: tuple[tuple[str | None, _Argument], ...]
    inputs: Mapping[int, str]
    outputs: tuple[int, ...]
    returns: str | None
    returns_tuple: bool

    @property
    def order(self) -> list[int]:
        """The site's inputs, as the call evaluates them."""
        groups = (value if isinstance(value, tuple) else (value,) for _, value in self.arguments)
        return [each for group in groups for each in group if isinstance(each, int)]

    def source(self, inputs: Sequence[str], classes: str = "") -> str:
        """The call, given the source of each input. `classes` goes before a DSL class, as `cutlass.` does."""

        def spell(argument: _Argument) -> str:
            if isinstance(argument, tuple):
                return f"({', '.join(map(spell, argument))}{',' * (len(argument) == 1)})"
            if isinstance(argument, int):
                return inputs[argument]
            return classes + argument if DSL_CLASS.match(argument) else argument

        listed = (f"{name}={spell(value)}" if name else spell(value) for name, value in self.arguments)
        return f"ops.{self.op}({', '.join(listed)})"


class Constraints(NamedTuple):
    """The letter of each output and input, and for each `$N` that can be read, which input it holds."""

    outputs: list[str]
    inputs: list[str]
    held: dict[str, int]


class Served(NamedTuple):
    """The ops for all of a template's instructions, or else the opcodes that have none.

    `other_effect` lists those whose op exists, but may merge where the site has side effects, or is kept in place
    where it has none. `pure` is whether all of `ops` are.
    """

    ops: tuple[str, ...] = ()
    lacking: tuple[str, ...] = ()
    other_effect: tuple[str, ...] = ()
    pure: bool = False


@lru_cache(4096)
def recognise(template: str, constraints: str, side_effects: bool) -> OpCall | None:
    """The one op call with the instructions, the operand widths and the effect of this site, if there is one."""
    code, letters = ptx.parse(template), read_constraints(constraints)
    if letters is None or HOLE in template or any(each.lead for each in code.statements):
        return None
    if not code.statements:
        return _register_fence(letters) if side_effects else None
    matches = (
        match
        for index in range(len(code.statements))
        for match in whole_forms(code, index)
        if len(match.span) == len(code.statements) and _has_effect(match.form, side_effects)
    )
    ranked = [
        (_rank(match, code, letters, call), call) for match in matches if (call := _call(match, letters))
    ]
    return min(ranked, key=lambda each: each[0])[1] if ranked else None


@lru_cache(4096)
def serve(template: str, side_effects: bool) -> Served:
    """Which ops have the instructions of `template`, beyond its declarations and moves."""
    code = ptx.parse(template)
    chosen: dict[int, TabledForm] = {}
    existing: set[int] = set()
    essential = [index for index, each in enumerate(code.statements) if not code.is_move(each)]
    for index in essential:
        for match in instruction_forms(code, index):
            existing.update(match.span)
            if _has_effect(match.form, side_effects) or match.form.effect == "pure":
                chosen |= {each: match.form for each in match.span if each == index or each not in chosen}
                break

    def named(indices: Iterable[int]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(code.statements[index].opcode for index in indices))

    if lacking := named(index for index in essential if index not in existing):
        return Served(lacking=lacking)
    if other := named(index for index in essential if index not in chosen):
        return Served(other_effect=other)
    forms = [chosen[index] for index in essential]
    return Served(
        tuple(dict.fromkeys(form.op for form in forms)), pure=all(each.effect == "pure" for each in forms)
    )


def read_constraints(constraints: str) -> Constraints | None:
    """What LLVM's constraint string says, or None if it has more than registers, ties and clobbers."""
    items = [item for item in re.sub(r"\s", "", constraints).split(",") if item and item[0] != "~"]
    outputs = [item.lstrip("=&") for item in items if item[0] == "="]
    inputs, held = [], {}
    for index, item in enumerate(items[len(outputs) :]):
        held[f"${len(outputs) + index}"] = index
        if item in map(str, range(len(outputs))):
            held[f"${item}"], item = index, outputs[int(item)]
        inputs.append(item)
    known = set(outputs) <= CARRIED.keys() and set(inputs) <= {*CARRIED, "n", "i"}
    return Constraints(outputs, inputs, held) if known else None


def _has_effect(form: TabledForm, side_effects: bool) -> bool:
    """A plain load may merge, as asm without side effects may. Asm that stores needs them, or it is deleted."""
    is_store = form.effect == "memory" and form.dtype("result") is None
    return side_effects == (form.effect == "effectful" or is_store)


def _register_fence(letters: Constraints) -> OpCall | None:
    """An empty template whose outputs are all tied to its inputs. It has no instruction to look up."""
    outputs = range(len(letters.outputs))
    if set(letters.outputs) not in ({"r"}, {"f"}, {"l"}, {"d"}) or len(letters.inputs) != len(outputs):
        return None
    tied = tuple(letters.held.get(f"${output}", -1) for output in outputs)
    if -1 in tied:
        return None
    dtype = CARRIED[letters.outputs[0]]
    return OpCall("reg_fence", ((None, tied),), dict.fromkeys(tied, dtype), tuple(outputs), dtype, True)


def _call(match: Match, letters: Constraints) -> OpCall | None:
    """The call for `match`, if the site's operands are exactly those of the form."""
    form, bound = match.form, match.bound
    own = [theirs for mine, theirs in bound.items() if mine[0] != "$"]
    if len(set(own)) < len(own) or not all(re.fullmatch(r"[%a-zA-Z_]\w*", each) for each in own):
        return None
    outputs = [bound.get(token, "") for token in _members(form, "result")]
    if sorted(outputs) != sorted(f"${index}" for index in range(len(letters.outputs))):
        return None
    if any(_bits(CARRIED[letter]) != _bits(form.dtype("result")) for letter in letters.outputs):
        return None
    values: dict[str, _Argument] = dict(form.choices)
    values |= {slot_of(mine): str(ptx.number(theirs)) for mine, theirs in bound.items() if mine[:2] == "$="}
    classes: dict[int, str] = {}
    tied = form.facts.get("tied")
    for name, *_ in form.parameters:
        tokens = _members(form, "result" if name == tied else name)
        members = [_operand(form, name, bound.get(token, ""), letters, classes) for token in tokens]
        known = tuple(member for member in members if member is not None)
        if len(known) < len(members):
            return None
        if known:
            values[name] = known if form.count(name) else known[0]
    used = {
        letters.held[token]
        for mine, token in bound.items()
        if token in letters.held and (tied or slot_of(mine) != "result")
    }
    if len(used) < len(letters.inputs):
        return None
    arguments: list[tuple[str | None, _Argument]] = []
    for position, (name, default, positional) in enumerate(form.parameters):
        if (value := values.get(name, default)) != default:
            arguments.append((None if positional and position == len(arguments) else name, value))
    results = tuple(int(output[1:]) for output in outputs)
    return OpCall(
        form.op, tuple(arguments), classes, results, form.dtype("result"), bool(form.count("result"))
    )


def _members(form: TabledForm, slot: str) -> list[str]:
    return [f"${slot}[{index}]" for index in range(form.count(slot) or 1)] if form.dtype(slot) else []


def _operand(
    form: TabledForm, slot: str, token: str, letters: Constraints, classes: dict[int, str]
) -> str | int | None:
    """The input or the constant that `token` is, if it fits `slot`. Notes in `classes` what an input must be."""
    dtype, constant = str(form.dtype(slot)), ptx.number(token)
    is_float, selects = "Float" in dtype, form.selects(slot) and not form.is_untyped(slot)
    if constant is not None:
        if (
            isinstance(constant, float) != is_float
            or math.isnan(constant)
            or (is_float and _bits(dtype) < 32)
        ):
            return None
        if not is_float and not -(1 << _bits(dtype) - 1) <= constant < 1 << _bits(dtype):
            return None
        text = (
            f"float('{constant}')"
            if math.isinf(constant)
            else hex(int(constant))
            if "x" in token
            else str(constant)
        )
        return f"{dtype}({text})" if selects else text
    if (index := letters.held.get(token)) is None:
        return None
    carried = CARRIED.get(letters.inputs[index], "" if is_float else dtype)
    if _bits(carried) != _bits(dtype):
        return None
    if selects or (is_float != ("Float" in carried) and not form.is_untyped(slot)):
        if classes.setdefault(index, dtype) != dtype:
            return None
    return index


def _bits(dtype: str | None) -> int:
    return 1 if dtype == "Boolean" else int(re.sub(r"\D", "", dtype or "") or 0)


def _rank(match: Match, code: ptx.Code, letters: Constraints, call: OpCall) -> tuple[int, ...]:
    """Of the calls that mean the same, the one nearest to the site's own spelling and types, then the shortest."""
    written = opcodes.split(code.statements[match.form.code[1]].opcode)
    results = sum(
        ("Float" in CARRIED[letter]) != ("Float" in str(call.returns)) for letter in letters.outputs
    )
    inputs = sum(CARRIED.get(letters.inputs[index]) != dtype for index, dtype in call.inputs.items())
    retyped = sum(mine != theirs for mine, theirs in zip(match.form.parts.types, written.types, strict=True))
    length = len(call.source([""] * len(letters.inputs)))
    return "also" in match.form.facts, results, retyped, inputs, len(call.arguments), length
