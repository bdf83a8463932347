"""The rules, one module for each kind of private call. A rule gives a `Value`, or raises `Stays`."""

import ast
from collections.abc import Callable

from cula_core.source.migrate.rewriter import Rewriter
from cula_core.source.migrate.rules import (
    arithmetic,
    asm,
    inference,
    matrices,
    names,
    nvvm,
    pointers,
    types,
    vectors,
)
from cula_core.source.migrate.site import Site
from cula_core.source.migrate.values import Stays, Value

RULES: dict[str, Callable[[Site], Value]] = {
    name: rule
    for module in (arithmetic, asm, matrices, nvvm, pointers, types, vectors)
    for name, rule in module.RULES.items()
}


def translate(rewriter: Rewriter, node: ast.expr, want: str | None) -> Value:
    """The value of any expression but a variable."""
    if node in rewriter.references:
        return names.reference(Site(rewriter, node, want))
    if isinstance(node, ast.Call):
        if node.func in rewriter.references:
            return _call(Site(rewriter, node, want))
        if (inner := rewriter.wrapped(node)) and rewriter.is_convertible(inner):
            return inference.wrapper(rewriter, node, inner)
    return types.question(rewriter, node) or inference.public(rewriter, node)


def _call(site: Site) -> Value:
    if site.name not in RULES:
        return names.called(site)
    if any(isinstance(node, (ast.NamedExpr, ast.Yield, ast.Await)) for node in ast.walk(site.node)):
        raise Stays("an argument assigns or suspends, so the order of evaluation must stay")
    return RULES[site.name](site)
