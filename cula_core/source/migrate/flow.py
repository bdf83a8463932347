"""What a name stands for at one place in a file.

The linter asks what a name may be. A rewrite must know what it is, so every way to bind a name counts here.
"""

import ast
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MOST_BINDINGS = 256


class Binding(NamedTuple):
    """`origin` is an assigned expression, an import's dotted name, a parameter, or None for anything else."""

    origin: ast.expr | str | ast.arg | None = None
    statement: ast.stmt | None = None


@dataclass(eq=False)
class Scope:
    """The module, or a class, function, lambda or comprehension."""

    node: ast.AST
    parent: "Scope | None" = None
    bindings: dict[str, list[Binding]] = field(default_factory=dict)

    def bind(self, name: str, origin: Any = None, statement: ast.stmt | None = None) -> None:
        self.bindings.setdefault(name, []).append(Binding(origin, statement))

    def owner(self, name: str) -> "Scope | None":
        scope: Scope | None = self
        while scope and (name not in scope.bindings or (scope is not self and scope.is_a(ast.ClassDef))):
            scope = scope.parent
        return scope

    def lookup(self, name: str) -> list[Binding]:
        owner = self.owner(name)
        return owner.bindings[name] if owner else []

    def is_a(self, kind: Any) -> bool:
        return isinstance(self.node, kind)


class Place(NamedTuple):
    """Where a statement is: `block` is the list that holds it, in the statement `parent`."""

    scope: Scope
    block: list[ast.stmt]
    parent: ast.stmt | None


class Flow:
    """Statements are indexed at once, and expressions only when `enter` or `names_on` reaches them."""

    def __init__(self, tree: ast.Module, has_walrus: bool) -> None:
        self.module = Scope(tree)
        self.places: dict[ast.stmt, Place] = {}
        self.imports: list[tuple[ast.Import | ast.ImportFrom, ast.alias, str, str]] = []
        self.parents: dict[ast.AST, ast.AST] = {}
        self.homes: dict[ast.AST, tuple[ast.stmt, Scope]] = {}
        self._names: dict[ast.stmt, list[ast.Name]] = {}
        self._has_walrus = has_walrus
        self._block(tree.body, self.module, None)

    def names_on(self, lines: list[int]) -> Iterator[ast.Name]:
        """The names of every statement that touches one of the sorted `lines`."""
        for statement in self.places if lines else ():
            first = getattr(statement, "decorator_list", None) or [statement]
            index = bisect_left(lines, first[0].lineno)
            if index < len(lines) and lines[index] <= (statement.end_lineno or 0):
                yield from self.enter(statement)

    def enter(self, statement: ast.stmt) -> list[ast.Name]:
        if statement not in self._names:
            names = self._names[statement] = []
            pending: list[tuple[ast.AST, ast.AST, Scope]] = [
                (node, statement, self.places[statement].scope) for node in _own_children(statement)
            ]
            while pending:
                node, parent, scope = pending.pop()
                self.parents[node], self.homes[node] = parent, (statement, scope)
                if isinstance(node, ast.Name):
                    names.append(node)
                    continue
                if isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
                    scope = _inner_scope(node, scope)
                pending += ((child, node, scope) for child in _own_children(node))
        return self._names[statement]

    def scope(self, node: ast.AST) -> Scope:
        return self.homes[node][1]

    def path(self, node: ast.AST) -> str | None:
        """The dotted name of an import, or of an attribute of one."""
        if isinstance(node, ast.Attribute):
            base = self.path(node.value)
            return base and f"{base}.{node.attr}"
        return imported(self.scope(node).lookup(node.id)) if isinstance(node, ast.Name) else None

    def origins(self, name: ast.Name) -> list[Any]:
        """The origins of the bindings that can reach this use."""
        statement, scope = self.homes[name]
        bindings = scope.lookup(name.id)
        if len(bindings) > _MOST_BINDINGS:
            return [None]
        while scope.parent and scope.is_a(_COMPREHENSIONS) and name.id not in scope.bindings:
            scope = scope.parent
        if len(bindings) > 1 and scope is self.places[statement].scope and name.id in scope.bindings:
            bindings = self._reaching(bindings, statement)
        for origin, home in bindings:
            if home and isinstance(origin, (ast.expr, ast.arg)):
                self.enter(home)
        return [binding.origin for binding in bindings]

    def _reaching(self, bindings: list[Binding], use: ast.stmt) -> list[Binding]:
        """The one binding that straight-line code leads back to, or else all."""
        homes = [binding.statement for binding in bindings if binding.statement]
        scope = self.places[use].scope
        if len(homes) < len(bindings) or isinstance(use, ast.While):
            return bindings
        while True:
            _, block, parent = self.places[use]
            before = [i for i, home in enumerate(homes) if _start(block[0]) <= _start(home) < _start(use)]
            if before:
                last = homes[before[-1]]
                return [bindings[before[-1]]] if self.places[last].block is block else bindings
            if parent is None or parent is scope.node:
                return [binding for binding in bindings if isinstance(binding.origin, ast.arg)] or bindings
            inside = (parent.lineno <= home.lineno <= (parent.end_lineno or 0) for home in homes)
            if (not isinstance(parent, ast.If) or parent in homes) and any(inside):
                return bindings
            use = parent

    def _block(self, block: list[ast.stmt], scope: Scope, parent: ast.stmt | None) -> None:
        place = Place(scope, block, parent)
        for node in block:
            self.places[node] = place
            if self._has_walrus:
                for part in (each for child in _own_nodes(node) for each in ast.walk(child)):
                    if isinstance(part, ast.NamedExpr):
                        scope.bind(part.target.id)
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    _bind(target, node.value if len(node.targets) == 1 else None, scope, node)
            elif not isinstance(node, ast.Expr):
                self._statement(node, scope)

    def _statement(self, node: ast.stmt, scope: Scope) -> None:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                path = alias.name if alias.asname else root
                if isinstance(node, ast.ImportFrom):
                    path = f"{'.' * node.level}{node.module or ''}.{alias.name}"
                scope.bind(alias.asname or root, path, node)
                self.imports.append((node, alias, alias.asname or root, path))
        elif isinstance(node, (ast.Global, ast.Nonlocal)):
            outer: Scope | None = scope
            while outer:
                for name in node.names:
                    outer.bind(name)
                outer = outer.parent
        elif isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            scope.bind(node.name, None, node)
            inner = Scope(node, scope)
            for parameter in _parameters(node.args) if isinstance(node, _FUNCTIONS) else ():
                is_packed = parameter in (node.args.vararg, node.args.kwarg)  # type: ignore[union-attr]
                inner.bind(parameter.arg, None if is_packed else parameter, node)
            self._block(node.body, inner, node)
        else:
            self._compound(node, scope, node)

    def _compound(self, node: ast.AST, scope: Scope, statement: ast.stmt) -> None:
        for name, child in ast.iter_fields(node):
            if name in ("name", "rest") and isinstance(child, str):
                scope.bind(child, None, statement)
            elif isinstance(child, list) and child and isinstance(child[0], ast.stmt):
                self._block(child, scope, statement)
            else:
                for part in child if isinstance(child, list) else [child]:
                    if isinstance(getattr(part, "ctx", None), (ast.Store, ast.Del)):
                        _bind(part, None, scope, statement)
                    elif isinstance(part, (ast.withitem, ast.excepthandler, ast.match_case, ast.pattern)):
                        self._compound(part, scope, statement)


def imported(bindings: list[Binding]) -> str | None:
    """The dotted name that all of `bindings` import."""
    origin = bindings[0].origin if bindings else None
    return origin if isinstance(origin, str) and all(each.origin == origin for each in bindings) else None


def _own_nodes(node: ast.AST) -> Iterator[ast.expr]:
    for child in _own_children(node):
        yield from [child] if isinstance(child, ast.expr) else _own_nodes(child)


def outermost(statement: ast.stmt) -> list[ast.expr]:
    """The expressions of a statement that are inside no other, without those of the statements in it."""
    return list(_own_nodes(statement))


def _own_children(node: ast.AST) -> Iterator[ast.AST]:
    skipped = (ast.stmt, ast.expr_context, ast.operator)
    return (child for child in ast.iter_child_nodes(node) if not isinstance(child, skipped))


def _inner_scope(node: Any, outer: Scope) -> Scope:
    scope = Scope(node, outer)
    if isinstance(node, ast.Lambda):
        for parameter in _parameters(node.args):
            scope.bind(parameter.arg)
    for loop in getattr(node, "generators", ()):
        _bind(loop.target, None, scope, None)
    return scope


def _parameters(arguments: ast.arguments) -> list[ast.arg]:
    return [child for child in ast.iter_child_nodes(arguments) if isinstance(child, ast.arg)]


def _bind(target: ast.expr, value: ast.expr | None, scope: Scope, statement: ast.stmt | None) -> None:
    if isinstance(target, ast.Name):
        scope.bind(target.id, value, statement)
    elif isinstance(target, ast.Starred):
        _bind(target.value, None, scope, statement)
    elif isinstance(target, (ast.Tuple, ast.List)):
        for element in target.elts:
            _bind(element, None, scope, statement)


def _start(node: ast.stmt) -> tuple[int, int]:
    return node.lineno, node.col_offset


def is_annotation(flow: Flow, node: ast.AST) -> bool:
    """Whether `node` is an annotation, or is inside one and inside no call."""
    while isinstance(parent := flow.parents[node], ast.expr) and not isinstance(parent, ast.Call):
        node = parent
    return node in (getattr(parent, "annotation", None), getattr(parent, "returns", None))
