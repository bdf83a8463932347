"""Rules that are written as a pair: the private call, and the call of the op that replaces it.

    "redux_sync(val, kind, mask, *, nan)"   becomes   "redux({val:signed}, op={kind:word}, nan={nan:flag}) -> like"

On the left, `a/b` is a parameter's name in different releases, and `...` a result type that some of them take. On
the right, `{name:kind}` is an argument in one of the `_KINDS`, which is left out if the call does not give it, and
`{name|0}` has a default. After `->` comes the result's class, `like` the first number's, or `unused`.
"""

import ast
import re
from collections.abc import Callable, Mapping
from typing import Any

from cula_core.dsl import modifiers
from cula_core.source.editing.code import Code, Piece, fill, plain
from cula_core.source.lint import forms
from cula_core.source.migrate.site import Site, is_none, quoted
from cula_core.source.migrate.values import Member, Stays, Value, signed, unsigned

_FIELD = re.compile(
    r"(?:(?P<keyword>\w+)=)?\{(?P<name>\w+)(?::(?P<kind>[\w:]+))?(?:\|(?P<default>[^{}]+))?\}"
)

# The op's call, or a parameter that takes an enum and the call for each of its members.
Template = str | tuple[str, Mapping[str, str]]


def rules(dialect: str, table: Mapping[str, Template]) -> dict[str, Callable[[Site], Value]]:
    """A rule for each pair. `a/b(...)` stands for two functions that take the same arguments."""

    def rule(parameters: str, template: Template) -> Callable[[Site], Value]:
        return lambda site: written(site, template, arguments(site, parameters))

    found: dict[str, Callable[[Site], Value]] = {}
    for head, template in table.items():
        names, _, parameters = head.removesuffix(")").partition("(")
        found |= {f"{dialect}.{name}": rule(parameters, template) for name in names.split("/")}
    return found


def arguments(site: Site, parameters: str) -> dict[str, Any]:
    positional, _, keywords = parameters.replace(",", " ").partition("*")
    return site.arguments(positional.replace("...", ""), keywords, typed="..." in positional)


def written(site: Site, template: Template, given: Mapping[str, Any]) -> Value:
    """The value of `template` for the arguments `given`."""
    if not isinstance(template, str):
        member = site.member(given[template[0]])
        if member not in template[1]:
            raise Stays(f"the op has no form for `{member}`")
        template = template[1][member]
    text, _, result = template.partition(" -> ")
    code = op_call(site, text, given)
    if result == "like":
        field = next(each for each in _FIELD.finditer(text) if each["kind"] in ("signed", "unsigned"))
        dtype = _class_of(site, given[field["name"]], field["kind"])
        return (
            site.scalar(code, dtype) if dtype else site.vector(site.helper("typed", code), None, "elements")
        )
    if result == "unused":
        return Value(code, None, "nothing", converted=True)
    return site.scalar(code, result) if result else site.effect(code)


def op_call(site: Site, text: str, given: Mapping[str, Any], **keywords: Any) -> Code:
    """The call that `text` describes, with further `keywords`."""
    op, _, listed = text.removesuffix(")").partition("(")
    codes: list[Piece] = []
    parameters = list(forms.parameters_of(op))
    for position, argument in enumerate(filter(None, listed.split(", "))):
        field = _FIELD.fullmatch(argument)
        if field is None:
            codes.append(argument)
            continue
        node, keyword = given[field["name"]], field["keyword"]
        code = field["default"] and plain(field["default"])
        if node and field["kind"] == "word":
            code = word(site, node, op, keyword or parameters[position], is_optional=bool(keyword))
        elif node:
            code = _KINDS[field["kind"]](site, node)
        if code:
            codes.append(fill("{}={}", keyword, code) if keyword else code)
    site.keep_order(*(given[each["name"]] for each in _FIELD.finditer(listed)))
    return site.call(f"ops.{op}", *codes, **keywords)


def word(site: Site, node: ast.expr, op: str, parameter: str, *, is_optional: bool = True) -> Code | None:
    """An enum's member as the modifier of an op, or None if that may be left out."""
    default, member = forms.parameters_of(op)[parameter], site.value(node).static
    if not isinstance(member, Member):
        fallback = [default.replace("'", '"')] if default and default != "None" else []
        return site.helper("modifier", site.same(node), *fallback)
    spelled = modifiers.spelled(member.name)
    if repr(spelled) not in (forms.choices_of(op, parameter) or ()):
        raise Stays(f"the op has no form for `{member.name}`")
    return None if is_optional and repr(spelled) == default else quoted(spelled)


def flag(site: Site, node: ast.expr | None) -> Code | None:
    if node is None or isinstance(node, ast.Constant):
        return plain("True") if node and node.value else None
    return fill("bool({})", site.same(node))


def address(site: Site, node: ast.expr, space: str | None = None) -> Code:
    """An LLVM pointer as ops take it. An integer address will do where the op knows its `space`."""
    value = site.value(node)
    is_fitting = value.kind == "address" and value.space == space and value.dtype in _ADDRESSES.get(space, ())
    return value.code if value.kind == "pointer" or is_fitting else site.helper("pointer", site.same(node))


def _operand(site: Site, node: ast.expr) -> Code:
    """An operand, which may be written `x if condition else None`."""
    if isinstance(node, ast.IfExp) and is_none(node.orelse):
        return site.rewriter.text.piece(
            node, [(node.body, site.operand(node.body)), (node.test, site.same(node.test))]
        )
    return site.operand(node)


def _class_of(site: Site, node: ast.expr, sign: str) -> str | None:
    value = site.value(node)
    return (
        (unsigned if sign == "unsigned" else signed)(value.dtype)
        if value.kind == "scalar" and value.dtype
        else None
    )


def _with_sign(sign: str, site: Site, node: ast.expr) -> Code:
    """An operand whose sign chooses the instruction."""
    if dtype := _class_of(site, node, sign):
        return site.cast(node, dtype)
    return site.helper("typed", site.operand(node), *["unsigned=True"] * (sign == "unsigned"))


def _matrix(site: Site, node: ast.expr) -> Code:
    """A matrix descriptor, or a pointer into tensor memory."""
    value = site.value(node)
    if value.kind == "scalar":
        return value.code
    return value.code if value.kind == "pointer" else site.helper("pointer", site.same(node))


def _registers(site: Site, node: ast.expr) -> Code:
    """A scalar or a vector as a group of registers."""
    value = site.value(node)
    if value.kind == "scalar":
        return fill("({},)", value.code)
    return value.code if value.kind == "vector" and value.exact else site.helper("flat", site.operand(node))


def _choice(condition: Code, first: str, second: str) -> Code:
    return (
        quoted(first)
        if condition.text == "True"
        else fill("{} if {} else {}", quoted(first), condition, quoted(second))
    )


def _saturation(site: Site, node: ast.expr) -> Code:
    if site.member(node) not in ("NONE", "SATFINITE"):
        raise Stays(f"the op has no form for `{site.member(node)}`")
    return quoted(site.member(node) == "SATFINITE")


def _transposed(site: Site, node: ast.expr) -> Code | None:
    if isinstance(member := site.value(node).static, Member):
        return plain("True") if member.name == "col" else None
    return fill('{} == "col"', site.helper("modifier", site.same(node)))


def _tiled(site: Site, node: ast.expr) -> None:
    """A mode, or a list of offsets for another mode, which only confirms what the op does."""
    is_list = isinstance(node, (ast.List, ast.Tuple))
    if site.items(node) if is_list else site.member(node) != "TILE":
        raise Stays("the op has only the tiled mode")


_ADDRESSES: dict[str | None, tuple[str | None, ...]] = {
    "tmem": ("Int32", "Uint32"),
    "shared": ("Int32", "Uint32"),
}
_KINDS: dict[str | None, Callable[[Site, ast.expr], Code | None]] = {
    None: _operand,
    "same": lambda site, node: site.same(node),
    "flag": flag,
    # Ops are aligned unless told otherwise, and NVVM's calls the other way round.
    "aligned": lambda site, node: (
        None if flag(site, node) == plain("True") else flag(site, node) or plain("False")
    ),
    "relaxed": lambda site, node: (is_set := flag(site, node)) and _choice(is_set, "relaxed", "release"),
    "saturation": _saturation,
    "signed": lambda site, node: _with_sign("signed", site, node),
    "unsigned": lambda site, node: _with_sign("unsigned", site, node),
    "pointer": address,
    "shared": lambda site, node: address(site, node, "shared"),
    "tmem": lambda site, node: address(site, node, "tmem"),
    "matrix": _matrix,
    "registers": _registers,
    "words": lambda site, node: fill(
        '[{}(word, "r") for word in {}]', site.ours("compat.register"), site.same(node).tight
    ),
    "transposed": _transposed,
    "tiled": _tiled,
}
