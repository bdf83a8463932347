"""Write each use as all the builds take it, or say why not."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator

from cula_core.source.analysis.module import Import, root_of
from cula_core.source.drift import calls
from cula_core.source.drift.builds import COMPAT, Builds
from cula_core.source.drift.uses import Search, Use, shape
from cula_core.source.editing.code import Code, Verbatim, fill, plain
from cula_core.source.editing.patch import Patch

_IRREPLACEABLE = "nothing replaces it"


class Unmendable(Exception):
    """Why a use stays as it is."""


class Rewrite:
    """Puts the changes for `uses` into `patch`. `reasons` has the uses that stay."""

    def __init__(self, patch: Patch, search: Search, uses: list[Use], builds: Builds) -> None:
        self._patch, self._search, self._builds = patch, search, builds
        self._module, self._text = patch.module, patch.text
        self.reasons: dict[Use, str] = {}
        self._replaced: dict[
            ast.Name, str
        ] = {}  # for the first name of each expression that went, its new text
        self._moves: dict[ast.stmt, dict[Import, str]] = defaultdict(dict)
        # A call may take its function's name with it, and an import may go once all its uses have.
        for use in sorted(uses, key=lambda use: (bool(use.imported), not use.call)):
            try:
                self._mend(use)
            except Unmendable as why:
                self.reasons[use] = str(why)
        for statement, moves in self._moves.items():
            self._move(statement, moves)
        self._drop_idle_imports()

    def _mend(self, use: Use) -> None:
        if use.imported:
            self._import(use, use.imported)
            return
        assert isinstance(use.node, ast.expr)
        if root_of(use.node) in self._replaced:
            return
        self._require_certain(use.node)
        if use.call:
            self._call(use, use.call)
        elif not self._as_string(use.node):
            new = self._replacement(use.path)
            # The import that gives a bare name its meaning is a use of its own, and mends this one.
            if isinstance(use.node, ast.Attribute):
                self._rename(use.node, new)

    def _replacement(self, path: str) -> str:
        if new := self._builds.replacement(path):
            return new
        raise Unmendable(_IRREPLACEABLE)

    def _require_certain(self, node: ast.expr) -> None:
        root = root_of(node)
        if not self._module.scope(root).lookup(root.id):
            raise Unmendable(f"`{root.id}` comes from `import *`")
        if not self._search.is_certain(root):
            raise Unmendable(f"`{root.id}` is bound in more than one way")
        written = self._text.between(self._text.start(node), self._text.end(node))
        if re.sub(r"[\s\\]", "", written) != ast.unparse(node):
            raise Unmendable("it is split by brackets, comments or a string's quotes")

    def _rename(self, node: ast.expr, path: str) -> None:
        code = self._spelling(path, node)
        self._patch.splice(self._text.start(node), self._text.end(node), code)
        self._replaced[root_of(node)] = code.text

    def _spelling(self, path: str, node: ast.expr) -> Code:
        """From the nearest module that the file has a name for. Otherwise compat, or the name itself, is imported."""
        spell, known = self._patch.imports.spell, path
        while "." in known and not self._builds.needs_import(known):
            known = known.rpartition(".")[0]
            if known in self._search.names.of(root_of(node)):
                return plain(root_of(node).id + path.removeprefix(known))
            if (
                any(each.path == known for each in self._module.imports)
                and not (code := spell(known, node)).facts
            ):
                return fill("{}{}", code, path.removeprefix(known))
        if path.startswith(COMPAT):
            return fill("{}{}", spell(COMPAT, node), path.removeprefix(COMPAT))
        return spell(path, node)

    def _as_string(self, node: ast.expr) -> bool:
        """`cute.arch` once offered MLIR's enums for its own functions, which all take a member's text as well."""
        member = self._module.parents[node]
        if not isinstance(member, ast.Attribute):
            return False
        call = self._module.parents[member]
        call = self._module.parents[call] if isinstance(call, ast.keyword) else call
        if not isinstance(call, ast.Call):
            return False
        is_partial = self._search.names.of(call.func) == ["functools.partial"] and call.args
        (path,), functions = (
            self._search.names.of(member),
            self._search.names.of(call.args[0] if is_partial else call.func),
        )
        text = self._builds.text(path)
        if not (
            text and functions and all(each.startswith("cutlass.cute.arch.") for each in (path, *functions))
        ):
            return False
        self._patch.splice(self._text.start(member), self._text.end(member), f'"{text}"')
        self._replaced[root_of(member)] = ""
        return True

    def _call(self, use: Use, call: ast.Call) -> None:
        plan = self._builds.plan(use.path, shape(call))
        if plan is not None:
            for start, end, new in list(self._argument_edits(call, plan)):
                self._patch.splice(start, end, new)
        elif stand_in := self._builds.stand_in(use.path, shape(call)):
            self._rename(call.func, stand_in)
        else:
            raise Unmendable("no way to pass these arguments is sure to mean the same on all of these builds")

    def _argument_edits(self, call: ast.Call, plan: calls.Plan) -> Iterator[tuple[int, int, str]]:
        text, position = self._text, self._text.end(call.func)
        arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
        for argument, keywords in zip(arguments, plan, strict=True):
            keyword = argument.arg if isinstance(argument, ast.keyword) else ""
            value = argument.value if isinstance(argument, ast.keyword) else argument
            gap = text.between(position, text.start(value))
            start, previous, position = text.start(argument), position, text.end(argument)
            if keywords == [keyword]:
                continue
            # A value's node leaves out the brackets around it.
            is_first = previous == text.end(call.func)
            if re.sub(r"#.*", "", gap).count("(") > is_first or isinstance(value, ast.GeneratorExp):
                raise Unmendable("an argument that must change is in brackets of its own")
            if keywords:
                labels = [each and f"{each}=" for each in keywords]
                separator = ",\n" if not text.data[text.line_start(argument.lineno) : start].strip() else ", "
                copies = "".join(f"{label}{ast.unparse(value)}{separator}" for label in labels[:-1])
                yield start, text.start(value), copies + labels[-1]
            elif is_first or "#" in gap or ")" in gap:
                raise Unmendable("the argument that must go cannot be taken out by itself")
            else:
                yield previous, position, ""
                self._replaced |= {each: "" for each in ast.walk(value) if isinstance(each, ast.Name)}

    def _import(self, use: Use, imported: Import) -> None:
        is_member = isinstance(imported.statement, ast.ImportFrom) and imported.name != "*"
        if is_member and (new := self._builds.replacement(use.path)):
            self._moves[imported.statement][imported] = new
        elif why := self._why_needed(imported):
            raise Unmendable(why)
        else:
            self._patch.drop(imported)

    def _why_needed(self, imported: Import) -> str | None:
        """Why an import that has no replacement cannot go either."""
        scope = self._module.places[imported.statement].scope
        own = [each for each in self._search.references if each.id == imported.name]
        own = [each for each in own if self._module.scope(each).owner(each.id) is scope]
        gone = {name for name, new in self._replaced.items() if not new.startswith(f"{name.id}.")}
        if imported.loaded != imported.path:  # `import cutlass.memory` binds `cutlass`, which stays
            gone = set(self._replaced)
            paths = {each: self._search.names.of(self._module.dotted(each)) for each in own}
            own = [
                each
                for each in own
                if any(f"{path}.".startswith(f"{imported.loaded}.") for path in paths[each])
            ]
        if not own or not gone.issuperset(own):
            return _IRREPLACEABLE
        return None if imported.loaded != imported.path else self._patch.imports.why_needed(imported)

    def _drop_idle_imports(self) -> None:
        """Those like `import cutlass.utils as utils`, unless other code may rely on their having loaded a module."""
        names = {each.id for each in self._replaced}
        for each in self._module.imports:
            if each.alias.asname in names and each not in self._moves.get(each.statement, ()):
                if not (self._builds.needs_import(each.path) or self._why_needed(each)):
                    self._patch.drop(each)

    def _move(self, statement: ast.stmt, moves: dict[Import, str]) -> None:
        """Take each name from its new module, under the name that it has here, at the same point in the file."""
        assert isinstance(statement, ast.ImportFrom)
        text = self._text
        groups: dict[str, dict[Import, str]] = defaultdict(dict)
        for imported, path in moves.items():
            module, _, name = path.rpartition(".")
            is_named = imported.alias.asname or name != imported.name
            groups[module][imported] = f"{name} as {imported.name}" if is_named else name
        start = text.start(statement)
        head = re.match(rb"from[\s\\]+([\w.]+)", text.data[start : text.end(statement)])
        if len(groups) == 1 and len(moves) == len(statement.names) and head:
            ((module, names),) = groups.items()
            self._patch.splice(start + head.start(1), start + head.end(1), module)
            for imported, new in names.items():
                self._patch.splice(text.start(imported.alias), text.end(imported.alias), new)
            return
        indent = text.indent(statement.lineno)
        for module, names in groups.items():
            line = f"from {module} import {', '.join(names.values())}"
            if statement.col_offset > len(indent):
                self._patch.splice(start, start, f"{line}; ")
            else:
                above = text.line_start(statement.lineno)
                self._patch.splice(
                    above, above, Verbatim(f"{indent}{line}{self._comment(statement, [*names])}\n")
                )
        for imported in moves:
            self._patch.drop(imported)

    def _comment(self, statement: ast.stmt, imports: list[Import]) -> str:
        """The comments that go with some names of an import, such as `# noqa: F401`."""
        lines = dict.fromkeys([statement.lineno, *(each.alias.lineno for each in imports)])
        found = (re.fullmatch(r"[^#;]*(#.*?)\s*", self._text.lines[line - 1].decode()) for line in lines)
        return "".join(f"  {match[1]}" for match in found if match)
