"""Spell public names, import those that a file lacks, and remove the private imports that fall idle."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from cula_core.source.lint.private import private
from cula_core.source.migrate.code import Marks
from cula_core.source.migrate.flow import Flow, imported
from cula_core.source.migrate.source import Edit, Source

_IMPORTS = (ast.Import, ast.ImportFrom)


class Imports:
    """A new import goes beside the private one that it replaces, so it runs just when that one did."""

    def __init__(self, source: Source, flow: Flow, marks: Marks) -> None:
        self.source, self.flow, self.marks = source, flow, marks
        self._names: dict[str, list[str]] = defaultdict(list)
        for _, _, name, path in flow.imports:
            self._names[_canonical(path)].append(name)
        self._free: dict[str, str] = {}

    @cached_property
    def sets_insertion_points(self) -> bool:
        return bool(self.source.lines_with(r"\bip *= *(?!ip\b|None\b| )"))

    def spell(self, path: str, reference: ast.expr) -> str:
        """The code for the public name `path`, where it replaces the private `reference`."""
        scope, root = self.flow.scope(reference), root_of(reference)
        anchors = tuple(binding.statement for binding in scope.lookup(root.id) if binding.statement)
        module, _, member = path.rpartition(".")
        for known, suffix in ((path, ""), (module, f".{member}" * (module in ("cutlass", "cula_core")))):
            for name in self._names.get(known, ()) if suffix or known == path else ():
                bindings = scope.lookup(name)
                if _canonical(imported(bindings) or "") == known:
                    if any(self._has_run(each.statement, anchors, reference) for each in bindings):
                        return name + suffix
        if path not in self._free:
            self._free[path] = self._free_name(path)
        return self._free[path] + self.marks.of("import", path, anchors)

    def edits(self, facts: Collection[Any], idle: Collection[ast.alias]) -> tuple[list[Edit], list[ast.stmt]]:
        """The edits that add the imports in `facts` and drop `idle`, and the statements that are left empty."""
        needs: dict[int, tuple[ast.stmt, set[str]]] = {}
        for _, path, anchors in (fact for fact in facts if fact[0] == "import"):
            for anchor in anchors:
                first, paths = needs.get(key := id(self.flow.places[anchor].block), (anchor, set()))
                needs[key] = (min(first, anchor, key=self.source.start), paths | {path})
        # `import cutlass._mlir.ir` also binds `cutlass`.
        dotted = {
            alias
            for statement, alias, _, _ in self.flow.imports
            if alias in idle and "." in alias.name and not alias.asname and not self._has_cutlass(statement)
        }
        edits = [Edit(self.source.start(alias), self.source.end(alias), "cutlass") for alias in dotted]
        idle = set(idle) - dotted
        emptied: list[ast.stmt] = []
        for statement in dict.fromkeys(
            statement for statement, alias, _, _ in self.flow.imports if alias in idle
        ):
            if all(alias in idle for alias in statement.names):
                emptied.append(statement)
            else:
                edits.append(self._without(statement, [alias in idle for alias in statement.names]))
        for anchor, paths in needs.values():
            edits.append(self._addition(self._last_import_after(anchor), paths, emptied))
        return edits, emptied

    def private_ones(self) -> Iterator[tuple[ast.stmt, ast.alias, str]]:
        for statement, alias, name, path in self.flow.imports:
            if (private(path) or private(alias.name)) and alias.name != "*":
                yield statement, alias, name

    def _has_cutlass(self, statement: ast.stmt) -> bool:
        """Whether a plain `import cutlass` comes earlier in the same block."""
        block = self.flow.places[statement].block
        return any(
            alias.name == name == "cutlass" and self.flow.places[other].block is block
            for other, alias, name, _ in self.flow.imports
            if isinstance(other, ast.Import) and other.lineno < statement.lineno
        )

    def _has_run(self, statement: Any, anchors: tuple[ast.stmt, ...], use: ast.expr) -> bool:
        scope, block, parent = self.flow.places[statement]
        is_beside = all(self.flow.places[anchor].block is block for anchor in anchors)
        return statement.lineno < use.lineno and (parent is None or parent is scope.node or is_beside)

    def _free_name(self, path: str) -> str:
        name = path.rpartition(".")[2]
        while self._is_taken(name, path):
            name = f"cula_{name}" if path.startswith("cula_core") else f"_{name}"
        return name

    def _is_taken(self, name: str, path: str) -> bool:
        """Whether the file uses `name` for anything but `path`."""
        lines = self.source.lines_with(rf"(?<![\w.]){name}\b")
        if not lines:
            return False
        scopes = {place.scope for place in self.flow.places.values()}
        bound = [scope.bindings[name] for scope in scopes if name in scope.bindings]
        used = [self.flow.scope(each).lookup(name) for each in self.flow.names_on(lines) if each.id == name]
        return any(_canonical(imported(bindings) or "") != path for bindings in [*bound, *used])

    def _last_import_after(self, anchor: ast.stmt) -> ast.stmt:
        block = self.flow.places[anchor].block
        for statement in block[block.index(anchor) + 1 :]:
            if not isinstance(statement, _IMPORTS):
                break
            anchor = statement
        return anchor

    def _addition(self, after: ast.stmt, paths: set[str], emptied: list[ast.stmt]) -> Edit:
        members = defaultdict(list)
        for path in sorted(
            paths, key=lambda path: (path.startswith("cula_core"), path.startswith("c"), path)
        ):
            module, _, member = path.rpartition(".")
            members[module].append(
                member if self._free[path] == member else f"{member} as {self._free[path]}"
            )
        lines = [f"from {module} import {', '.join(names)}" for module, names in members.items()]
        start, end = self.source.start(after), self.source.end(after)
        rest = self.source.between(end, self.source.line_start((after.end_lineno or 0) + 1)).rstrip("\n")
        shares_line = rest.lstrip().startswith(";") or after.col_offset > len(
            self.source.indent(after.lineno)
        )
        separator = "; " if shares_line else "\n"
        if after in emptied:
            emptied.remove(after)
            return Edit(start, end, separator.join(lines))
        if not shares_line:
            end += len(rest.encode())
        return Edit(end, end, separator + separator.join(lines), after.lineno)

    def _without(self, statement: ast.stmt, dropped: list[bool]) -> Edit:
        import libcst

        node: Any = libcst.parse_statement(self.source.piece(statement)).body[0]  # type: ignore[index]
        names: list[Any] = []
        for alias, drop in zip(node.names, dropped, strict=True):
            if not drop:
                names.append(alias)
            elif names and alias is node.names[-1] and "#" not in libcst.Module([]).code_for_node(names[-1]):
                names[-1] = names[-1].with_changes(comma=alias.comma)
        code = libcst.Module([]).code_for_node(node.with_changes(names=names))
        return Edit(self.source.start(statement), self.source.end(statement), code)


def root_of(reference: Any) -> ast.Name:
    """The first name of a dotted expression."""
    return reference if isinstance(reference, ast.Name) else root_of(reference.value)


def _canonical(path: str) -> str:
    """Many modules of cutlass hold the DSL's classes."""
    return re.sub(r"^cutlass\.[\w.]+\.(Boolean|B?Float\d+|(Int|Uint)\d+)$", r"cutlass.\1", path)
