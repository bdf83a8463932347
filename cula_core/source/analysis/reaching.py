"""Which bindings of a variable can reach a statement. Where control flow is not plain, all that might."""

import ast
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping

from cula_core.source.analysis.scopes import Binding, Place, Scope

# The statements that run once from top to bottom, and so end the life of a binding that they replace.
_SIMPLE = (
    *(ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Delete, ast.Import, ast.ImportFrom),
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef),
)


class Reaching:
    """The bindings of one variable of `scope`, indexed by the statements that hold them."""

    def __init__(self, scope: Scope, bindings: list[Binding], places: Mapping[ast.stmt, Place]) -> None:
        self._scope, self._places = scope, places
        self._on_entry: list[Binding] = []
        self._anywhere: list[Binding] = []
        self._inside: dict[ast.stmt, list[Binding]] = defaultdict(list)
        self._holders: dict[int, list[ast.stmt]] = defaultdict(list)  # by the id of their block, in order
        for binding in bindings:
            if binding.statement is scope.node:
                self._on_entry.append(binding)
            elif binding.statement is None or places[binding.statement].scope is not scope:
                self._anywhere.append(binding)
            else:
                self._index(binding, binding.statement)

    def at(self, statement: ast.stmt) -> list[Binding]:
        """The bindings that a use in `statement`, outside its nested blocks, may see."""
        found = list(self._anywhere)
        if not isinstance(statement, (*_SIMPLE, ast.If, ast.For)):  # a `while` comes back to its test
            found += self._inside.get(statement, ())
        while True:
            _, block, parent = self._places[statement]
            if self._look_back(block, statement, found):
                return list(dict.fromkeys(found))
            if parent is None or parent is self._scope.node:
                return list(dict.fromkeys([*found, *self._on_entry]))
            if not isinstance(parent, ast.If):  # a loop comes round again, and a `try` is left anywhere
                found += self._inside.get(parent, ())
            statement = parent

    def _index(self, binding: Binding, statement: ast.stmt | None) -> None:
        while statement is not None and statement is not self._scope.node:
            _, block, parent = self._places[statement]
            if statement not in self._inside:
                self._holders[id(block)].append(statement)
            self._inside[statement].append(binding)
            statement = parent

    def _look_back(self, block: list[ast.stmt], end: ast.stmt | None, found: list[Binding]) -> bool:
        """Add the bindings of `block` that reach `end`, or its own end. True if nothing from before it does."""
        holders = self._holders.get(id(block), [])
        count = len(holders) if end is None else bisect_left(holders, _start(end), key=_start)
        for index in reversed(range(count)):
            holder = holders[index]
            if isinstance(holder, ast.If):
                closed = [self._closes(branch, found) for branch in (holder.body, holder.orelse)]
                if all(closed):
                    return True
            else:
                found += self._inside[holder]
                if isinstance(holder, _SIMPLE):
                    return True
        return False

    def _closes(self, branch: list[ast.stmt], found: list[Binding]) -> bool:
        leaves = bool(branch) and isinstance(branch[-1], (ast.Return, ast.Raise))
        return leaves or self._look_back(branch, None, found)


def _start(statement: ast.stmt) -> tuple[int, int]:
    return statement.lineno, statement.col_offset
