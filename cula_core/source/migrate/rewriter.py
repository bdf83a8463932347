"""Rewrite the expressions of one file.

A rule turns a private call into a `Value`. Where its consumer is converted too, or is a DSL class such as
`Int32(...)`, the value is a DSL one; for any other consumer `.ir_value()` gives the raw value back. A local
variable changes from raw to DSL only if every use allows it: all are tried that way, and those that some use
refuses go back, until none does.
"""

import ast
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cula_core.source.lint.private import DIALECTS, REEXPORTS, private
from cula_core.source.migrate import inference, rules
from cula_core.source.migrate.code import Loose, Marks, tight, visible
from cula_core.source.migrate.flow import Flow, Scope, outermost
from cula_core.source.migrate.imports import Imports
from cula_core.source.migrate.site import Site
from cula_core.source.migrate.source import Source
from cula_core.source.migrate.values import WIDTHS, Stays, Type, Value, is_float, signed

Variable = tuple[Scope, str]

_ATOMS = (
    ast.Name,
    ast.Attribute,
    ast.Call,
    ast.Subscript,
    ast.List,
    ast.Tuple,
    ast.ListComp,
    ast.GeneratorExp,
)
_HOLDERS = "|".join(sorted(REEXPORTS.keys() - {"cute", "math", "cuda"}))
_DEEPEST = 24


class Rewriter:
    def __init__(self, source: Source, use_ops: bool) -> None:
        self.source, self.use_ops = source, use_ops
        self.flow = Flow(source.tree, b":=" in source.data)
        self.marks = Marks()
        self.imports = Imports(source, self.flow, self.marks)
        self.reasons: dict[ast.expr, str] = {}
        # Each dotted expression that reaches a private module, with the short name of what it reaches.
        self.references = dict(self._references())
        self._uses = self._variable_uses()
        self._changed = set(self._uses.values())
        self._spots = sorted(map(source.start, [*self.references, *self._uses]))
        self._values: dict[tuple[ast.expr, str | None], Value] = {}
        self._reading: list[ast.Name] = []

    def rewrite(self) -> tuple[dict[ast.expr, str], list[ast.stmt]]:
        """The new code of the expressions that may have changed, and the assignments that fall idle."""
        statements = dict.fromkeys(self.flow.homes[node][0] for node in [*self.references, *self._uses])
        while True:
            self._values.clear()
            self.reasons.clear()
            pieces: dict[ast.expr, str] = {}
            assigned = {}
            for statement in statements:
                if (
                    isinstance(statement, ast.Assign)
                    and self._uses.get(statement.targets[0]) in self._changed
                ):
                    assigned[statement] = (self._uses[statement.targets[0]], self.value(statement.value))
                else:
                    pieces |= {node: self.code(node) for node in filter(self._has_spot, outermost(statement))}
            # A type or a constant is needed only if something that is needed reads its variable.
            idle = dict(assigned)
            facts = self.marks.found(pieces.values())
            while needed := [
                statement
                for statement, (variable, value) in idle.items()
                if not value.static or {("read", variable), ("raw", variable)} & facts
            ]:
                codes = {statement.value: idle.pop(statement)[1].code for statement in needed}
                pieces |= codes
                facts |= self.marks.found(codes.values())
            forms = defaultdict(set)
            for variable, value in assigned.values():
                forms[variable].add((value.kind, None if value.kind == "vector" else value.dtype))
            refused = {
                variable
                for statement, (variable, value) in assigned.items()
                if statement not in idle
                and (
                    ("raw", variable) in facts
                    or len(forms[variable]) > 1
                    or (value.code == value.same and value.kind != "vector")
                    or not (value.converted or ("read", variable) in facts)
                )
            }
            if not refused:
                return pieces, list(idle)
            self._changed -= refused

    def code(self, node: ast.expr) -> str:
        """`node`, converted as far as it can be while it gives just what it gave."""
        if self._is_convertible(node):
            value = self.value(node)
            if value.converted and isinstance(self.flow.parents[node], ast.Expr) and not value.static:
                return value.code
            if value.same is not None:
                return value.same
            self.reasons[_subject(node)] = "its result is used as a raw MLIR value, which has no public form"
            return self.untouched(node)
        return self.verbatim(node)

    def value(self, node: ast.expr, want: str | None = None) -> Value:
        """What a rule gets for an operand. `want` is the class that the consumer would like best."""
        if (node, want) not in self._values:
            try:
                value = self._value(node, want)
            except Stays as why:
                self.reasons[_subject(node)] = str(why)
                code = self.untouched(node)
                value = Value(code, code)
            self._values[node, want] = value
        return self._values[node, want]

    def verbatim(self, node: ast.expr) -> str:
        """`node` with its own text, around whatever is converted inside it."""
        if node in self.references or isinstance(node, (ast.JoinedStr, ast.Name)):
            return self.untouched(node)
        parts = []
        for child in _operands(node):
            if child.lineno != child.end_lineno or self._has_spot(child):
                code = self.code(child)
                is_free = isinstance(node, (ast.List, ast.Tuple, ast.Call)) and child is not getattr(
                    node, "func", None
                )
                parts.append((child, tight(code) if isinstance(child, _ATOMS) and not is_free else code))
        return _like(node, self.source.piece(node, parts))

    def untouched(self, node: ast.expr) -> str:
        """`node` exactly as it is."""
        marks, strings, pending = "", [], [node]
        for each in ast.walk(node) if self._has_spot(node) else ():
            if each in self.references:
                marks += self.marks.of("kept", each)
            elif each in self._uses:
                marks += self.marks.of("raw", self._uses[each])
        while pending and not isinstance(node, ast.JoinedStr):
            for child in _operands(pending.pop()):
                if isinstance(child, (ast.Constant, ast.JoinedStr)) and child.lineno != child.end_lineno:
                    strings.append((child, self.source.piece(child)))
                elif child.lineno != child.end_lineno:
                    pending.append(child)
        return _like(node, self.source.piece(node, strings) + marks)

    def dtype_named(self, node: ast.AST) -> str | None:
        """The name of the DSL class that `node` spells."""
        module, _, name = (self.flow.path(node) or "").rpartition(".")
        return name if name in WIDTHS and module.partition(".")[0] == "cutlass" else None

    def _value(self, node: ast.expr, want: str | None) -> Value:
        if isinstance(node, ast.Name) and node not in self.references:
            return self._variable(node)
        if node in self.references:
            return rules.reference(Site(self, node, want))
        if isinstance(node, ast.Call):
            if node.func in self.references:
                return rules.call(Site(self, node, want))
            if self._constructed(node) and self._is_convertible(node):
                return self._wrapped(node)
        return rules.member(self, node) or inference.plain(self, node)

    def _wrapped(self, node: ast.Call) -> Value:
        """`Int32(x)`, where `x` may now be a DSL value."""
        dtype, argument = self.dtype_named(node.func) or "", node.args[0]
        inner = self.value(argument, dtype)
        if inner.converted and inner.exact and inner.dtype == dtype:
            code = inner.code
        elif inner.converted and _constructs_alike(dtype, inner):
            code = self.source.piece(node, [(argument, inner.code)])
        else:
            code = self.source.piece(node, [(argument, self.code(argument))])
        return Value(code, code, "scalar", dtype, exact=True, converted=inner.converted)

    def _variable(self, node: ast.Name) -> Value:
        variable = self._uses.get(node)
        raw = node.id + (self.marks.of("raw", variable) if variable else "")
        origins = self.flow.origins(node)
        if node in self._reading or len(self._reading) > _DEEPEST or not origins:
            return Value(raw, raw)
        self._reading.append(node)
        try:
            values = [inference.of_origin(self, origin) for origin in origins]
        finally:
            self._reading.pop()
        known = [replace(value, code="", same="") for value in values]
        if len(set(known)) > 1:
            if any(value.kind != "results" for value in values):
                return Value(raw, raw)
            known[0] = Value("", "", "results", converted=True)
        value = known[0]
        if value.static and not self._is_stable(value.static, origins[0], node):
            return Value(raw, raw)
        if variable in self._changed:
            return replace(value, code=node.id + self.marks.of("read", variable), same=raw)
        if all(each.code == each.same for each in values):
            return replace(value, code=raw, same=raw, converted=False)
        if value.kind in ("scalar", "integer", "elements"):
            dtype = value.dtype and signed(value.dtype)
            return Value(raw, raw, value.kind, dtype, declared=value.declared, static=value.static)
        return Value(raw, raw, static=value.static)

    def _is_stable(self, static: Type | str, origin: ast.AST, use: ast.Name) -> bool:
        """Whether the code inside a type means at `use` what it meant at `origin`."""
        if isinstance(static, str):
            return True
        code = visible(f"{static.computed or ''} {static.count or ''}")
        there, here = self.flow.scope(origin), self.flow.scope(use)
        names = re.findall(r"(?<![\w.])[^\W\d]\w*", code)
        return (
            set(re.findall(r"(\w+)\(", code)) <= {"len", "flat"}
            and all(there.owner(name) is here.owner(name) and len(here.lookup(name)) <= 1 for name in names)
            and all(self._is_stable(member, origin, use) for member in static.members)
        )

    def _is_convertible(self, node: ast.expr) -> bool:
        """Whether `node` is a private call or reference or a changed variable, perhaps wrapped or indexed."""
        if node in self.references or node in self._uses:
            return True
        if isinstance(node, ast.Call):
            if getattr(node.func, "id", "") == "isinstance":
                return any(each in self.references for each in node.args)
            return node.func in self.references or (
                self._constructed(node) and self._is_convertible(node.args[0])
            )
        return isinstance(node, (ast.Attribute, ast.Subscript)) and self._is_convertible(node.value)

    def _constructed(self, node: ast.Call) -> bool:
        is_simple = len(node.args) == 1 and not isinstance(node.args[0], ast.Starred)
        return is_simple and self.dtype_named(node.func) is not None

    def _has_spot(self, node: ast.expr) -> bool:
        index = bisect_left(self._spots, self.source.start(node))
        return index < len(self._spots) and self._spots[index] < self.source.end(node)

    def _references(self) -> Iterator[tuple[ast.expr, str]]:
        words = {re.escape(name) for _, _, name, path in self.flow.imports if private(path)}
        pattern = rf"\b(?:{'|'.join([*words, '_mlir', '_mlir_helpers'])})\b|\.(?:{_HOLDERS})\."
        for name in list(self.flow.names_on(self.source.lines_with(pattern))):
            node: ast.expr = name
            while isinstance(parent := self.flow.parents[node], ast.Attribute):
                node = parent
            if reached := private(self.flow.path(node) or ""):
                yield node, re.sub(r"^cutlass\.(_mlir\.)?", "", reached.name.removeprefix(DIALECTS))

    def _variable_uses(self) -> dict[ast.AST, Variable]:
        """Every occurrence of the local variables that could hold a DSL value in place of a raw one."""
        names: list[ast.Name] = []
        for reference in self.references:
            call = self.flow.parents[reference]
            if isinstance(call, ast.Call) and call.func is reference:
                names += (each for each in ast.walk(call) if isinstance(each, ast.Name))
                if isinstance(statement := self.flow.parents[call], ast.Assign):
                    names += (each for each in statement.targets if isinstance(each, ast.Name))
        variables = {(self.flow.scope(name).owner(name.id), name.id) for name in names}
        variables = {(scope, name) for scope, name in variables if scope and self._may_change(scope, name)}
        pattern = "|".join(sorted({re.escape(name) for _, name in variables}))
        lines = self.source.lines_with(rf"(?<![\w.])(?:{pattern})(?!\w)") if variables else []
        found = ((name, self.flow.scope(name).owner(name.id)) for name in self.flow.names_on(lines))
        return {name: (scope, name.id) for name, scope in found if scope and (scope, name.id) in variables}

    def _may_change(self, scope: Scope, name: str) -> bool:
        def is_raw(origin: Any) -> bool:
            call = origin.value if isinstance(origin, ast.Attribute) else origin
            return getattr(call, "func", None) in self.references or inference.is_raw_view(origin)

        return scope.is_a(ast.FunctionDef) and all(is_raw(origin) for origin, _ in scope.bindings[name])


def _constructs_alike(dtype: str, inner: Value) -> bool:
    """Whether `dtype(x)` is the same for the DSL scalar as for the raw one, which extends by `dtype`'s sign."""
    if inner.kind not in ("scalar", "elements") or dtype == "Boolean":
        return False
    if is_float(dtype):
        return inner.dtype is None or is_float(inner.dtype)
    return inner.dtype is not None and (is_float(inner.dtype) or WIDTHS[inner.dtype] >= WIDTHS[dtype])


def _subject(node: ast.expr) -> ast.expr:
    return node.func if isinstance(node, ast.Call) else node


def _like(node: ast.expr, code: str) -> str:
    is_atom = isinstance(node, (*_ATOMS, ast.Starred)) or (
        isinstance(node, ast.Constant) and "\n" not in code
    )
    return code if is_atom else Loose(code)


def _operands(node: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(node):
        yield from [child] if isinstance(child, ast.expr) else _operands(child)
