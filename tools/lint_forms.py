"""Derive cula_core/source/lint/forms.json from the ops' specs: `python -m tools.lint_forms`.

Each spec is called with every choice of its modifiers, and of the operand kinds that change its form.
cula_core/source/lint/forms.py describes the table.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from math import prod
from typing import Any, get_args

import cutlass

from cula_core import ops
from cula_core.binary import opcodes
from cula_core.errors import ArgumentError
from cula_core.source.lint import ptx
from cula_core.source.lint.forms import TABLE
from cula_core.spec import Form, Op, Slot
from cula_core.spec.op import choices
from cula_core.spec.operands import spell

_NAMES = "Int32 Uint32 Float32 Int64 Uint64 Float64 Int16 Uint16 Float16 BFloat16 Int8 Uint8 Boolean"
DTYPES = tuple(getattr(cutlass, name) for name in _NAMES.split())
COUNTS = (1, 2, 3, 4, 5, 8, 16, 32, 64, 128)
# The values that are tried for a modifier that takes any integer.
NUMBERS = range(257)
MOST_TRIED = 100_000

_Facts = frozenset[str]
_Values = tuple[str, ...]
_Row = tuple[_Facts, tuple[_Values, ...]]


class Number(int):
    """The value of a modifier that takes any integer. In a form's PTX it shows as `$=name`."""

    name: str

    def __format__(self, _: str) -> str:
        return f"$={self.name}"

    def __str__(self) -> str:
        return format(self)


def calls(op: Op[...]) -> Iterator[tuple[dict[str, Any], Form]]:
    """The arguments of each call that `op` accepts, with kinds for operands, and its form."""
    samples = [op.request(sample).arguments for sample in op.samples]
    options = {name: _options(op, name, samples) for name in op.signature.parameters}
    # Where the choices are too many to try, the last switches start off, and are added to the calls that work.
    switches = {}
    for name, parameter in reversed(list(op.signature.parameters.items())):
        if prod(map(len, options.values())) > MOST_TRIED and parameter.default in (None, False):
            switches[name], options[name] = options[name], [parameter.default]
    tried = (dict(zip(options, values, strict=True)) for values in product(*options.values()))
    found = list(_working(op, tried))
    for name, values in switches.items():
        others = [value for value in values if value not in options[name]]
        found += list(_working(op, (arguments | {name: value} for arguments, _ in found for value in others)))
    yield from found
    # Any PTX will do for a composite form, so only the samples' own are worth knowing.
    for arguments in samples:
        if (form := op.spec(**arguments)).composite and form.ptx:
            yield arguments, form


def text() -> str:
    """The table, with a line for each row."""
    entries = []
    for op in ops.CATALOGUE:
        entry = _entry(op)
        if rows := ",\n".join(map(_json, entry.pop("rows"))):
            entries.append(f'"{op.name}":{_json(entry)[:-1]},"rows":[\n{rows}]}}')
    return "{\n" + ",\n".join(sorted(entries)) + "\n}\n"


def _working(op: Op[...], tried: Iterable[dict[str, Any]]) -> Iterator[tuple[dict[str, Any], Form]]:
    for arguments in tried:
        form = _form(op, arguments)
        if form and not form.composite and (exact := _accepted(op, arguments, form)) is not None:
            yield exact, form


def _options(op: Op[...], name: str, samples: list[dict[str, Any]]) -> Sequence[Any]:
    seen, hint = list(dict.fromkeys(sample[name] for sample in samples)), op.hints.get(name)
    if name in op.operands:
        return _kinds(op, name, seen, samples)
    if listed := choices(hint):
        return listed
    kinds = set(get_args(hint) or (hint,))
    absent = [None] * (type(None) in kinds)
    if type in kinds:
        return [*absent, *DTYPES]
    if kinds - {type(None)} == {int}:
        numbers = [Number(value) for value in seen if value is not None]
        for number in numbers:
            number.name = name
        # A number in the opcode, such as a shape's, makes another instruction of each value.
        forms = (_form(op, samples[0] | {name: number}) for number in numbers)
        return [*absent, *(NUMBERS if any(each and "$=" in each.instruction for each in forms) else numbers)]
    return list(dict.fromkeys([op.signature.parameters[name].default] * bool(absent) + seen))


def _kinds(op: Op[...], name: str, seen: list[Any], samples: list[dict[str, Any]]) -> list[Any]:
    """One kind of operand for each effect that a kind has on the samples' forms."""
    kinds = list(seen)
    if any(kind is not None and not isinstance(kind, tuple) for kind in seen):
        kinds += DTYPES
    if any(isinstance(kind, tuple) for kind in seen):
        kinds += [(dtype,) * count for dtype in DTYPES for count in COUNTS]
    distinct: dict[str, Any] = {}
    for kind in filter(None, kinds):
        forms = [_form(op, sample | {name: kind}) for sample in samples]
        if any(forms):
            distinct.setdefault(
                repr([form and (form.ptx, form.operands, form.result) for form in forms]), kind
            )
    return [None] * (op.signature.parameters[name].default is None) + list(distinct.values())


def _form(op: Op[...], arguments: Mapping[str, Any]) -> Form | None:
    try:
        return op.spec(**arguments)
    except ArgumentError:
        return None


def _accepted(op: Op[...], arguments: dict[str, Any], form: Form) -> dict[str, Any] | None:
    """`arguments` with the operands that the slots of `form` ask for, if the call then still gets that form."""
    if any((arguments[name] is None) == (name in form.operands) for name in op.operands):
        return None
    exact = arguments | {name: _kind(slot, name in op.groups) for name, slot in form.operands.items()}
    return exact if exact == arguments or _form(op, exact) == form else None


def _kind(slot: Slot, is_group: bool) -> Any:
    return (slot.dtype,) * (slot.count or 1) if slot.count or is_group else slot.dtype


def _facts(form: Form, instruction: str) -> set[str]:
    main, _, rest = instruction.partition(";")
    opcode, _, operands = main.partition(" ")
    name, modifiers, places, types = opcodes.split(opcode)
    facts = {f"name={name}", f"effect={form.effect}", *(f".{modifier}" for modifier in modifiers)}
    for prefix, series in {"place": places, "type": types}.items():
        facts.update(f"{prefix}{index}={each}" for index, each in enumerate(series))
    facts.update(_operand_facts(operands))
    around = {"before": form.before, "after": f"{rest} {form.after}".strip(), "tied": form.tied}
    facts.update(f"{key}={value}" for key, value in around.items() if value)
    for key, slot in {**form.operands, "result": form.result}.items():
        if slot is not None:
            facts.add(f"${key}={slot.dtype.__name__}")
            facts.update([f"#{key}={slot.count}"] * bool(slot.count), [f"~{key}"] * slot.untyped)
            facts.update([f"!{key}={_span(slot.allowed)}"] if slot.allowed else ())
    return facts


@cache
def _operand_facts(operands: str) -> list[str]:
    """An operand with several terms makes two facts, because two modifiers may each give a term."""
    facts: list[str] = []
    for index, tokens in enumerate(ptx.operands_of(operands)):
        parts = [tokens[:2], tokens[2:]] if len(tokens) > 3 else [tokens]
        facts += (f"{index}{'+' * place}={' '.join(part)}" for place, part in enumerate(parts))
    return facts


def _span(numbers: Sequence[int]) -> str:
    run = range(numbers[0], numbers[-1] + 1, numbers[1] - numbers[0] if len(numbers) > 1 else 1)
    if isinstance(numbers, range) or list(run) == list(numbers):
        return f"{run.start}:{run.stop}:{run.step}"
    return " ".join(map(str, numbers))


def _label(value: Any) -> str:
    if isinstance(value, Number):
        return "number"
    return json.dumps(value) if isinstance(value, str) else spell(value)


def _described(op: Op[...]) -> dict[_Values, _Facts]:
    """The facts of each form, by the label of each argument and then the number of the spelling."""
    described, found = {}, list(calls(op))
    spelt = (
        {opcodes.split(form.instruction) for _, form in found}
        if any(form.also for _, form in found)
        else set()
    )
    for arguments, form in found:
        numbers = set()
        for name, value in arguments.items():
            if isinstance(value, Number):
                allowed = [number for number in NUMBERS if _form(op, arguments | {name: number})]
                numbers.add(f"!{name}={_span(allowed)}")
        # A second spelling that is another form's own belongs to that form.
        also = [
            each
            for each in form.also
            if each.startswith(f"{form.instruction} ") or opcodes.split(each.split()[0]) not in spelt
        ]
        for index, instruction in enumerate((form.ptx, *also)):
            facts = _facts(form, instruction).union(numbers, ["also"] * bool(index))
            described[(*map(_label, arguments.values()), str(index))] = frozenset(facts)
    return described


def _entry(op: Op[...]) -> dict[str, Any]:
    described = _described(op)
    labels = zip(*described, strict=True)
    columns = dict(zip([*op.signature.parameters, "spelling"], labels, strict=False))
    selecting = [
        name
        for name in op.operands
        if len({each.split()[0] for each in columns.get(name, ())} - {"None"}) > 1
    ]
    # The reader needs every modifier's value. An operand that never varies, or only with another, tells it nothing.
    for name, column in reversed(list(columns.items())):
        if name in (*op.operands, "spelling") and (
            len(set(column)) == 1 or [*columns.values()].count(column) > 1
        ):
            del columns[name]
    forms = list(described.values())
    always = _common(forms)
    brought = {name: _brought(column, forms, always) for name, column in columns.items()}
    rows: list[_Row] = []
    for index, facts in enumerate(forms):
        values = {name: column[index] for name, column in columns.items()}
        own = facts.difference(always, *(brought[name][value] for name, value in values.items()))
        rows.append((own, tuple((value,) for value in values.values())))
    for index in reversed(range(len(columns))):
        rows = _merged(rows, index)
    return {
        "parameters": [
            [
                name,
                None if each.default is each.empty else _label(each.default),
                each.kind != each.KEYWORD_ONLY,
            ]
            for name, each in op.signature.parameters.items()
        ],
        "selecting": selecting,
        "always": sorted(always),
        "choices": {
            name: {value: sorted(facts) for value, facts in own.items()} for name, own in brought.items()
        },
        "rows": [
            [
                sorted(facts),
                {
                    name: "|".join(own)
                    for name, own in zip(columns, chosen, strict=True)
                    if len(own) < len(brought[name])
                },
            ]
            for facts, chosen in rows
        ],
    }


def _brought(column: _Values, forms: list[_Facts], always: _Facts) -> dict[str, _Facts]:
    """For each value of a parameter, the facts of all the forms that have it."""
    groups = defaultdict(list)
    for value, facts in zip(column, forms, strict=True):
        groups[value].append(facts)
    # The reader finds rows by the instruction's name, so that stays in the row.
    return {
        value: frozenset(fact for fact in _common(group) - always if not fact.startswith("name="))
        for value, group in groups.items()
    }


def _merged(rows: list[_Row], index: int) -> list[_Row]:
    """`rows`, with one in place of those that differ only in the parameter at `index`."""
    groups: dict[Any, list[str]] = defaultdict(list)
    for facts, values in rows:
        groups[facts, values[:index], values[index + 1 :]] += values[index]
    return [(facts, (*before, tuple(own), *after)) for (facts, before, after), own in groups.items()]


def _common(sets: Iterable[_Facts]) -> _Facts:
    every = list(sets)
    return frozenset.intersection(*every) if every else frozenset()


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":")).replace('\\"', "'")


if __name__ == "__main__":
    TABLE.write_text(text())
