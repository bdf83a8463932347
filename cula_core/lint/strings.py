"""The strings that an expression may come to, as far as the source shows."""

import ast
import re
from collections.abc import Iterable
from itertools import islice, product

from cula_core.lint.scopes import Scope

# Stands for a part that is computed at run time.
HOLE = "?"

_MOST_STRINGS = 16
_MOST_CHARACTERS = 1 << 16
_PERCENT_FIELD = re.compile(r"%(?:\(\w+\))?[sd]\b")
_FORMAT_FIELD = re.compile(r"(?<!\{)\{\w*\}")


class Strings:
    """Follows literals, f-strings, `+`, `%`, `format`, `join`, conditionals and variables."""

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
                return _some([*self.of(first, scope), *self.of(second, scope)])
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
            self._variables[owner, name] = _some(
                text
                for binding in owner.bindings[name]
                for text in (self.of(*binding) if isinstance(binding, tuple) else [HOLE])
            )
        return self._variables[owner, name]

    def _joined(self, between: str, parts: list[ast.expr], scope: Scope) -> list[str]:
        choices = islice(product(*(self.of(part, scope) for part in parts)), _MOST_STRINGS)
        return _some(between.join(choice)[:_MOST_CHARACTERS] for choice in choices)


def _some(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))[:_MOST_STRINGS]
