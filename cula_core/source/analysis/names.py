"""The dotted names that an expression may stand for, through aliases, `getattr` and imports by string.

A search wants all of them. A rewrite wants the one that is certain, which is `Module.path`.
"""

import ast
from collections.abc import Callable, Iterable

from cula_core.source.analysis.module import Module, argument
from cula_core.source.analysis.scopes import Scope
from cula_core.source.analysis.strings import Strings

# The functions that take a dotted name as a string, with the keyword of that argument.
IMPORTERS = {
    "builtins.__import__": "name",
    "importlib.__import__": "name",
    "importlib.import_module": "name",
    "importlib.util.find_spec": "name",
    "pkgutil.resolve_name": "name",
    "pytest.importorskip": "modname",
    "sys.modules.get": "key",
    "unittest.mock.patch": "target",
}
_BUILTINS = ("__import__", "getattr", "vars")
_MOST_PATHS = 32


class Names:
    """`exports(module, name)` says whether `from module import *` brings a name."""

    def __init__(self, module: Module, strings: Strings, exports: Callable[[str, str], bool]) -> None:
        self._module, self._strings, self._exports = module, strings, exports
        self.starred = [each.path.removesuffix(".*") for each in module.imports if each.name == "*"]
        self._variables: dict[tuple[Scope, str], list[str]] = {}

    def of(self, node: ast.expr) -> list[str]:
        """Each dotted name that an entered expression may stand for."""
        match node:
            case ast.Name(id=name):
                return self.variable(name, self._module.scope(node))
            case ast.Attribute(value=owner, attr=member):
                return [f"{base}.{member}" for base in self.of(owner)]
            case ast.Call(func=function) if node.args or node.keywords:
                return _few(path for each in self.of(function) for path in self._returned(node, each))
            case ast.Subscript(value=mapping, slice=key):
                return _few(path for each in self.of(mapping) for path in self._item(each, key))
            case ast.IfExp(body=first, orelse=second):
                return _few([*self.of(first), *self.of(second)])
            case ast.BoolOp(values=values):
                return _few(path for value in values for path in self.of(value))
            case ast.NamedExpr(value=value):
                return self.of(value)
        return []

    def variable(self, name: str, scope: Scope) -> list[str]:
        """What any binding of a variable may make it."""
        owner = scope.owner(name)
        if owner is None:
            starred = [f"{module}.{name}" for module in self.starred if self._exports(module, name)]
            return [f"builtins.{name}"] if name in _BUILTINS else starred
        if (owner, name) not in self._variables:
            bindings = owner.bindings.get(name, [])
            # While its assignments are read, as in `ir = ir.something`, a name stands for its imports.
            self._variables[owner, name] = _few(b.origin for b in bindings if isinstance(b.origin, str))
            assigned: list[str] = []
            for binding in bindings:
                if isinstance(binding.origin, ast.expr) and self._may_be_dotted(binding.origin):
                    self._module.origin(binding)
                    assigned += self.of(binding.origin)
            self._variables[owner, name] = _few([*self._variables[owner, name], *assigned])
        return self._variables[owner, name]

    def imported(self, call: ast.Call, function: str) -> list[str]:
        """What a call of one of the `IMPORTERS` may load."""
        paths = self._strings.texts(argument(call, 0, IMPORTERS[function]))
        if function.endswith("__import__"):
            members = getattr(argument(call, 3, "fromlist"), "elts", ())
            paths = [*paths, *(f"{paths[0]}.{self._strings.texts(member)[0]}" for member in members)]
        elif paths[0].startswith("."):
            package = self._strings.texts(argument(call, 1, "package"))[0].split(".")
            rest = paths[0].lstrip(".")
            paths = [".".join([*package[: len(package) + 1 - (len(paths[0]) - len(rest))], rest])]
        return [path.replace(":", ".") for path in paths]

    def _may_be_dotted(self, node: ast.expr) -> bool:
        """False for most assigned expressions, without the cost of entering them."""
        while isinstance(node, (ast.Attribute, ast.Subscript)):
            node = node.value
        if isinstance(node, ast.Call):
            function = node.func
            name = function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")
            return isinstance(function, ast.Name) or any(each.endswith(f".{name}") for each in IMPORTERS)
        return isinstance(node, (ast.Name, ast.IfExp, ast.BoolOp, ast.NamedExpr))

    def _returned(self, call: ast.Call, function: str) -> list[str]:
        if function.endswith(".__import__"):
            path = self._strings.texts(argument(call, 0, "name"))[0]
            return [path if argument(call, 3, "fromlist") else path.partition(".")[0]]
        if function in IMPORTERS:
            return self.imported(call, function)
        if function == "builtins.getattr" and len(call.args) > 1:
            return [p for base in self.of(call.args[0]) for p in self._item(f"{base}.__dict__", call.args[1])]
        if function == "builtins.vars" and call.args:
            return [f"{base}.__dict__" for base in self.of(call.args[0])]
        return []

    def _item(self, mapping: str, key: ast.expr) -> list[str]:
        if mapping == "sys.modules":
            return self._strings.texts(key)
        if mapping.endswith(".__dict__"):
            return [mapping.removesuffix("__dict__") + name for name in self._strings.texts(key)]
        return []


def _few(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(paths))[:_MOST_PATHS]
