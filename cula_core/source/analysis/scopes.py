"""Scopes, and the bindings of their names."""

import ast
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# What a binding gives its name: an assigned expression, an augmented assignment, a parameter, an import's dotted
# name, or None where the source does not say.
Origin = ast.expr | ast.AugAssign | ast.arg | str | None

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Binding(NamedTuple):
    """`statement` is None where the binding has no place in the order of statements."""

    origin: Origin = None
    statement: ast.stmt | None = None


@dataclass(eq=False)
class Scope:
    """The module, or a class, function, lambda or comprehension. `name` is dotted, as in `Class.method`."""

    node: ast.AST
    parent: "Scope | None" = None
    name: str = ""
    bindings: dict[str, list[Binding]] = field(default_factory=dict)
    # The scopes that own the names which this one declares `global` or `nonlocal`.
    outer: dict[str, "Scope"] = field(default_factory=dict)

    def child(self, node: ast.AST, name: str = "") -> "Scope":
        return Scope(node, self, ".".join(filter(None, (self.name, name))))

    def bind(self, name: str, origin: Origin = None, statement: ast.stmt | None = None) -> None:
        self.outer.get(name, self).bindings.setdefault(name, []).append(Binding(origin, statement))

    def assign(self, target: ast.AST, origin: Origin, statement: ast.stmt | None) -> None:
        """Bind the names in an assignment's target."""
        if isinstance(target, ast.Name):
            self.bind(target.id, origin, statement)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, None, statement)
        elif isinstance(target, (ast.Tuple, ast.List)):
            values = origin.elts if isinstance(origin, (ast.Tuple, ast.List)) else []
            is_paired = len(values) == len(target.elts) and not any(
                isinstance(v, ast.Starred) for v in values
            )
            for index, element in enumerate(target.elts):
                self.assign(element, values[index] if is_paired else None, statement)

    def owner(self, name: str) -> "Scope | None":
        """The scope whose variable `name` is when it is read here."""
        scope: Scope | None = self
        while scope:
            if scope is self or not scope.is_a(ast.ClassDef):
                if name in scope.outer:
                    return scope.outer[name]
                if name in scope.bindings:
                    return scope
            scope = scope.parent
        return None

    def lookup(self, name: str) -> list[Binding]:
        """Every binding of the variable `name`, wherever it stands."""
        owner = self.owner(name)
        return owner.bindings.get(name, []) if owner else []

    def is_a(self, kind: Any) -> bool:
        return isinstance(self.node, kind)


class Place(NamedTuple):
    """Where a statement is: `block` is the list that holds it, in the statement `parent`."""

    scope: Scope
    block: list[ast.stmt]
    parent: ast.stmt | None


def imported(bindings: list[Binding]) -> str | None:
    """The dotted name that all of `bindings` import."""
    origin = bindings[0].origin if bindings else None
    return origin if isinstance(origin, str) and all(each.origin == origin for each in bindings) else None


def parameters(arguments: ast.arguments) -> list[ast.arg]:
    return [child for child in ast.iter_child_nodes(arguments) if isinstance(child, ast.arg)]
