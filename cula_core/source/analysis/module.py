"""One file's statements, scopes and imports, and what a name stands for at one place in it.

Statements are indexed at once. Expressions are indexed only when `enter` or `names_on` reaches them, since
libraries ship many megabytes of generated kernels.
"""

import ast
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cula_core.source.analysis.reaching import Reaching
from cula_core.source.analysis.scopes import (
    COMPREHENSIONS,
    FUNCTIONS,
    Binding,
    Origin,
    Place,
    Scope,
    imported,
    parameters,
)

_MOST_ORIGINS = 256
_LONGEST_ALIAS_CHAIN = 8


class Import(NamedTuple):
    """One imported name. It binds `name` to `path`: `import a.b` binds `a` to `a`, and loads `a.b`."""

    statement: ast.Import | ast.ImportFrom
    alias: ast.alias
    name: str
    path: str

    @property
    def loaded(self) -> str:
        return self.alias.name if isinstance(self.statement, ast.Import) else self.path


def parse(text: str) -> ast.Module:
    """The tree of `text`, without the warnings that are its author's business."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)


class Module:
    """The analysis of the source `text`. Raises what Python's parser raises."""

    def __init__(self, text: str) -> None:
        self.tree = parse(text)
        self.top = Scope(self.tree)
        self.scopes = [self.top]
        self.places: dict[ast.stmt, Place] = {}
        self.imports: list[Import] = []
        self.parents: dict[ast.AST, ast.AST] = {}
        self._homes: dict[ast.AST, tuple[ast.stmt, Scope]] = {}
        self._names: dict[ast.stmt, list[ast.Name]] = {}
        self._reaching: dict[tuple[Scope, str], Reaching] = {}
        self._has_walrus = ":=" in text
        self._block(self.tree.body, self.top, None)

    def close(self) -> None:
        """Break the cycles, which would leave the tree to the much slower garbage collector."""
        for scope in self.scopes:
            scope.bindings.clear()
        self.__dict__.clear()

    def statements_on(self, lines: Sequence[int]) -> Iterator[ast.stmt]:
        """The statements that touch one of the sorted `lines`, each entered."""
        for statement in self.places if lines else ():
            first = getattr(statement, "decorator_list", None) or [statement]
            index = bisect_left(lines, first[0].lineno)
            if index < len(lines) and lines[index] <= (statement.end_lineno or 0):
                self.enter(statement)
                yield statement

    def names_on(self, lines: Sequence[int]) -> Iterator[ast.Name]:
        """The names in the statements that touch one of the sorted `lines`."""
        for statement in self.statements_on(lines):
            yield from self._names[statement]

    def enter(self, statement: ast.stmt) -> list[ast.Name]:
        """Index the expressions of `statement`, without those of the statements in it, and return its names."""
        if statement not in self._names:
            names = self._names[statement] = []
            scope = self.places[statement].scope
            pending: list[tuple[ast.AST, ast.AST, Scope]] = [(n, statement, scope) for n in _parts(statement)]
            outside: dict[ast.AST, Scope] = {}
            while pending:
                node, parent, scope = pending.pop()
                scope = outside.get(node, scope)
                self.parents[node], self._homes[node] = parent, (statement, scope)
                if isinstance(node, ast.Name):
                    names.append(node)
                    continue
                if isinstance(node, (ast.Lambda, *COMPREHENSIONS)):
                    outside[node.args if isinstance(node, ast.Lambda) else node.generators[0].iter] = scope
                    scope = _inner_scope(node, scope)
                pending += ((child, node, scope) for child in _parts(node))
        return self._names[statement]

    def statement(self, node: ast.AST) -> ast.stmt:
        """The innermost statement around an entered node, or an import's alias."""
        return self._homes[node][0]

    def scope(self, node: ast.AST) -> Scope:
        """The scope in which an entered node is evaluated."""
        return self._homes[node][1]

    def enclosing(self, statement: ast.stmt) -> Iterator[tuple[ast.stmt, list[ast.stmt]]]:
        """The statements around `statement`, from the inside out, each with its block that leads there."""
        while (place := self.places[statement]).parent:
            yield place.parent, place.block
            statement = place.parent

    def bindings(self, name: ast.Name) -> list[Binding]:
        """The bindings that can reach this use of a name."""
        statement, scope = self._homes[name]
        bindings, owner = scope.lookup(name.id), scope.owner(name.id)
        while scope.parent and scope.is_a(COMPREHENSIONS) and scope is not owner:
            scope = scope.parent
        if len(bindings) < 2 or scope is not owner or scope is not self.places[statement].scope:
            return bindings
        if (scope, name.id) not in self._reaching:
            self._reaching[scope, name.id] = Reaching(scope, bindings, self.places)
        return self._reaching[scope, name.id].at(statement)

    def origins(self, name: ast.Name) -> list[Origin]:
        """What those bindings give it, each entered. Too many count as one that is unknown."""
        bindings = self.bindings(name)
        return [None] if len(bindings) > _MOST_ORIGINS else list(map(self.origin, bindings))

    def origin(self, binding: Binding) -> Origin:
        """What a binding gives its name, entered."""
        if binding.statement and isinstance(binding.origin, ast.AST):
            self.enter(binding.statement)
        return binding.origin

    def path(self, node: ast.AST, depth: int = 0) -> str | None:
        """The dotted name that `node` is sure to stand for: an import, an alias of one, or an attribute of those."""
        if isinstance(node, ast.Attribute):
            base = self.path(node.value, depth)
            return base and f"{base}.{node.attr}"
        if not isinstance(node, ast.Name):
            return None
        bindings = self.scope(node).lookup(node.id)
        if len(bindings) == 1 and isinstance(bindings[0].origin, (ast.Name, ast.Attribute)):
            self.origin(bindings[0])
            return self.path(bindings[0].origin, depth + 1) if depth < _LONGEST_ALIAS_CHAIN else None
        return imported(bindings)

    def dotted(self, name: ast.Name) -> ast.expr:
        """The whole dotted expression that starts with `name`."""
        node: ast.expr = name
        while isinstance(parent := self.parents[node], ast.Attribute):
            node = parent
        return node

    def is_annotation(self, node: ast.AST) -> bool:
        """Whether `node` is an annotation, or is inside one and inside no call."""
        while isinstance(parent := self.parents[node], ast.expr) and not isinstance(parent, ast.Call):
            node = parent
        return node in (getattr(parent, "annotation", None), getattr(parent, "returns", None))

    def _block(self, block: list[ast.stmt], scope: Scope, parent: ast.stmt | None) -> None:
        place = Place(scope, block, parent)
        for node in block:
            self.places[node] = place
            if self._has_walrus:
                for part in (each for child in expressions(node) for each in ast.walk(child)):
                    if isinstance(part, ast.NamedExpr):
                        scope.bind(part.target.id)
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    scope.assign(target, node.value, node)
            elif not isinstance(node, ast.Expr):
                self._statement(node, scope)

    def _statement(self, node: ast.stmt, scope: Scope) -> None:
        if isinstance(node, ast.AugAssign):
            scope.assign(node.target, node, node)
        elif isinstance(node, ast.AnnAssign):
            scope.assign(node.target, node.value, node if node.value else None)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            self._import(node, scope)
        elif isinstance(node, (ast.Global, ast.Nonlocal)):
            for name in node.names:
                scope.outer[name] = self.top if isinstance(node, ast.Global) else self._closure(scope, name)
        elif isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            scope.bind(node.name, None, node)
            self.scopes.append(inner := scope.child(node, node.name))
            if not isinstance(node, ast.ClassDef):
                for parameter in parameters(node.args):
                    is_packed = parameter in (node.args.vararg, node.args.kwarg)
                    inner.bind(parameter.arg, None if is_packed else parameter, node)
            self._block(node.body, inner, node)
        else:
            self._compound(node, scope, node)

    def _closure(self, scope: Scope, name: str) -> Scope:
        """The function that owns a `nonlocal` name. It may bind the name only further down."""
        outer = scope.parent or self.top
        owner = outer.owner(name)
        return owner if owner and owner.is_a(FUNCTIONS) else outer

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        for alias in node.names:
            root = alias.name.partition(".")[0]
            path = alias.name if alias.asname else root
            if isinstance(node, ast.ImportFrom):
                path = f"{'.' * node.level}{node.module or ''}.{alias.name}"
            scope.bind(alias.asname or root, path, node)
            self.imports.append(Import(node, alias, alias.asname or root, path))
            self._homes[alias] = (node, scope)

    def _compound(self, node: ast.AST, scope: Scope, statement: ast.stmt) -> None:
        for name, child in ast.iter_fields(node):
            if name in ("name", "rest") and isinstance(child, str):
                scope.bind(child, None, statement)
            elif isinstance(child, list) and child and isinstance(child[0], ast.stmt):
                self._block(child, scope, statement)
            else:
                for part in child if isinstance(child, list) else [child]:
                    if isinstance(getattr(part, "ctx", None), (ast.Store, ast.Del)):
                        scope.assign(part, None, statement)
                    elif isinstance(part, (ast.withitem, ast.excepthandler, ast.match_case, ast.pattern)):
                        self._compound(part, scope, statement)


def expressions(node: ast.AST) -> Iterator[ast.expr]:
    """The expressions in `node` that are inside no other, without those of the statements in it."""
    for child in _parts(node):
        yield from [child] if isinstance(child, ast.expr) else expressions(child)


def root_of(dotted: Any) -> ast.Name:
    """The first name of a dotted expression."""
    return dotted if isinstance(dotted, ast.Name) else root_of(dotted.value)


def argument(call: ast.Call, position: int | None, keyword: str) -> ast.expr | None:
    """The argument of `call` at a position, or else under a keyword."""
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((each.value for each in call.keywords if each.arg == keyword), None)


def _parts(node: ast.AST) -> Iterator[ast.AST]:
    skipped = (ast.stmt, ast.expr_context, ast.operator)
    return (child for child in ast.iter_child_nodes(node) if not isinstance(child, skipped))


def _inner_scope(node: Any, outer: Scope) -> Scope:
    scope = outer.child(node)
    for parameter in parameters(node.args) if isinstance(node, ast.Lambda) else ():
        scope.bind(parameter.arg)
    for loop in getattr(node, "generators", ()):
        scope.assign(loop.target, None, None)
    return scope
