"""The ops' instruction forms, without CuTeDSL: `python -m tools.lint_forms` derives forms.json from the specs.

The specs have tens of thousands of forms, so the table is factored. A form is a set of facts:

    .v4          a modifier            place0=global   a state space or layout     type0=b32    a type
    0=[ $ptr ]   an operand's text     $ptr=Int64      a slot's class              #result=4    a group's size
    !lut=0:256:1 its allowed values    ~values         it takes any 32-bit word    also         a second spelling
    name=ld      effect=memory         before=...      after=...                   tied=values

For each op, `choices` gives the facts that each value of a parameter brings. A row gives further facts, and the
values that go with them; a parameter that it leaves out may have any value. `$=lut` is a modifier's own number.
`1+=` continues an operand's text. `selecting` lists the operands that come in more than one class.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import product
from pathlib import Path
from typing import Any

from cula_core.binary import opcodes
from cula_core.source.lint import ptx

TABLE = Path(__file__).with_name("forms.json")


@dataclass(frozen=True, eq=False)
class TabledForm:
    """One form of an op. `choices` has each modifier's value as source, and a label for each operand's kind."""

    op: str
    choices: Mapping[str, str]
    facts: Mapping[str, str]

    @property
    def parameters(self) -> list[list[Any]]:
        """The name of each, its default as source if it has one, and whether it may be positional."""
        return list(_table()[self.op]["parameters"])

    @property
    def effect(self) -> str:
        return self.facts["effect"]

    @cached_property
    def parts(self) -> opcodes.Opcode:
        """The main instruction's opcode."""
        modifiers = frozenset(fact[1:] for fact in self.facts if fact.startswith("."))
        return opcodes.Opcode(self.facts["name"], modifiers, self._series("place"), self._series("type"))

    @cached_property
    def code(self) -> tuple[ptx.Code, int]:
        """The whole form, with each group's members as `$name[i]`, and where its main instruction stands."""
        name, modifiers, places, types = self.parts
        operands = (f"{text} {self.facts.get(f'{i}+', '')}" for i, text in enumerate(self._series("")))
        main = f"{'.'.join([name, *sorted(modifiers), *places, *types])} {', '.join(operands)};"
        before = self.facts.get("before", "")
        whole = ptx.parse(f"{before} {main} {self.facts.get('after', '')}")
        statements = [
            each._replace(operands=tuple(map(self._members, each.operands))) for each in whole.statements
        ]
        return ptx.Code(tuple(statements), whole.declared), len(ptx.parse(before).statements)

    def dtype(self, slot: str) -> str | None:
        """The name of the DSL class of an operand or of `result`."""
        return self.facts.get(f"${slot}")

    def count(self, slot: str) -> int | None:
        """How many registers a group has."""
        return int(self.facts.get(f"#{slot}", 0)) or None

    def is_untyped(self, slot: str) -> bool:
        return f"~{slot}" in self.facts

    def selects(self, slot: str) -> bool:
        """Whether another class of this operand may give another instruction."""
        return slot in _table()[self.op]["selecting"]

    def allows(self, name: str, constant: int) -> bool:
        allowed = self.facts.get(f"!{name}", "")
        if ":" in allowed:
            return constant in range(*map(int, allowed.split(":")))
        return not allowed or str(constant) in allowed.split()

    def _series(self, prefix: str) -> tuple[str, ...]:
        return tuple(self.facts[key] for index in range(16) if (key := f"{prefix}{index}") in self.facts)

    def _members(self, operand: tuple[str, ...]) -> tuple[str, ...]:
        tokens: list[str] = []
        for token in operand:
            if token[0] != "$" or token[1] == "=" or token.endswith("]"):
                tokens.append(token)
            else:
                members = [f"{token}[{index}]" for index in range(self.count(token[1:]) or 1)]
                tokens += ["{", *members, "}"] if len(members) > 1 else members
        return tuple(tokens)


@lru_cache(4096)
def forms_of(opcode: str) -> tuple[TabledForm, ...]:
    """The forms whose main instruction means the same as `opcode`."""
    parts = opcodes.split(opcode)
    wanted = opcodes.meaning(parts)
    permitted = {f".{modifier}" for modifier in parts.modifiers | opcodes.defaults(parts)}
    permitted |= {f"place{i}={each}{end}" for i, each in enumerate(wanted.places) for end in ("", "::cta")}
    for index, written in enumerate(parts.types):
        permitted |= {f"type{index}={start}{written[1:]}" for start in (written[0], *"bsuf")}

    def fits(facts: Sequence[str]) -> bool:
        """False if a form with these facts cannot be one of those wanted."""
        return all(fact in permitted for fact in facts if fact.startswith((".", "place", "type")))

    rows = [row for row in _rows().get(wanted.name, ()) if fits(row[1])]
    return tuple(
        form for row in rows for form in _expand(*row, fits) if opcodes.meaning(form.parts) == wanted
    )


def choices_of(op: str, parameter: str) -> list[str] | None:
    """The values of an op's modifier, each as source, or None if it is no modifier with a few values."""
    values = _table()[op]["choices"].get(parameter)
    return values and list(values)


def parameters_of(op: str) -> dict[str, str | None]:
    """An op's parameters in order, each with its default as source if it has one."""
    return {name: default for name, default, _ in _table()[op]["parameters"]}


@cache
def vocabulary(name: str) -> list[str]:
    """Every modifier, place and type that some form of the instruction `name` has."""
    facts = {fact for _, own, _ in _rows().get(name, ()) for fact in own}
    for op in {op for op, _, _ in _rows().get(name, ())}:
        facts.update(f for values in _table()[op]["choices"].values() for own in values.values() for f in own)
    words = {fact.removeprefix(".") for fact in facts if fact.startswith(".")}
    return sorted(words | {fact.partition("=")[2] for fact in facts if fact.startswith(("place", "type"))})


def _expand(
    op: str, facts: list[str], values: dict[str, list[str]], fits: Callable[[Sequence[str]], bool]
) -> Iterator[TabledForm]:
    choices = _table()[op]["choices"]
    fitting = [
        [value for value in values.get(name, own) if fits(own[value])] for name, own in choices.items()
    ]
    for chosen in product(*fitting):
        named = dict(zip(choices, chosen, strict=True))
        every = (*facts, *(fact for name, value in named.items() for fact in choices[name][value]))
        yield TabledForm(op, named, dict(fact.partition("=")[::2] for fact in every))


@cache
def _table() -> dict[str, Any]:
    return dict(json.loads(TABLE.read_bytes()))


@cache
def _rows() -> dict[str, list[tuple[str, list[str], dict[str, list[str]]]]]:
    """The rows of every op, by the name of their instruction."""
    rows = defaultdict(list)
    for op, entry in _table().items():
        for own, values in entry["rows"]:
            facts = [*entry["always"], *own]
            name = next(fact for fact in facts if fact.startswith("name=")).removeprefix("name=")
            rows[name].append((op, facts, {key: listed.split("|") for key, listed in values.items()}))
    return rows
