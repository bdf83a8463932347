"""The operands of inline asm. `inline_ptx` picks a register by the operand's class, so that must fit its letter."""

import ast
from typing import NamedTuple

from cula_core.source.lint.instructions import CARRIED
from cula_core.source.migrate.code import tight
from cula_core.source.migrate.site import Site
from cula_core.source.migrate.values import WIDTHS, is_float


class Operand(NamedTuple):
    """One operand, or with `unpacked` a list of `size`."""

    node: ast.expr
    size: int
    unpacked: bool = False


def fits(dtype: str | None, letter: str) -> bool:
    """Whether `inline_ptx` puts a `dtype` in a register of this letter."""
    if dtype not in WIDTHS or WIDTHS[dtype or ""] != WIDTHS[CARRIED[letter]]:
        return False
    return letter == "h" or is_float(dtype or "") == is_float(CARRIED[letter])


def operands_of(node: ast.expr, count: int) -> list[Operand] | None:
    """The parts of a list of `count` operands, or None if the source does not show where each part ends."""
    parts = parts_of(node)
    unpacked = [part for part in parts if part.unpacked]
    rest = count - (len(parts) - len(unpacked))
    if len(unpacked) > 1 or rest < 0 or (rest and not unpacked):
        return None
    return [part._replace(size=rest) if part.unpacked else part for part in parts]


def in_register(site: Site, operand: Operand, letters: list[str]) -> str | None:
    """The code for an operand as a DSL value of its register's class, or None for a list of mixed letters."""
    node = operand.node
    if operand.unpacked:
        if len(set(letters)) != 1 or not isinstance(node, (ast.ListComp, ast.GeneratorExp)):
            return None
        parts = [(node.elt, in_register(site, Operand(node.elt, 1), letters) or "")]
        for loop in node.generators:
            parts += ((each, site.same(each)) for each in (loop.iter, *loop.ifs))
        return f"*{site.rewriter.source.piece(node, parts)}"
    value, letter = site.value(node), letters[0]
    dtype = value.dtype if value.kind == "scalar" else value.declared if value.kind == "unknown" else None
    if fits(dtype, letter):
        return value.code
    if value.kind in ("pointer", "integer") and letter in "rl":
        address = f"{tight(value.code)}.toint()" if value.kind == "pointer" else value.code
        return f"{site.dsl(CARRIED[letter])}({address})"
    return f'{site.public("cula_core.compat")}.register({site.operand(node)}, "{letter}")'


def parts_of(node: ast.expr) -> list[Operand]:
    """The operands and the lists that `+` and `*` join. The size of such a list is not known."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return parts_of(node.left) + parts_of(node.right)
    if not isinstance(node, (ast.List, ast.Tuple)):
        return [Operand(node, 0, unpacked=True)]
    groups = (
        parts_of(item.value) if isinstance(item, ast.Starred) else [Operand(item, 1)] for item in node.elts
    )
    return [part for group in groups for part in group]
