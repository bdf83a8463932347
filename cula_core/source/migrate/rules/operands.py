"""The operands of inline asm. `inline_ptx` picks a register by the operand's class, so that must fit its letter."""

import ast
from typing import NamedTuple

from cula_core.source.editing.code import Code, fill
from cula_core.source.lint.instructions import CARRIED
from cula_core.source.migrate.site import Site, quoted
from cula_core.source.migrate.values import WIDTHS, is_float, signed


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


def in_register(site: Site, node: ast.expr, letter: str) -> Code:
    """An operand as a DSL value of a class that fits its register."""
    value = site.value(node)
    if value.kind == "scalar" and fits(value.dtype, letter):
        return value.code
    if value.kind in ("pointer", "integer") and letter in "rl":
        address = fill("{}.toint()", value.code.tight) if value.kind == "pointer" else value.code
        return fill("{}({})", site.dsl(CARRIED[letter]), address)
    return site.helper("register", site.operand(node), quoted(letter))


def in_registers(site: Site, node: ast.expr, letters: list[str]) -> Code | None:
    """A list of operands, unpacked, or None unless it is a comprehension whose registers are alike."""
    if len(set(letters)) != 1 or not isinstance(node, (ast.ListComp, ast.GeneratorExp)):
        return None
    parts = [(node.elt, in_register(site, node.elt, letters[0]))]
    for loop in node.generators:
        parts += ((each, site.same(each)) for each in (loop.iter, *loop.ifs))
    return fill("*{}", site.rewriter.text.piece(node, parts))


def as_class(site: Site, node: ast.expr, dtype: str, letter: str) -> Code:
    """An operand as exactly a `dtype`, with the bits that it has in its register."""
    value = site.value(node, dtype)
    if value.kind == "scalar" and value.dtype and signed(value.dtype) == signed(dtype):
        return site.cast(node, dtype)
    code = in_register(site, node, letter)
    held = value.dtype if code == value.code else CARRIED[letter]
    if held == dtype:
        return code
    if signed(held or "") == signed(dtype):
        return fill("{}({})", site.dsl(dtype), code)
    return site.helper("bitcast", code, site.dsl(dtype))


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
