"""The rules, one module for each kind of private call. A rule gives a `Value`, or raises `Stays`."""

import ast
from collections.abc import Callable

from cula_core.source.migrate.rules import arithmetic, asm, nvvm, pointers, types, vectors
from cula_core.source.migrate.rules.types import member, reference
from cula_core.source.migrate.site import Site
from cula_core.source.migrate.values import Stays, Value

__all__ = ["call", "member", "reference"]

_RULES: dict[str, Callable[[Site], Value]] = {
    name: rule
    for module in (arithmetic, asm, nvvm, pointers, types, vectors)
    for name, rule in module.RULES.items()
}


def call(site: Site) -> Value:
    if site.name not in _RULES:
        raise Stays("it has no public counterpart that is known to give the same code")
    if any(isinstance(node, (ast.NamedExpr, ast.Yield, ast.Await)) for node in ast.walk(site.node)):
        raise Stays("an argument assigns or suspends, so the order of evaluation must stay")
    return _RULES[site.name](site)
