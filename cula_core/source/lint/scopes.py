"""Where a file binds its names. Order is ignored: a name may stand for anything that its scope assigns to it."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field

# An import's dotted name, an assigned expression with the scope that it is read in, or None for anything else.
Binding = str | tuple[ast.expr, "Scope"] | None


@dataclass(eq=False)
class Scope:
    """A module, class, function, lambda or comprehension."""

    name: str = ""
    parent: "Scope | None" = None
    is_class: bool = False
    bindings: dict[str, list[Binding]] = field(default_factory=dict)
    outer: dict[str, "Scope"] = field(default_factory=dict)

    def bind(self, name: str, binding: Binding = None) -> None:
        self.outer.get(name, self).bindings.setdefault(name, []).append(binding)

    def owner(self, name: str) -> "Scope | None":
        """The scope whose variable `name` is when it is read here."""
        scope: Scope | None = self
        while scope and (name not in scope.bindings or (scope.is_class and scope is not self)):
            scope = scope.parent
        return scope

    def child(self, name: str, variables: Iterable[str] = (), is_class: bool = False) -> "Scope":
        full = ".".join(filter(None, (self.name, name)))
        return Scope(full, self, is_class, {variable: [None] for variable in variables})


class Outline:
    """A file's scopes and imports, and the parts of its statements that are not statements themselves."""

    def __init__(self, tree: ast.Module) -> None:
        self.scopes = [Scope()]
        self.imports: list[tuple[ast.alias, str, Scope]] = []
        self.parts: list[tuple[ast.expr | ast.stmt, Scope]] = []
        self._block(tree.body, self.scopes[0])

    def _block(self, statements: list[ast.stmt], scope: Scope) -> None:
        for node in statements:
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    _assign(target, node.value, scope)
                self.parts.append((node, scope))
            elif isinstance(node, ast.Expr):
                self.parts.append((node, scope))
            elif isinstance(node, (ast.AnnAssign, ast.AugAssign)):
                _assign(node.target, node.value, scope)
                self.parts.append((node, scope))
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                self._import(node, scope)
            elif isinstance(node, (ast.Global, ast.Nonlocal)):
                for name in node.names:
                    enclosing = isinstance(node, ast.Nonlocal) and scope.parent and scope.parent.owner(name)
                    scope.outer[name] = enclosing or self.scopes[0]
            elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                scope.bind(node.name)
                variables = () if isinstance(node, ast.ClassDef) else parameters(node.args)
                self.scopes.append(scope.child(node.name, variables, isinstance(node, ast.ClassDef)))
                self._compound(node, scope, self.scopes[-1])
            else:
                self._compound(node, scope, scope)

    def _compound(self, node: ast.AST, scope: Scope, inner: Scope) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                self._block([child], inner)
            elif isinstance(child, ast.expr):
                if isinstance(getattr(child, "ctx", None), ast.Store):
                    _assign(child, None, scope)
                self.parts.append((child, scope))
            else:
                self._compound(child, scope, inner)

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                path = f"{'.' * node.level}{node.module or ''}.{alias.name}"
                scope.bind(alias.asname or alias.name, path)
            else:
                path, root = alias.name, alias.name.partition(".")[0]
                scope.bind(alias.asname or root, path if alias.asname else root)
            self.imports.append((alias, path, scope))


def parameters(arguments: ast.arguments) -> list[str]:
    every = (
        *arguments.posonlyargs,
        *arguments.args,
        arguments.vararg,
        *arguments.kwonlyargs,
        arguments.kwarg,
    )
    return [parameter.arg for parameter in every if parameter]


def _assign(target: ast.expr, value: ast.expr | None, scope: Scope) -> None:
    if isinstance(target, ast.Name):
        scope.bind(target.id, (value, scope) if value else None)
    elif isinstance(target, (ast.Tuple, ast.List)):
        values = value.elts if isinstance(value, (ast.Tuple, ast.List)) else []
        for index, element in enumerate(target.elts):
            _assign(element, values[index] if len(values) == len(target.elts) else None, scope)
