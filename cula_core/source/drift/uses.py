"""Find the uses of public names, and the calls, that some build lacks, refuses or deprecates."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from cula_core.source.analysis.module import Import, Module, root_of
from cula_core.source.analysis.names import Names
from cula_core.source.analysis.scopes import Binding, Origin
from cula_core.source.analysis.strings import Strings
from cula_core.source.drift import calls
from cula_core.source.drift.builds import COMPAT, Builds, Trouble, covers
from cula_core.source.drift.guards import Guards
from cula_core.source.drift.quoted import unquote_annotations
from cula_core.source.editing.text import Text


@dataclass(frozen=True)
class Use:
    """`node` stands for `path`, or for a member of it if the trouble lies in the name that it starts from.

    Of a `call`, it is the function. `trouble` is then that of the arguments, and never that of the name.
    """

    node: ast.expr | ast.alias
    path: str
    trouble: Trouble
    imported: Import | None = None
    call: ast.Call | None = None


def may_have_any(source: str) -> bool:
    return bool(re.search(r"\b(import|from)\s[^\n]*\b(cutlass|cula_core)\b|[\"']cutlass\b", source))


class Search:
    def __init__(self, module: Module, text: Text, builds: Builds) -> None:
        self._module, self._text, self._builds = module, text, builds
        unquote_annotations(module, text)
        self.names = Names(module, Strings(module), self._star_brings)
        self._guards = Guards(module, self.names, builds)

    def uses(self) -> list[Use]:
        found = [*self._imports(), *(use for name in self.references for use in self._at(name))]
        unguarded = (use for use in found if not self._is_excused(use))
        return sorted(unguarded, key=lambda use: (use.node.lineno, use.node.col_offset))

    @cached_property
    def references(self) -> list[ast.Name]:
        """Each name that may stand for something of CuTeDSL's, also in quoted annotations."""
        module = self._module
        variables = ((name, scope) for scope in module.scopes for name in scope.bindings)
        words = {name for name, scope in variables if any(map(_leads_in, self.names.variable(name, scope)))}
        pattern = r"(?m)^." if any(map(_leads_in, self.names.starred)) else rf"\b(?:{'|'.join(words)})\b"
        found = module.names_on(self._text.lines_with(pattern) if words or self.names.starred else [])
        return [name for name in found if any(map(_leads_in, self.names.of(name)))]

    def is_certain(self, name: ast.Name) -> bool:
        """Whether all the bindings of `name` give it one dotted name. `except ImportError: cute = None` gives none."""
        origins = [
            each.origin for each in self._bindings(name) if getattr(each.origin, "value", ...) is not None
        ]
        meanings = list(map(self._meanings, origins))
        return bool(meanings) and all(len(each) == 1 and each == meanings[0] for each in meanings)

    def _meanings(self, origin: Origin) -> list[str]:
        if isinstance(origin, (ast.Name, ast.Attribute)):
            return self.names.of(origin)
        return [origin] if isinstance(origin, str) else []

    def _bindings(self, name: ast.Name) -> list[Binding]:
        return self._module.scope(name).lookup(name.id)

    def _star_brings(self, module: str, name: str) -> bool:
        return covers(f"{module}.{name}") and bool(self._builds.having(f"{module}.{name}"))

    def _imports(self) -> Iterator[Use]:
        for each in self._module.imports:
            if isinstance(each.statement, ast.ImportFrom) and each.name != "*":
                path, trouble = each.path, self._builds.trouble(each.path)
            else:
                path = each.loaded.removesuffix(".*")
                trouble = self._builds.trouble(path, module=True)
            if covers(path) and trouble:
                yield Use(each.alias, path, trouble, imported=each)

    def _at(self, name: ast.Name) -> Iterator[Use]:
        whole = self._module.dotted(name)
        if not isinstance(whole.ctx, ast.Load):  # type: ignore[attr-defined]
            if not isinstance(whole, ast.Attribute):
                return
            whole = whole.value
        path = next(filter(covers, self.names.of(whole)), None)
        bindings = self._bindings(name)
        is_imported = not bindings or any(isinstance(each.origin, str) for each in bindings)
        if path is None or not (is_imported or self.is_certain(name)):
            return
        if subject := self._builds.subject(path):
            node = whole
            for _ in range(path.count(".") - subject.count(".")):
                node = getattr(node, "value", node)
            # After `space = cute.AddressSpace.gmem`, the variable is no further use.
            if node is not name or is_imported:
                yield Use(node, subject, self._builds.trouble(subject))
        call = self._module.parents[whole]
        if isinstance(call, ast.Call) and call.func is whole:
            if trouble := self._builds.call_trouble(path, shape(call)):
                yield Use(whole, path, trouble, call=call)

    def _is_excused(self, use: Use) -> bool:
        """Whether the file guards the use, guards the name that it starts from, or supplies the name itself."""
        if self._guards.cover(use.node, use.path):
            return True
        if any(f"{use.path}.".startswith(f"{each}.") for each in self._supplied):
            return True
        return not use.imported and self._has_guarded_root(use)

    def _has_guarded_root(self, use: Use) -> bool:
        """As after `try: from cutlass.memory import SmemAllocator`, whose fallback we cannot judge."""
        root = root_of(use.node)
        paths = self.names.of(root)
        if len(paths) < 2 and not any(covers(path) and self._builds.trouble(path) for path in paths):
            return False
        bindings = self._bindings(root)
        chosen = (
            each.origin for each in bindings if isinstance(each.origin, (ast.IfExp, ast.BoolOp, ast.Call))
        )
        return any(chosen) or any(
            each.statement and self._guards.surround(each.statement) for each in bindings
        )

    @cached_property
    def _supplied(self) -> set[str]:
        """The names that the file assigns to, as in `cute.core.ThrMma = cute.ThrMma`."""
        wholes = map(self._module.dotted, self.references)
        stored = (
            each for each in wholes if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)
        )
        return {path for each in stored for path in self.names.of(each)}


def shape(call: ast.Call) -> calls.Call:
    """The arguments of `call` whose places are certain."""
    pairs = []
    for value in call.args:
        if isinstance(value, ast.Starred):
            break
        pairs.append(("", value))
    pairs += [(each.arg, each.value) for each in call.keywords if each.arg]
    arguments = tuple(calls.Argument(keyword, _gist(value), _is_plain(value)) for keyword, value in pairs)
    return calls.Call(arguments, open=len(pairs) < len(call.args) + len(call.keywords))


def _gist(value: ast.expr) -> str:
    """The word that says most about what a value is."""
    match value:
        case ast.Constant(None):
            return "None"
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name):
            return f"{_gist(owner)} {name}" if name.isupper() else name
        case ast.Call(inner) | ast.Subscript(inner) | ast.IfExp(body=inner):
            return _gist(inner)
    return ""


def _is_plain(value: ast.expr) -> bool:
    match value:
        case ast.Attribute(inner) | ast.Call(ast.Name("len"), [inner], []):
            return _is_plain(inner)
        case ast.BinOp(left, _, right):
            return _is_plain(left) and _is_plain(right)
    return isinstance(value, (ast.Name, ast.Constant))


def _leads_in(path: str) -> bool:
    return path in ("cutlass", "cula_core", COMPAT) or covers(path)
