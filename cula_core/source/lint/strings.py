"""The strings that an expression may come to, as far as the source shows."""

import ast
import re
from collections.abc import Iterable
from itertools import islice, product
from math import prod
from string import Formatter

from cula_core.source.lint.ptx import HOLE
from cula_core.source.lint.scopes import Scope

_MOST_STRINGS = 16
_MOST_CHARACTERS = 1 << 16
_PERCENT_FIELD = re.compile(r"%(?:\(\w+\))?[sd]\b")
_FORMAT_FIELD = re.compile(r"(?<!\{)\{\w*\}")


class Strings:
    """Follows literals, f-strings, `+`, `%`, `format`, `join`, conditionals and variables.

    Stored baselines name an asm call by the opcodes in these strings, so their values must not change.
    """

    def __init__(self) -> None:
        self._variables: dict[tuple[Scope, str], list[str]] = {}

    def of(self, node: ast.expr | None, scope: Scope) -> list[str]:
        match node:
            case ast.Constant(value=str() | int() as value):
                return [str(value)]
            case ast.Name(id=name):
                return self._variable(name, scope)
            case ast.JoinedStr(values=parts):
                return self._joined("", parts, scope)
            case ast.FormattedValue(value=inner):
                return self.of(inner, scope)
            case ast.BinOp(op=ast.Add()):
                terms = []
                while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
                    terms.append(node.right)
                    node = node.left
                return self._joined("", [node, *reversed(terms)], scope)
            case ast.BinOp(op=ast.Mod(), left=template):
                return [_PERCENT_FIELD.sub(HOLE, text) for text in self.of(template, scope)]
            case ast.IfExp(body=first, orelse=second):
                return self._some([*self.of(first, scope), *self.of(second, scope)])
            case ast.Call(func=ast.Attribute(attr="format", value=template)):
                return [_FORMAT_FIELD.sub(HOLE, text) for text in self.of(template, scope)]
            case ast.Call(func=ast.Attribute(attr="strip" | "lstrip" | "rstrip", value=inner), args=[]):
                return self.of(inner, scope)
            case ast.Call(func=ast.Attribute(attr="dedent") | ast.Name(id="dedent"), args=[inner]):
                return self.of(inner, scope)
            case ast.Call(
                func=ast.Attribute(attr="join", value=ast.Constant(value=str(between))), args=[items]
            ):
                if isinstance(items, (ast.List, ast.Tuple)):
                    return self._joined(between, items.elts, scope)
                if isinstance(items, (ast.GeneratorExp, ast.ListComp)):
                    return self.of(items.elt, scope)
        return [HOLE]

    def _variable(self, name: str, scope: Scope) -> list[str]:
        owner = scope.owner(name)
        if owner is None:
            return [HOLE]
        if (owner, name) not in self._variables:
            self._variables[owner, name] = [HOLE]  # what it is while it is read from its own definition
            self._variables[owner, name] = self._some(
                text
                for binding in owner.bindings[name]
                for text in (self.of(*binding) if isinstance(binding, tuple) else [HOLE])
            )
        return self._variables[owner, name]

    def _joined(self, between: str, parts: list[ast.expr], scope: Scope) -> list[str]:
        choices = islice(product(*(self.of(part, scope) for part in parts)), _MOST_STRINGS)
        return self._some(between.join(choice)[:_MOST_CHARACTERS] for choice in choices)

    def _some(self, texts: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(texts))[:_MOST_STRINGS]


class FaithfulStrings(Strings):
    """Leaves a hole wherever `Strings` would guess, so that advice rests only on what the source says."""

    def of(self, node: ast.expr | None, scope: Scope) -> list[str]:
        match node:
            case ast.FormattedValue(format_spec=spec, conversion=conversion) if spec or conversion != -1:
                return [HOLE]
            case ast.BinOp(op=ast.Add()):
                texts = super().of(node, scope)
                return [HOLE] if all(re.fullmatch(r"[\d?]+", text) for text in texts) else texts  # a sum
            case ast.BinOp(op=ast.Mod()):
                return [
                    HOLE if text.isdigit() else text.replace("%%", "%") for text in super().of(node, scope)
                ]
            case ast.Call(func=ast.Attribute(attr="format", value=template)):
                return self._some(
                    text for each in self.of(template, scope) for text in self._formatted(each, node, scope)
                )
            case ast.Call(
                func=ast.Attribute(attr="join"), args=[ast.GeneratorExp() | ast.ListComp() as items]
            ):
                variables = (
                    each.id
                    for loop in items.generators
                    for each in ast.walk(loop.target)
                    if isinstance(each, ast.Name)
                )
                texts = self.of(items.elt, scope.child("", variables))
                return [text * 2 if text.rstrip().endswith(";") else HOLE for text in texts]
            case ast.Subscript(value=ast.Dict(values=values)):
                return self._some(text for value in values for text in self.of(value, scope))
        return super().of(node, scope)

    def _formatted(self, template: str, call: ast.Call, scope: Scope) -> list[str]:
        given = {str(index): each for index, each in enumerate(call.args)} | {
            each.arg: each.value for each in call.keywords
        }
        parts: list[ast.expr] = []
        try:
            for text, field, spec, _ in Formatter().parse(template):
                parts.append(ast.Constant(text))
                if field is not None:
                    parts.append(given.get(HOLE if spec else field, ast.Constant(HOLE)))
        except ValueError:
            return [HOLE]
        return self._joined("", parts, scope)

    def _joined(self, between: str, parts: list[ast.expr], scope: Scope) -> list[str]:
        choices = [self.of(part, scope) for part in parts]
        while prod(map(len, choices)) > _MOST_STRINGS:
            widest = max(choices, key=len)
            choices = [[HOLE] if each == widest else each for each in choices]
        texts = map(between.join, product(*choices))
        return self._some(text if len(text) < _MOST_CHARACTERS else HOLE for text in texts)

    def _some(self, texts: Iterable[str]) -> list[str]:
        distinct = list(dict.fromkeys(texts))
        return distinct if len(distinct) <= _MOST_STRINGS else [HOLE]
