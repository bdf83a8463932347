"""One private call or reference, and the means with which a rule writes its replacement."""

import ast
import math
import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from cula_core.source.migrate import code
from cula_core.source.migrate.values import Kind, Stays, Type, Value, signed

if TYPE_CHECKING:
    from cula_core.source.migrate.rewriter import Rewriter

# A new call is wrapped at this column, unless it was on a longer line already.
_WIDTH = 100
_HARMLESS = re.compile(
    r"enumerate|hex|int|isinstance|len|list|max|min|range|str|zip"
    r"|.*\.(format|ir_value|join|load|lower|replace|to|to_llvm_ptr|toint)"
    r"|cutlass\..*(const_expr|range_constexpr|size)"
)


class Site:
    """`name` is what it reaches, such as `llvm.inline_asm`, and `want` the class that its consumer makes."""

    def __init__(self, rewriter: "Rewriter", node: ast.expr, want: str | None = None) -> None:
        self.rewriter, self.flow, self.node, self.want = rewriter, rewriter.flow, node, want
        self.reference = node.func if isinstance(node, ast.Call) else node
        self.name = rewriter.references[self.reference]

    def arguments(self, positional: str, keywords: str = "", *, typed: bool = False) -> dict[str, Any]:
        """The call's arguments by name, and None for each that is left out or is `None`.

        A name lists its spellings in all releases, as `val/r`. With `typed`, a result type may come first.
        """
        call: Any = self.node
        given = list(call.args)
        if any(isinstance(each, ast.Starred) for each in given) or any(
            not each.arg for each in call.keywords
        ):
            raise Stays("its arguments are unpacked with * or **")
        if typed and given and isinstance(self.rewriter.value(given[0]).static, Type):
            del given[0]
        names = [name.split("/") for name in f"{positional} {keywords}".split()]
        if len(given) > len(positional.split()):
            raise Stays("it has more positional arguments than this call has in any known release")
        found: dict[str, Any] = {spellings[0]: None for spellings in names}
        found |= zip(list(found), given, strict=False)
        for keyword in call.keywords:
            name = next((spellings[0] for spellings in names if keyword.arg in spellings), None)
            if name:
                found[name] = keyword.value
            elif keyword.arg not in ("loc", "ip", "res" if typed else "") and not is_none(keyword.value):
                raise Stays(f"its argument `{keyword.arg}` has no public counterpart")
        if missing := [
            spellings[0] for spellings in names[: len(positional.split())] if not found[spellings[0]]
        ]:
            raise Stays(f"it lacks the argument `{missing[0]}`")
        self.keep_order(*found.values())
        return {name: None if is_none(node) else node for name, node in found.items()}

    def has_effects(self, node: ast.expr | None) -> bool:
        """Whether `node` calls anything that might notice the order in which it is evaluated."""
        for call in (each for each in (ast.walk(node) if node else ()) if isinstance(each, ast.Call)):
            name = self.flow.path(call.func) or getattr(call.func, "id", f".{getattr(call.func, 'attr', '')}")
            is_type = call.func in self.rewriter.references and self.value(call).static
            if not (_HARMLESS.fullmatch(name) or self.rewriter.dtype_named(call.func) or is_type):
                return True
        return False

    def keep_order(self, *nodes: ast.expr | None) -> None:
        """Require that evaluating arguments in this order is like evaluating them as they are written."""
        given = [node for node in nodes if node]
        if given != sorted(given, key=self.rewriter.source.start):
            given = list(filter(self.has_effects, given))
            if given != sorted(given, key=self.rewriter.source.start):
                raise Stays("several of its arguments call functions, and their order would change")

    def value(self, node: ast.expr, want: str | None = None) -> Value:
        return self.rewriter.value(node, want)

    def same(self, node: ast.expr) -> str:
        return self.rewriter.code(node)

    def operand(self, node: ast.expr) -> str:
        """A scalar or a vector for a function that takes both DSL and raw values."""
        value = self.value(node)
        is_number = value.kind in ("unknown", "scalar", "integer", "vector", "elements")
        return value.code if is_number else self.same(node)

    def cast(self, node: ast.expr, dtype: str) -> str:
        """An operand that has the MLIR type of `dtype`, as a `dtype`."""
        value = self.value(node, dtype)
        if value.exact and value.dtype == dtype:
            return value.code
        return f"{self.dsl(dtype)}({value.static if isinstance(value.static, str) else self.operand(node)})"

    def type(self, node: ast.expr, *kinds: str) -> Type:
        found = self.value(node).static
        if not isinstance(found, Type):
            raise Stays(f"the source does not show what the type `{_excerpt(node)}` is")
        if kinds and found.kind not in kinds:
            raise Stays(f"it is converted for a {' or '.join(kinds)} type, and this is a {found.kind}")
        return found

    def dtype(self, node: ast.expr) -> str:
        """The class of a scalar type."""
        found = self.type(node, "scalar").dtype
        if found is None:
            raise Stays(f"the source does not show what the type `{_excerpt(node)}` is")
        return found

    def member(self, node: ast.expr) -> str:
        """The lower-case name of an enum's member."""
        found = self.value(node).static
        if not (isinstance(found, str) and found[0].isalpha()):
            raise Stays(f"the source does not show which member `{_excerpt(node)}` is")
        return found

    def index(self, node: ast.expr) -> str:
        """The one item of a list of positions or sizes."""
        if not (isinstance(node, (ast.List, ast.Tuple)) and len(node.elts) == 1):
            raise Stays("only one dimension, written as a list of one item, is converted")
        if isinstance(node.elts[0], ast.Starred):
            raise Stays("its position is unpacked with *")
        return self.same(node.elts[0])

    def public(self, path: str) -> str:
        """How this place spells a public name."""
        return self.rewriter.imports.spell(path, self.reference)

    def dsl(self, dtype: str) -> str:
        return self.public(f"cutlass.{dtype}")

    def element(self, of: Type) -> str:
        """The DSL class of a scalar type, or of a vector's elements."""
        return of.computed or self.dsl(of.dtype or "")

    def preferred(self, dtype: str) -> str:
        """`dtype`, with the sign that the consumer wants."""
        return self.want if self.want and signed(self.want) == signed(dtype) else signed(dtype)

    def call(self, path: str, *arguments: str, comments: Sequence[list[str]] = (), **keywords: Any) -> str:
        """A call of a function of cula-core, with this site's `loc` and `ip`. None leaves a keyword out."""
        module, _, function = path.rpartition(".")
        name = (
            f"{self.public(f'cula_core.{module}')}.{function}" if module else self.public(f"cula_core.{path}")
        )
        listed = [f"{key}={value}" for key, value in (keywords | self.placement).items() if value is not None]
        return self.layout(name, [*arguments, *listed], comments)

    def layout(self, function: str, arguments: Sequence[str], comments: Sequence[list[str]] = ()) -> str:
        first, source = self.node, self.rewriter.source
        while isinstance(parent := self.flow.parents[first], ast.Call) and self.rewriter.dtype_named(
            parent.func
        ):
            first = parent
        is_long_line = (
            self.node.lineno == self.node.end_lineno and len(source.lines[first.lineno - 1]) > _WIDTH
        )
        return code.call(
            function, arguments, math.inf if is_long_line else _WIDTH - first.col_offset, comments
        )

    @cached_property
    def placement(self) -> dict[str, str]:
        keywords = getattr(self.node, "keywords", ())
        return {each.arg: self.same(each.value) for each in keywords if each.arg in ("loc", "ip")}

    def require_current_place(self) -> None:
        """For a replacement that takes no `ip`: only a wrapper's own, which no caller here sets, may go."""
        ip = next((each.value for each in getattr(self.node, "keywords", ()) if each.arg == "ip"), None)
        if ip is None or is_none(ip):
            return
        is_parameter = isinstance(ip, ast.Name) and all(isinstance(o, ast.arg) for o in self.flow.origins(ip))
        if not is_parameter or self.rewriter.imports.sets_insertion_points:
            raise Stays("it may be emitted at an insertion point of its own, which an operator cannot be")

    def scalar(self, text: str, dtype: str | None, kind: Kind = "scalar", exact: bool = True) -> Value:
        """The value of `text`, a DSL scalar. A raw integer has no sign, and behaves as a signed one."""
        as_raw = (
            text if not dtype or (exact and dtype == signed(dtype)) else f"{self.dsl(signed(dtype))}({text})"
        )
        same = f"{code.tight(as_raw)}.ir_value()"
        return Value(
            text, same, kind, dtype, exact and dtype is not None and kind == "scalar", converted=True
        )

    def vector(self, text: str, dtype: str | None = None) -> Value:
        """The value of `text`, a `TensorSSA`, which is a raw vector too."""
        return Value(text, text, "vector", dtype, converted=True)

    def effect(self, text: str) -> Value:
        """The value of `text`, which gives None where the original gave an MLIR operation."""
        is_dropped = isinstance(self.flow.parents[self.node], (ast.Return, ast.Lambda))
        return Value(text, text if is_dropped else None, "nothing", converted=True)

    def static(self, static: Type | str, same: str | None = None) -> Value:
        return Value(same or self.rewriter.untouched(self.node), same, converted=True, static=static)


def is_none(node: ast.expr | None) -> bool:
    return node is None or (isinstance(node, ast.Constant) and node.value is None)


def _excerpt(node: ast.expr) -> str:
    text = ast.unparse(node)
    return text if len(text) <= 40 else f"{text[:37]}..."
