"""Whether code has asked what the build has before it uses a name."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import takewhile
from operator import is_not

from cula_core.source.analysis.module import Module, expressions
from cula_core.source.analysis.names import Names
from cula_core.source.analysis.scopes import FUNCTIONS, Binding
from cula_core.source.drift.builds import Builds

# The errors that a missing name or a wrong argument raises.
_ERRORS = {"AttributeError", "BaseException", "Exception", "ImportError", "ModuleNotFoundError", "TypeError"}
_VERSIONS = {"__version__", "CUDA_VERSION", "DSL_VERSION", "target_version", "current_build"}
_INSPECTORS = {"dir", "getattr", "getfullargspec", "hasattr", "signature", "vars"}
# What a library calls a version test that another of its files defines: `cutlass_version`, `IS_DSL_46`.
_VERSION_WORD = re.compile(r"(?=.*(cutlass|dsl|cute))(?=.*(version|(?<![a-z\d])v?4_?\d))", re.IGNORECASE)
_DISTRIBUTION = re.compile(r"nvidia[-_]cutlass[-_]dsl[\w-]*")


class Guards:
    """A probe is an expression whose value depends on the build: a version, `hasattr`, or a flag set from one."""

    def __init__(self, module: Module, names: Names, builds: Builds) -> None:
        self._module, self._names, self._builds = module, names, builds
        self._probes: dict[ast.AST, bool] = {}

    def cover(self, node: ast.AST, path: str) -> bool:
        """Whether an entered expression or an import's alias, which uses `path`, is behind a guard."""
        statement = self._module.statement(node)
        if any(map(self._is_probe, self._conditions(node))) or self.surround(statement):
            return True
        levels = [statement, *(outer for outer, _ in self._module.enclosing(statement))]
        return any(self._stops(earlier, path) for level in levels for earlier in self._checks_before(level))

    def surround(self, statement: ast.stmt) -> bool:
        """Whether `statement` is inside a `try` that expects such a failure, or in a branch of a probe."""
        return any(self._branches(outer) or _catches(outer) for outer, _ in self._module.enclosing(statement))

    def _conditions(self, node: ast.AST) -> Iterator[ast.expr]:
        """The parts of its own statement that decide whether `node` is evaluated."""
        while (parent := self._module.parents.get(node)) and not isinstance(parent, ast.stmt):
            if isinstance(parent, ast.IfExp) and node is not parent.test:
                yield parent.test
            elif isinstance(parent, ast.BoolOp):
                yield from takewhile(partial(is_not, node), parent.values)
            node = parent

    def _branches(self, statement: ast.stmt) -> bool:
        if not isinstance(statement, (ast.If, ast.Match, ast.Assert)):
            return False
        self._module.enter(statement)
        return self._is_probe(statement.subject if isinstance(statement, ast.Match) else statement.test)

    def _checks_before(self, statement: ast.stmt) -> Iterator[ast.stmt]:
        for each in self._module.places[statement].block:
            if each is statement:
                return
            if isinstance(each, (ast.If, ast.Try, ast.Assert)):
                yield each

    def _stops(self, check: ast.stmt, path: str) -> bool:
        """Whether some builds do not get past `check`."""
        if isinstance(check, ast.Try):
            return isinstance(check.body[-1], ast.Return) and _catches(check) and self._tries_a_name(check)
        ends = (
            [block[-1] for block in (check.body, check.orelse) if block]
            if isinstance(check, ast.If)
            else [check]
        )
        if not any(isinstance(end, (ast.Return, ast.Continue, ast.Raise, ast.Assert)) for end in ends):
            return False
        if not self._branches(check):
            return False
        # A module that refuses old releases says nothing about the names that it goes on to use.
        words = re.findall(r"\w+", " ".join(map(ast.unparse, expressions(check))))
        return self._module.places[check].scope is not self._module.top or path.rpartition(".")[2] in words

    def _is_probe(self, node: ast.AST) -> bool:
        if node not in self._probes:
            self._probes[node] = False  # for a definition that refers to itself
            self._probes[node] = self._asks(node) or any(map(self._is_probe, expressions(node)))
        return self._probes[node]

    def _asks(self, node: ast.AST) -> bool:
        match node:
            case ast.Constant(str(text)):
                return bool(_DISTRIBUTION.fullmatch(text))
            case ast.Call(function, [ast.Constant(str(text)), *_]) if _last_word(function) == "find_spec":
                return text.startswith("cutlass.")
            case ast.Call(function, [first, *_]) if _last_word(function) in _INSPECTORS:
                is_lookup = _last_word(function) == "getattr" and len(node.args) < 3
                return not is_lookup and any(each.startswith("cutlass") for each in self._names.of(first))
            case ast.Name() | ast.Attribute():
                return self._is_version(node) or any(map(self._is_probe_binding, self._bindings(node)))
        return False

    def _is_version(self, node: ast.expr) -> bool:
        ours = (path for path in self._names.of(node) if path.startswith(("cutlass.", "cula_core.")))
        return any(path.rpartition(".")[2] in _VERSIONS for path in ours) or bool(
            _VERSION_WORD.match(_last_word(node))
        )

    def _bindings(self, node: ast.Name | ast.Attribute) -> Iterable[Binding]:
        if isinstance(node, ast.Name):
            return self._module.scope(node).lookup(node.id)
        return self._attributes.get(node.attr, []) if getattr(node.value, "id", "") == "self" else []

    @cached_property
    def _attributes(self) -> dict[str, list[Binding]]:
        """What the file assigns to each attribute."""
        found = defaultdict(list)
        for statement in self._module.places:
            if isinstance(statement, ast.Assign) and isinstance(
                target := statement.targets[0], ast.Attribute
            ):
                found[target.attr].append(Binding(statement.value, statement))
        return found

    def _is_probe_binding(self, binding: Binding) -> bool:
        origin, statement = self._module.origin(binding), binding.statement
        if statement is None:
            return False
        if origin is None and isinstance(statement, FUNCTIONS):
            return any(
                self._decides(each.value, each) for each in self._returns.get(statement, []) if each.value
            )
        return isinstance(origin, ast.expr) and self._decides(origin, statement)

    def _decides(self, value: ast.expr, statement: ast.stmt) -> bool:
        """Whether a value that is assigned or returned is a probe, or is a constant that records a probe's outcome."""
        self._module.enter(statement)
        if not isinstance(value, ast.Constant):
            return self._is_probe(value)
        outer = self._module.places[statement].parent
        return outer is not None and (
            self._branches(outer) or (_catches(outer) and self._tries_a_name(outer))
        )

    @cached_property
    def _returns(self) -> dict[ast.AST, list[ast.Return]]:
        found = defaultdict(list)
        for statement, place in self._module.places.items():
            if isinstance(statement, ast.Return):
                found[place.scope.node].append(statement)
        return found

    def _tries_a_name(self, attempt: ast.stmt) -> bool:
        """Whether a `try` is about a name that only some builds have, and not just about CuTeDSL being there."""
        body: list[ast.stmt] = getattr(attempt, "body", [])
        paths = [each.loaded for each in self._module.imports if each.statement in body]
        for statement in body:
            paths += (
                p for name in self._module.enter(statement) for p in self._names.of(self._module.dotted(name))
            )
        return any(path.startswith("cutlass.") and self._builds.varies(path) for path in paths)


def _catches(statement: ast.stmt) -> bool:
    """Whether `statement` is a `try`, or a `with suppress(...)`, that catches what a missing name raises."""
    if isinstance(statement, ast.With):
        calls = (item.context_expr for item in statement.items if isinstance(item.context_expr, ast.Call))
        kinds = [kind for call in calls if _last_word(call.func) == "suppress" for kind in call.args]
    else:
        kinds = [handler.type or ast.Name("BaseException") for handler in getattr(statement, "handlers", ())]
    return any(_last_word(each) in _ERRORS for kind in kinds for each in getattr(kind, "elts", [kind]))


def _last_word(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")
