"""The dotted name that an expression stands for, through aliases, `getattr` and imports by string."""

import ast
from collections.abc import Iterable

from cula_core.source.lint.bindings import INLINE_ASM, ops_of
from cula_core.source.lint.private import DIALECTS, private
from cula_core.source.lint.scopes import Outline, Scope
from cula_core.source.lint.strings import Strings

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


def argument(call: ast.Call, position: int | None, keyword: str) -> ast.expr | None:
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((each.value for each in call.keywords if each.arg == keyword), None)


class Names:
    """Resolves the expressions of one file. Of several possible meanings, a private one wins."""

    def __init__(self, outline: Outline) -> None:
        self.strings = Strings()
        self.starred = [path.removesuffix(".*") for _, path, _ in outline.imports if path.endswith(".*")]
        self._variables: dict[tuple[Scope, str], str | None] = {}

    def of(self, node: ast.expr, scope: Scope) -> str | None:
        if isinstance(node, ast.Name):
            return self.variable(node.id, scope)
        if isinstance(node, ast.Attribute):
            base = self.of(node.value, scope)
            return base and f"{base}.{node.attr}"
        if isinstance(node, ast.Call):
            return self._returned(node, scope)
        if isinstance(node, ast.Subscript):
            return self._item(self.of(node.value, scope), node.slice, scope)
        if isinstance(node, ast.IfExp):
            return _best([self.of(node.body, scope), self.of(node.orelse, scope)])
        if isinstance(node, ast.BoolOp):
            return _best(self.of(value, scope) for value in node.values)
        return self.of(node.value, scope) if isinstance(node, ast.NamedExpr) else None

    def variable(self, name: str, scope: Scope) -> str | None:
        owner = scope.owner(name)
        if owner is None:
            return f"builtins.{name}" if name in _BUILTINS else self._from_star(name)
        if (owner, name) not in self._variables:
            bindings = owner.bindings[name]
            # While its assignments are read, as in `ir = ir.something`, a name stands for its import.
            paths: list[str | None] = [each for each in bindings if isinstance(each, str)]
            self._variables[owner, name] = _best(paths) if paths else None
            paths += [self.of(*each) for each in bindings if isinstance(each, tuple)]
            if any(paths):
                self._variables[owner, name] = _best(paths)
        return self._variables[owner, name]

    def imported(self, call: ast.Call, function: str, scope: Scope) -> str | None:
        """What a call of one of the `IMPORTERS` loads."""
        paths = self.strings.of(argument(call, 0, IMPORTERS[function]), scope)
        if function.endswith("__import__"):
            members = getattr(argument(call, 3, "fromlist"), "elts", ())
            paths = [*paths, *(f"{paths[0]}.{self.strings.of(member, scope)[0]}" for member in members)]
        elif paths[0].startswith("."):
            package = self.strings.of(argument(call, 1, "package"), scope)[0].split(".")
            rest = paths[0].lstrip(".")
            paths = [".".join([*package[: len(package) + 1 - (len(paths[0]) - len(rest))], rest])]
        return _best(path.replace(":", ".") for path in paths)

    def _returned(self, call: ast.Call, scope: Scope) -> str | None:
        function = self.of(call.func, scope)
        if function is None or not (call.args or call.keywords):
            return None
        if function.endswith(".__import__"):
            path = self.strings.of(argument(call, 0, "name"), scope)[0]
            return path if argument(call, 3, "fromlist") else path.partition(".")[0]
        if function in IMPORTERS:
            return self.imported(call, function, scope)
        if function == "builtins.getattr" and len(call.args) > 1:
            base = self.of(call.args[0], scope)
            return self._item(base and f"{base}.__dict__", call.args[1], scope)
        if function == "builtins.vars" and call.args:
            base = self.of(call.args[0], scope)
            return base and f"{base}.__dict__"
        return None

    def _item(self, mapping: str | None, key: ast.expr, scope: Scope) -> str | None:
        if mapping == "sys.modules":
            return _best(self.strings.of(key, scope))
        if mapping and mapping.endswith(".__dict__"):
            return _best(mapping.removesuffix("__dict__") + name for name in self.strings.of(key, scope))
        return None

    def _from_star(self, name: str) -> str | None:
        """An unbound name that `import *` may have brought: a re-exported module, or a known binding."""
        for module in self.starred:
            if reached := private(path := f"{module}.{name}"):
                binding = reached.name.removeprefix(DIALECTS)
                is_dialect = f"{module}." == DIALECTS and name in ("arith", "llvm", "nvvm", "vector")
                if not private(module) or is_dialect or ops_of(binding) or binding in INLINE_ASM:
                    return path
        return None


def _best(paths: Iterable[str | None]) -> str | None:
    known = [path for path in paths if path]
    return next(filter(private, known), known[0]) if known else None
