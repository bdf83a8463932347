"""Spell public names, import those that a file lacks, and take names out of its imports."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass

from cula_core.source.analysis.module import Import, Module, expressions, root_of
from cula_core.source.analysis.scopes import imported
from cula_core.source.editing.code import Code, plain
from cula_core.source.editing.text import Edit, Text


@dataclass(frozen=True)
class Needs:
    """The fact that code needs `path` imported beside each of the `anchors`."""

    path: str
    anchors: tuple[ast.stmt, ...]


class Imports:
    """A new import goes beside the one that it replaces, so it runs just when that one did.

    `borrowed` are the names that other files may take from this one, or see through `import *`.
    """

    def __init__(self, text: Text, module: Module, borrowed: Collection[str]) -> None:
        self._text, self._module, self._borrowed = text, module, borrowed
        self._names: dict[str, list[str]] = defaultdict(list)
        for each in module.imports:
            self._names[_canonical(each.path)].append(each.name)
        self._free: dict[str, str] = {}

    def spell(self, path: str, reference: ast.expr) -> Code:
        """The code for the name `path`, where it replaces the dotted `reference`."""
        scope, root = self._module.scope(reference), root_of(reference)
        # `except ImportError: cute = None` binds the name where nothing can be imported.
        working = (each for each in scope.lookup(root.id) if not isinstance(each.origin, ast.Constant))
        anchors = tuple(binding.statement for binding in working if binding.statement)
        package, _, member = path.rpartition(".")
        ways = [(path, ""), (package, f".{member}")] if package in ("cutlass", "cula_core") else [(path, "")]
        for known, suffix in ways:
            for name in self._names.get(known, ()):
                bindings = scope.lookup(name)
                if _canonical(imported(bindings) or "") == known:
                    if any(b.statement and self._has_run(b.statement, anchors, reference) for b in bindings):
                        return plain(name + suffix)
        if path not in self._free:
            self._free[path] = self._free_name(path)
        return plain(self._free[path]).relying_on(Needs(path, anchors))

    def why_needed(self, imported: Import) -> str | None:
        """Why an import must stay although no code in this file uses it, if it must."""
        name, (scope, _, _) = imported.name, self._module.places[imported.statement]
        if len({each.origin for each in scope.lookup(name)}) > 1:
            return f"`{name}` is bound in more than one way"
        is_offered = name in self._borrowed or self._is_marked(imported)
        if scope.is_a(ast.ClassDef) or name in scope.outer or (scope is self._module.top and is_offered):
            return f"other code may take `{name}` from here"
        if self._is_quoted(name):
            return f"a string names `{name}`, as in `__all__` or a quoted annotation"
        return None

    def edits(self, facts: Iterable[Hashable], idle: Collection[Import]) -> tuple[list[Edit], list[ast.stmt]]:
        """The edits that add the imports in `facts` and drop `idle`, and the statements that are left empty."""
        text = self._text
        # `import cutlass._mlir.ir` also binds `cutlass`.
        rooted = [each for each in idle if each.loaded != each.path and not self._has_root(each)]
        edits = [Edit(text.start(each.alias), text.end(each.alias), each.name) for each in rooted]
        dropped: dict[ast.Import | ast.ImportFrom, list[ast.alias]] = defaultdict(list)
        for each in idle:
            dropped[each.statement] += [each.alias] * (each not in rooted)
        emptied: list[ast.stmt] = []
        for statement, aliases in dropped.items():
            if len(aliases) == len(statement.names):
                emptied.append(statement)
            else:
                edits += self._without(statement.names, aliases)
        for anchor, paths in self._wanted(facts):
            edits.append(self._addition(self._last_import_after(anchor), paths, emptied))
        return edits, sorted(emptied, key=text.start)

    def _wanted(self, facts: Iterable[Hashable]) -> Iterable[tuple[ast.stmt, set[str]]]:
        """For each block that needs imports, its first anchor and their paths."""
        blocks: dict[int, tuple[ast.stmt, set[str]]] = {}
        for needs in (fact for fact in facts if isinstance(fact, Needs)):
            for anchor in needs.anchors:
                first, paths = blocks.get(key := id(self._module.places[anchor].block), (anchor, set()))
                blocks[key] = (min(first, anchor, key=self._text.start), paths | {needs.path})
        return blocks.values()

    def _is_marked(self, imported: Import) -> bool:
        """Whether an import says that it is there for other files."""
        statement, alias, _, _ = imported
        line = self._text.lines[alias.lineno - 1] + self._text.lines[statement.lineno - 1]
        return alias.asname == alias.name or bool(re.search(rb"noqa:.*F401", line))

    def _is_quoted(self, name: str) -> bool:
        word = re.compile(rf"(?<![\w.]){name}\b")
        for statement in self._module.statements_on(self._text.lines_with(rf"""["'].*\b{name}\b""")):
            is_export = "__all__" in self._text.lines[statement.lineno - 1].decode()
            for node in (part for whole in expressions(statement) for part in ast.walk(whole)):
                if isinstance(node, ast.Constant) and word.search(str(node.value)):
                    if is_export or self._module.is_annotation(node):
                        return True
        return False

    def _has_root(self, dotted: Import) -> bool:
        """Whether a plain import of the package comes earlier in the same block."""
        places = self._module.places
        return any(
            each.loaded == each.name == dotted.name
            and places[each.statement].block is places[dotted.statement].block
            for each in self._module.imports
            if each.statement.lineno < dotted.statement.lineno
        )

    def _has_run(self, statement: ast.stmt, anchors: tuple[ast.stmt, ...], use: ast.expr) -> bool:
        scope, block, parent = self._module.places[statement]
        is_beside = all(self._module.places[anchor].block is block for anchor in anchors)
        return statement.lineno < use.lineno and (parent is None or parent is scope.node or is_beside)

    def _free_name(self, path: str) -> str:
        name, is_ours = path.rpartition(".")[2], path.startswith("cula_core")
        # A later `import *` of the library's own module could replace a name as common as `ops`.
        if is_ours and any(
            each.name == "*" and not each.path.startswith("cutlass") for each in self._module.imports
        ):
            name = f"cula_{name}"
        while name in self._borrowed or name in self._free.values() or self._is_taken(name, path):
            name = f"cula_{name}" if is_ours else f"_{name}"
        return name

    def _is_taken(self, name: str, path: str) -> bool:
        """Whether the file uses `name` for anything but `path`."""
        module, lines = self._module, self._text.lines_with(rf"(?<![\w.]){name}\b")
        bound = [scope.bindings[name] for scope in module.scopes if name in scope.bindings]
        used = [module.scope(each).lookup(name) for each in module.names_on(lines) if each.id == name]
        return any(_canonical(imported(bindings) or "") != path for bindings in [*bound, *used])

    def _last_import_after(self, anchor: ast.stmt) -> ast.stmt:
        block = self._module.places[anchor].block
        for statement in block[block.index(anchor) + 1 :]:
            if not isinstance(statement, (ast.Import, ast.ImportFrom)):
                break
            anchor = statement
        return anchor

    def _addition(self, after: ast.stmt, paths: set[str], emptied: list[ast.stmt]) -> Edit:
        text, members = self._text, defaultdict(list)
        for path in sorted(
            paths, key=lambda path: (path.startswith("cula_core"), path.startswith("c"), path)
        ):
            package, _, member = path.rpartition(".")
            members[package].append(
                member if self._free[path] == member else f"{member} as {self._free[path]}"
            )
        lines = [
            f"from {package} " * bool(package) + f"import {', '.join(n)}" for package, n in members.items()
        ]
        start, end = text.start(after), text.end(after)
        rest = text.between(end, text.line_start((after.end_lineno or 0) + 1)).rstrip("\n")
        shares_line = rest.lstrip().startswith(";") or after.col_offset > len(text.indent(after.lineno))
        separator = "; " if shares_line else "\n"
        if after in emptied:
            emptied.remove(after)
            return Edit(start, end, separator.join(lines))
        if not shares_line:
            end += len(rest.encode())
        return Edit(end, end, separator + separator.join(lines), after.lineno)

    def _without(self, names: list[ast.alias], dropped: list[ast.alias]) -> list[Edit]:
        """The edits that take some of an import's names out, with their commas. Other names keep their comments."""
        text, edits = self._text, []
        last_kept = max(index for index, alias in enumerate(names) if alias not in dropped)
        for index, alias in enumerate(names):
            if alias not in dropped:
                continue
            start, end = text.start(alias), text.end(alias)
            first, last = text.line_start(alias.lineno), text.line_start((alias.end_lineno or 0) + 1)
            if not text.data[first:start].strip() and re.fullmatch(
                rb"\s*,?\s*(#.*\s*)?", text.data[end:last]
            ):
                edits.append(Edit(first, last, ""))
                continue
            previous = text.end(names[index - 1])
            if index > last_kept and b"#" not in text.data[previous:start]:
                # A name before it that had a line of its own has gone with that line.
                edits.append(Edit(max(previous, edits[-1].end if edits else 0), end, ""))
            else:
                comma = re.match(rb"[\s\\]*,[ \t]*", text.data[end:last])
                edits.append(Edit(start, end + (comma.end() if comma else 0), ""))
        return edits


def _canonical(path: str) -> str:
    """Many modules of cutlass hold the DSL's classes."""
    return re.sub(r"^cutlass\.[\w.]+\.(Boolean|B?Float\d+|(Int|Uint)\d+)$", r"cutlass.\1", path)
