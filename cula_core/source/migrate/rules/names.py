"""Private names that have a public twin: enums, classes, and functions that take the same arguments."""

import ast
import re

from cula_core.dsl.modifiers import ENUMS, RENAMED_MEMBERS
from cula_core.source.editing.code import Code, fill, plain
from cula_core.source.migrate.rules.types import NAMED
from cula_core.source.migrate.site import Site, quoted
from cula_core.source.migrate.values import Member, Stays, Value, rewritten
from cula_core.source.migrate.variables import is_jit

# `cute.math` offers these functions of `_mlir_helpers.math` under the same names.
_MATH = """
    abs acos add asin atan atan2 ceil clamp copysign cos div erf exp exp2 floor fma log log10 log2 max min mul
    neg pow rcp rem round rsqrt sin sqrt sub tan tanh trunc
""".split()  # noqa: SIM905


def reference(site: Site) -> Value:
    """A private name that is not called."""
    if site.module.is_annotation(site.node):
        # CuTeDSL checks a jit function's arguments with `isinstance`, which refuses `Any`.
        is_checked = is_jit(site.module.statement(site.node))
        return rewritten(plain("object") if is_checked else site.public("typing.Any"))
    if site.name in NAMED:
        return rewritten(fill("lambda: {}.mlir_type", site.dsl(NAMED[site.name])).loose)
    twin = _twin(site)
    if member := re.fullmatch(r"\w+\.[A-Z]\w+\.(\w+)", site.name):
        if member[1] != "isinstance" and not site.name.startswith("ir."):
            return site.static(Member(member[1]), twin)
    if twin is None:
        raise Stays("it is used as a value, and is not called")
    return rewritten(twin)


def called(site: Site) -> Value:
    """A call that has no rule of its own."""
    twin, call = _twin(site), site.node
    if twin is None or not isinstance(call, ast.Call):
        raise Stays("it has no public counterpart that is known to give the same code")
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return rewritten(
        site.rewriter.text.piece(call, [(call.func, twin), *((a, site.same(a)) for a in arguments)])
    )


def _twin(site: Site) -> Code | None:
    if not isinstance(getattr(site.reference, "ctx", None), ast.Load):
        return None
    dialect, name, *members = [*site.name.split("."), ""] if "." in site.name else ["", "", ""]
    rest = "".join(f".{each}" for each in members if each)
    if found := re.fullmatch(r"nvvm\.Tcgen05MMA(Collector(?:BBuffer|Op).*)", site.name):
        return site.ours(f"compat.{found[1]}")
    if name in ENUMS and ENUMS[name].dialect == dialect:
        # A `try` around an enum tells releases apart, and ours exists in all of them.
        around = site.module.enclosing(site.module.statement(site.node))
        is_probe = any(isinstance(each, ast.Try) and block is each.body for each, block in around)
        return None if is_probe or members[0] in RENAMED_MEMBERS else site.ours(f"compat.enums.{name}{rest}")
    if (dialect, name) == ("cute", "AddressSpace"):
        return site.ours(f"compat.AddressSpace{rest}")
    if found := re.fullmatch(r"nvvm\.(add|sub|mul|fma)_packed_f32x2", site.name):
        return site.helper("packed_f32x2", quoted(found[1]))
    if found := re.fullmatch(r"_mlir_helpers\.vector\.Vector\b(.*)", site.name):
        return fill("{}{}", site.public("cutlass.Vector"), found[1])
    if (function := site.name.removeprefix("_mlir_helpers.math.")) in _MATH:
        return fill("{}.math.{}", site.public("cutlass.cute"), function)
    return None
