"""What the source shows of a computed string or number. Nothing is run."""

import ast
from itertools import product
from typing import Any

from cula_core.source.migrate.flow import Flow

# Stands for a part of a template that is computed at run time.
HOLE = "?"

_MOST_TEXTS = 64
_MOST_ITEMS = 1 << 16
_DEEPEST = 8


def constant(flow: Flow, node: ast.expr | None, depth: int = 0) -> Any:
    """The value of literals under `+`, `*`, `join` and variables that are assigned once; otherwise None."""

    def of(inner: ast.expr) -> Any:
        return constant(flow, inner, depth)

    match node:
        case ast.Constant(value=value):
            return value
        case ast.JoinedStr(values=parts) if all(isinstance(part, ast.Constant) for part in parts):
            return "".join(map(of, parts))
        case ast.Name() if depth < _DEEPEST:
            origins = flow.origins(node)
            value = constant(flow, origins[0], depth + 1) if len(origins) == 1 else None
            return None if isinstance(value, list) else value  # a list may have been appended to
        case ast.List(elts=items):
            values = list(map(of, items))
            return values if all(isinstance(value, str) for value in values) else None
        case ast.BinOp(op=ast.Add(), left=left, right=right):
            a, b = of(left), of(right)
            if type(a) is type(b) and (
                isinstance(a, int) or (isinstance(a, (str, list)) and len(a) < _MOST_ITEMS)
            ):
                return a + b
        case ast.BinOp(op=ast.Mult(), left=left, right=right):
            a, b = of(left), of(right)
            if isinstance(a, (str, list)) and isinstance(b, int) and len(a) * b < _MOST_ITEMS:
                return a * b
        case ast.Call(func=ast.Attribute(attr="join", value=between), args=[items], keywords=[]):
            a, b = of(between), of(items)
            if isinstance(a, str) and isinstance(b, list) and len(a) * len(b) < _MOST_ITEMS:
                return a.join(b)
    return None


def outlines(flow: Flow, node: Any, depth: int = 0) -> list[str]:
    """Each text that a template may have, with a `HOLE` for what is computed. A loop runs once or not at all."""

    def joined(parts: list[ast.expr], between: str = "") -> list[str]:
        texts = outlines(flow, parts[0], depth) if parts else [""]
        for part in parts[1:]:
            texts = _few([between.join(pair) for pair in product(texts, outlines(flow, part, depth))])
        return texts

    match node:
        case ast.Constant(value=str() as text):
            return [text]
        case ast.JoinedStr(values=parts):
            return joined(parts)
        case ast.FormattedValue(value=inner, conversion=-1, format_spec=None):
            return outlines(flow, inner, depth)
        case ast.BinOp(op=ast.Add()):
            terms: list[ast.expr] = []
            while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
                node, terms = node.left, [node.right, *terms]
            return joined([node, *terms])
        case ast.IfExp(body=first, orelse=second):
            return _few([*outlines(flow, first, depth), *outlines(flow, second, depth)])
        case ast.Name() if depth < _DEEPEST and (origins := flow.origins(node)):
            return _few([text for origin in origins for text in outlines(flow, origin, depth + 1)])
        case ast.Call(func=ast.Attribute(attr="join", value=ast.Constant(value=str(between))), args=[items]):
            if isinstance(items, (ast.List, ast.Tuple)):
                return joined(items.elts, between)
            if isinstance(items, (ast.GeneratorExp, ast.ListComp)):
                return _few(["", *outlines(flow, items.elt, depth)])
    return [HOLE]


def _few(texts: list[str]) -> list[str]:
    distinct = list(dict.fromkeys(texts))
    return distinct if len(distinct) <= _MOST_TEXTS and sum(map(len, distinct)) < 1 << 22 else [HOLE]
