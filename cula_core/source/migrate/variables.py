"""The local variables that could hold a DSL value in place of a raw one."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from cula_core.source.analysis.module import Module
from cula_core.source.analysis.scopes import Binding, Scope
from cula_core.source.editing.text import Text

_MOST_BINDINGS = 256


@dataclass(eq=False)
class Variable:
    """The assignments to a name that some use cannot tell apart. A name that is reused is several variables."""

    name: str


def changeable(module: Module, text: Text, references: Collection[ast.expr]) -> dict[ast.AST, Variable]:
    """Every occurrence of the variables that private calls read or give, and that hold nothing but raw values."""
    candidates = {
        (scope, name.id)
        for name in _near_calls(module, references)
        if (scope := module.scope(name).owner(name.id)) and scope.is_a(ast.FunctionDef)
    }
    candidates = {
        (scope, name)
        for scope, name in candidates
        if any(_is_raw(binding, references) for binding in scope.bindings.get(name, ()))
    }
    pattern = "|".join(sorted({re.escape(name) for _, name in candidates}))
    occurrences = defaultdict(list)
    for name in module.names_on(text.lines_with(rf"(?<![\w.])(?:{pattern})(?!\w)") if candidates else []):
        occurrences[module.scope(name).owner(name.id), name.id].append(name)
    found: dict[ast.AST, Variable] = {}
    for scope, word in candidates:
        for bindings, names in _webs(module, scope, word, occurrences[scope, word]):
            if bindings and all(_is_raw(binding, references) for binding in bindings):
                found |= dict.fromkeys(names, Variable(word))
    return found


def is_jit(statement: ast.AST) -> bool:
    """Whether `statement` defines a function that CuTeDSL preprocesses."""
    return any(
        re.search("jit|kernel", ast.unparse(each)) for each in getattr(statement, "decorator_list", ())
    )


def _near_calls(module: Module, references: Collection[ast.expr]) -> Iterator[ast.Name]:
    for reference in references:
        call = module.parents[reference]
        if isinstance(call, ast.Call) and call.func is reference:
            yield from (each for each in ast.walk(call) if isinstance(each, ast.Name))
            if isinstance(statement := module.parents[call], ast.Assign):
                yield from (each for each in statement.targets if isinstance(each, ast.Name))


def _is_raw(binding: Binding, references: Collection[ast.expr]) -> bool:
    """Whether `binding` is `name = ` a private call, `x.ir_value()`, `x.llvm_ptr` or `x.mlir_type`."""
    origin: Any = binding.origin
    if not (isinstance(binding.statement, ast.Assign) and binding.statement.value is origin):
        return False
    if len(binding.statement.targets) > 1:
        return False
    if isinstance(origin, ast.Attribute):
        return origin.attr in ("llvm_ptr", "mlir_type") or getattr(origin.value, "func", None) in references
    function = getattr(origin, "func", None)
    return function in references or getattr(function, "attr", None) in ("ir_value", "to_llvm_ptr")


def _webs(
    module: Module, scope: Scope, word: str, names: list[ast.Name]
) -> list[tuple[set[Binding], list[ast.Name]]]:
    """The groups of a name's bindings that share a use, each with its occurrences."""
    bindings, outer = scope.bindings[word], module.enclosing(scope.node)  # type: ignore[arg-type]
    # CuTeDSL carries a name through a traced branch or loop even where no use needs it, and wants one type for it.
    if len(bindings) > _MOST_BINDINGS or is_jit(scope.node) or any(is_jit(each) for each, _ in outer):
        return [(set(bindings), names)]
    webs: list[tuple[set[Binding], list[ast.Name]]] = []
    for name in names:
        statement, reached = module.statement(name), set()
        if not isinstance(name.ctx, ast.Store) or isinstance(statement, ast.AugAssign):
            reached.update(module.bindings(name))
        if not isinstance(name.ctx, ast.Load):
            reached.update(each for each in bindings if each.statement in (statement, None))
        joined = [web for web in webs if web[0] & reached]
        webs = [web for web in webs if not web[0] & reached]
        webs.append(
            (reached.union(*(web[0] for web in joined)), [name, *(n for web in joined for n in web[1])])
        )
    return webs
