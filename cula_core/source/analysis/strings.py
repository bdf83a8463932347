"""The strings and numbers that an expression may come to, as far as the source shows. Nothing is run."""

import ast
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from itertools import count, product
from math import prod
from string import Formatter
from typing import Any

from cula_core.source.analysis.module import Module
from cula_core.source.analysis.scopes import Origin

# Stands for a value, or a part of a string, that is computed at run time.
HOLE = "?"

_MOST_VALUES = 16
_LONGEST = 1 << 16
_DEEPEST = 48
_PERCENT_FIELD = re.compile(r"%(?:%|(?:\(\w+\))?[-+#0 ]*\d*(?:\.\d+)?[a-zA-Z])")


class Strings:
    """Follows literals, f-strings, `+`, `*`, `%`, `format`, `join`, conditionals and variables.

    A value is a string, a number, a bool, None, or a tuple of those for a list display. Nothing is guessed: what the
    source does not show is a `HOLE`.
    """

    def __init__(self, module: Module) -> None:
        self._module = module
        self._known: dict[Origin, list[Any]] = {}
        self._depth = 0

    def texts(self, node: ast.expr | None) -> list[str]:
        """Each text that `node` may have when it is formatted."""
        return _few(map(_text, self.values(node)))

    def constant(self, node: ast.expr | None) -> Any:
        """The value of `node` if the source shows all of it, and otherwise None."""
        value, *others = self.values(node)
        return None if others or HOLE in str(value) else value

    def values(self, node: ast.expr | None) -> list[Any]:
        """Each value that `node` may have."""
        match node:
            case ast.Constant(value=value):
                return [value]
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                return [-number]
            case ast.Name():
                return _few(v for origin in self._module.origins(node) for v in self._assigned(origin))
            case ast.JoinedStr(values=parts):
                return _combined(_concatenated, map(self.texts, parts))
            case ast.FormattedValue(value=inner, conversion=-1, format_spec=None):
                return self.texts(inner)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                if not any(isinstance(item, ast.Starred) for item in items):
                    return _combined(lambda *values: values, map(self.values, items))
            case ast.BinOp(op=ast.Add()):
                return _combined(_sum, map(self.values, _terms(node)))
            case ast.BinOp(op=ast.Mult(), left=left, right=right):
                return _combined(_repeated, map(self.values, (left, right)))
            case ast.BinOp(op=ast.Mod(), left=left, right=right):
                return _combined(_interpolated, map(self.values, (left, right)))
            case ast.IfExp(body=first, orelse=second):
                return _few([*self.values(first), *self.values(second)])
            case ast.Subscript(value=ast.Dict(keys=keys, values=choices)) if None not in keys:
                return _few(value for choice in choices for value in self.values(choice))
            case ast.Call():
                return self._returned(node)
        return [HOLE]

    def _assigned(self, origin: Origin) -> list[Any]:
        """The values that a binding gives. A list may be changed after it is assigned, so it is not known."""
        if origin not in self._known:
            if self._depth > _DEEPEST:
                return [HOLE]
            self._known[origin] = values = [HOLE]  # while it is read from its own definition
            self._depth += 1
            if isinstance(origin, ast.expr):
                values = self.values(origin)
            elif isinstance(origin, ast.AugAssign) and isinstance(origin.op, ast.Add):
                values = _combined(_sum, map(self.values, (origin.target, origin.value)))
            self._depth -= 1
            self._known[origin] = [HOLE if isinstance(value, tuple) else value for value in values]
        return self._known[origin]

    def _returned(self, call: ast.Call) -> list[Any]:
        match call:
            case ast.Call(func=ast.Attribute(attr="format", value=template)):
                return _few(text for each in self.texts(template) for text in self._formatted(each, call))
            case ast.Call(
                func=ast.Attribute(attr="strip" | "lstrip" | "rstrip" as name, value=inner), args=[]
            ):
                return _few(getattr(text, name)() for text in self.texts(inner))
            case ast.Call(func=ast.Attribute(attr="dedent") | ast.Name(id="dedent"), args=[inner]):
                return _few(map(textwrap.dedent, self.texts(inner)))
            case ast.Call(
                func=ast.Attribute(attr="join"), args=[ast.GeneratorExp() | ast.ListComp() as items]
            ):
                # Statements that a loop writes: there may be none or several. The comment marks that as computed.
                texts = self.texts(items.elt)
                if all(text.rstrip().endswith(";") for text in texts):
                    return _few(["/*?*/", *(f"{text}{text}/*?*/" for text in texts)])
            case ast.Call(func=ast.Attribute(attr="join", value=between), args=[items]):
                return _combined(_joined, map(self.values, (between, items)))
        return [HOLE]

    def _formatted(self, template: str, call: ast.Call) -> list[str]:
        given = {each.arg: each.value for each in call.keywords}
        if not any(isinstance(each, ast.Starred) for each in call.args):
            given |= {str(index): each for index, each in enumerate(call.args)}
        parts, numbers = [], count()
        try:
            for text, field, spec, conversion in Formatter().parse(template):
                parts.append([text])
                if field is not None:
                    node = given.get(field or str(next(numbers)))
                    parts.append([HOLE] if spec or conversion else self.texts(node))
        except ValueError:
            return [HOLE]
        return _combined(_concatenated, parts)


def _terms(node: ast.expr) -> list[ast.expr]:
    """The terms of a sum, which can be too long for recursion."""
    terms = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        terms.append(node.right)
        node = node.left
    return [node, *reversed(terms)]


def _combined(combine: Callable[..., Any], operands: Iterable[list[Any]]) -> list[Any]:
    """`combine` of each choice of operands. If there are too many, the operands with most values become holes."""
    choices = list(operands)
    while prod(map(len, choices)) > _MOST_VALUES:
        widest = max(choices, key=len)
        choices = [[HOLE] if each == widest else each for each in choices]
    return _few(combine(*choice) for choice in product(*choices))


def _few(values: Iterable[Any]) -> list[Any]:
    short = (HOLE if isinstance(value, (str, tuple)) and len(value) > _LONGEST else value for value in values)
    distinct = [value for _, value in dict.fromkeys((type(value), value) for value in short)]
    return distinct if 0 < len(distinct) <= _MOST_VALUES else [HOLE]


def _text(value: Any) -> str:
    is_plain = isinstance(value, str) or (isinstance(value, int) and abs(value) < 1 << 128)
    return str(value) if is_plain else HOLE


def _concatenated(*texts: str) -> str:
    return "".join(texts) if sum(map(len, texts)) <= _LONGEST else HOLE


def _sum(*terms: Any) -> Any:
    if all(type(term) is int for term in terms):
        return sum(terms)
    if all(isinstance(term, tuple) for term in terms):
        return tuple(item for term in terms for item in term)
    if all(isinstance(term, str) for term in terms) and set(terms) != {HOLE}:
        return _concatenated(*terms)
    return HOLE


def _repeated(value: Any, times: Any) -> Any:
    if type(times) is not int or value == HOLE:
        return HOLE
    if type(value) is int:
        return value * times if abs(value * times) < 1 << 128 else HOLE
    return value * times if isinstance(value, (str, tuple)) and len(value) * abs(times) <= _LONGEST else HOLE


def _joined(between: Any, items: Any) -> str:
    if not (isinstance(between, str) and isinstance(items, tuple)) or len(between) * len(items) > _LONGEST:
        return HOLE
    return between.join(map(_text, items)) if sum(len(_text(item)) for item in items) <= _LONGEST else HOLE


def _interpolated(template: Any, given: Any) -> str:
    """`template % given`."""
    if not isinstance(template, str):
        return HOLE
    values: Sequence[Any] = given if isinstance(given, tuple) else [given]
    remaining = iter(values)

    def filled(field: re.Match[str]) -> str:
        if field[0] == "%%":
            return "%"
        value = next(remaining, HOLE)
        return _text(value) if field[0] == "%s" or (field[0] == "%d" and type(value) is int) else HOLE

    return _PERCENT_FIELD.sub(filled, template)
