"""One private call or reference, and the means with which a rule writes its replacement."""

import ast
import math
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from cula_core.source.editing import code
from cula_core.source.editing.code import Code, Piece, fill, plain
from cula_core.source.migrate.rewriter import Rewriter
from cula_core.source.migrate.values import Kind, Member, Number, Stays, Type, Value, signed

# A new call is wrapped at this column, unless it was on a longer line already.
_WIDTH = 100
# `use_intrinsic` chose between two ways to the same instruction.
_IGNORED = ("loc", "ip", "use_intrinsic")
_HARMLESS = re.compile(
    r"enumerate|hex|int|isinstance|len|list|max|min|range|str|zip"
    r"|.*\.(format|ir_value|join|load|lower|replace|to|to_llvm_ptr|toint)"
    r"|cutlass\..*(const_expr|range_constexpr|size)"
)


class Site:
    """`name` is what it reaches, such as `llvm.inline_asm`, and `want` the class that its consumer makes."""

    def __init__(self, rewriter: Rewriter, node: ast.expr, want: str | None = None) -> None:
        self.rewriter, self.module, self.node, self.want = rewriter, rewriter.module, node, want
        self.strings = rewriter.patch.strings
        self.reference = node.func if isinstance(node, ast.Call) else node
        self.name = rewriter.references[self.reference]

    # Reading the call

    def arguments(self, positional: str, keywords: str = "", *, typed: bool = False) -> dict[str, Any]:
        """The call's arguments by name, and None for each that is left out or is `None`.

        A name lists its spellings in all releases, as `val/r`. With `typed`, a result type may come first.
        """
        call: Any = self.node
        given, required = list(call.args), len(positional.split())
        if any(isinstance(each, ast.Starred) for each in given) or not all(
            each.arg for each in call.keywords
        ):
            raise Stays("its arguments are unpacked with * or **")
        names = [name.split("/") for name in f"{positional} {keywords}".split()]
        named = sum(any(each.arg in spellings for spellings in names[:required]) for each in call.keywords)
        if typed and len(given) + named > required:
            del given[:1]
        if len(given) > required:
            raise Stays("it has more positional arguments than this call has in any known release")
        found: dict[str, Any] = {spellings[0]: None for spellings in names}
        found |= zip(list(found), given, strict=False)
        for keyword in call.keywords:
            name = next((spellings[0] for spellings in names if keyword.arg in spellings), None)
            if name:
                found[name] = keyword.value
            elif keyword.arg not in (*_IGNORED, "res" if typed else "") and not is_none(keyword.value):
                raise Stays(f"its argument `{keyword.arg}` has no public counterpart")
        if missing := [spellings[0] for spellings in names[:required] if not found[spellings[0]]]:
            raise Stays(f"it lacks the argument `{missing[0]}`")
        self.keep_order(*found.values())
        return {name: None if is_none(node) else node for name, node in found.items()}

    def inner(self, node: ast.expr, name: str) -> "Site | None":
        """`node` as a site, if it calls the private function `name`."""
        is_call = isinstance(node, ast.Call) and self.rewriter.references.get(node.func) == name
        return Site(self.rewriter, node) if is_call else None

    def value(self, node: ast.expr, want: str | None = None) -> Value:
        return self.rewriter.value(node, want)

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
        """The name of an enum's member."""
        found = self.value(node).static
        if not isinstance(found, Member):
            raise Stays(f"the source does not show which member `{_excerpt(node)}` is")
        return found.name

    def number(self, node: ast.expr) -> Any:
        """The literal number behind a constant such as `Int32(31).ir_value()`."""
        match node:
            case ast.Call(func=ast.Attribute(attr="ir_value", value=owner)):
                return self.number(owner)
            case ast.Call(func=function, args=[inner]) if self.rewriter.dtype_named(function):
                return self.number(inner)
        found = self.value(node).static
        if not isinstance(found, Number):
            raise Stays(f"the source does not show which number `{_excerpt(node)}` is")
        return ast.literal_eval(found.text)

    def items(self, node: ast.expr) -> list[ast.expr]:
        """The items of a list display."""
        if not isinstance(node, (ast.List, ast.Tuple)) or any(isinstance(e, ast.Starred) for e in node.elts):
            raise Stays(f"the source does not show the items of `{_excerpt(node)}`")
        return node.elts

    def index(self, node: ast.expr) -> Code:
        """The one item of a list of positions or sizes."""
        if len(self.items(node)) != 1:
            raise Stays("only one dimension is converted")
        return self.same(self.items(node)[0])

    # What a replacement must keep

    def has_effects(self, node: ast.expr | None) -> bool:
        """Whether `node` calls anything that might notice when, or how often, it is evaluated."""
        for call in (each for each in (ast.walk(node) if node else ()) if isinstance(each, ast.Call)):
            name = self.module.path(call.func) or getattr(
                call.func, "id", f".{getattr(call.func, 'attr', '')}"
            )
            private = self.rewriter.references.get(call.func, "")
            is_pure = private.startswith(("arith.", "vector.", "math.")) or (
                private and self.value(call).static
            )
            if not (_HARMLESS.fullmatch(name) or self.rewriter.dtype_named(call.func) or is_pure):
                return True
        return False

    def keep_order(self, *nodes: ast.expr | None) -> None:
        """Require that evaluating arguments in this order is like evaluating them as they are written."""
        given = [node for node in nodes if node]
        if given != sorted(given, key=self.rewriter.text.start):
            given = list(filter(self.has_effects, given))
            if given != sorted(given, key=self.rewriter.text.start):
                raise Stays("several of its arguments call functions, and their order would change")

    @cached_property
    def placement(self) -> dict[str, Code]:
        keywords = getattr(self.node, "keywords", ())
        return {each.arg: self.same(each.value) for each in keywords if each.arg in ("loc", "ip")}

    @cached_property
    def is_in_place(self) -> bool:
        """Whether a replacement may drop `ip`: it has none, or a wrapper's own, which no caller here sets."""
        ip = next((each.value for each in getattr(self.node, "keywords", ()) if each.arg == "ip"), None)
        is_parameter = isinstance(ip, ast.Name) and all(
            isinstance(o, ast.arg) for o in self.module.origins(ip)
        )
        return is_none(ip) or (is_parameter and not self.rewriter.sets_insertion_points)

    def require_current_place(self) -> None:
        if not self.is_in_place:
            raise Stays("it may be emitted at an insertion point of its own, which its replacement cannot be")

    # Writing operands

    def same(self, node: ast.expr) -> Code:
        return self.rewriter.same(node)

    def operand(self, node: ast.expr) -> Code:
        """A scalar or a vector for a function that takes both DSL and raw values."""
        value = self.value(node)
        is_number = value.kind in ("unknown", "scalar", "integer", "vector", "elements")
        return value.code if is_number else self.same(node)

    def cast(self, node: ast.expr, dtype: str) -> Code:
        """An operand that has the MLIR type of `dtype`, as a `dtype` that may hold a Python number."""
        value = self.value(node, dtype)
        if dtype == "Uint64":  # CuTeDSL 4.4 cannot emit such a number above 2**63
            return self.traced(node, dtype)
        if value.exact and value.dtype == dtype:
            return value.code
        inner = value.static.text if isinstance(value.static, Number) else self.operand(node)
        return fill("{}({})", self.dsl(dtype), inner)

    def traced(self, node: ast.expr, dtype: str) -> Code:
        """The same, as a `dtype` that holds a traced value."""
        value = self.value(node, dtype)
        if value.traced and value.exact and value.dtype == dtype:
            return value.code
        return fill("{}({})", self.dsl(dtype), value.code if value.traced else self.same(node))

    # Writing calls

    def public(self, path: str) -> Code:
        """How this place spells a public name."""
        return self.rewriter.patch.imports.spell(path, self.reference)

    def dsl(self, dtype: str) -> Code:
        return self.public(f"cutlass.{dtype}")

    def ours(self, path: str) -> Code:
        """A name of cula-core, such as `ops.ex2` or `inline_ptx`."""
        first, dot, rest = path.partition(".")
        return fill("{}{}", self.public(f"cula_core.{first}"), dot + rest)

    def element(self, of: Type) -> Code:
        """The DSL class of a scalar type, or of a vector's elements."""
        return of.computed or self.dsl(of.dtype or "")

    def preferred(self, dtype: str) -> str:
        """`dtype`, with the sign that the consumer wants."""
        return self.want if self.want and signed(self.want) == signed(dtype) else signed(dtype)

    def helper(self, name: str, *arguments: Piece) -> Code:
        """A call of a function of `compat` around an operand or a result, on one line."""
        return code.call(self.ours(f"compat.{name}"), arguments, math.inf)

    def call(
        self, path: str, /, *arguments: Piece, comments: Sequence[list[str]] = (), **keywords: Piece | None
    ) -> Code:
        """A call of a function of cula-core, with this site's `loc` and `ip`. None leaves a keyword out."""
        listed = (fill("{}={}", key, value) for key, value in (keywords | self.placement).items() if value)
        return self.layout(self.ours(path), [*arguments, *listed], comments)

    def layout(self, function: Code, arguments: Sequence[Piece], comments: Sequence[list[str]] = ()) -> Code:
        first = self.node
        while isinstance(parent := self.module.parents[first], ast.Call) and self.rewriter.dtype_named(
            parent.func
        ):
            first = parent
        line = self.rewriter.text.lines[first.lineno - 1]
        is_long_line = self.node.lineno == self.node.end_lineno and len(line) > _WIDTH
        return code.call(
            function, arguments, math.inf if is_long_line else _WIDTH - first.col_offset, comments
        )

    # The results of rules

    def scalar(self, text: Code, dtype: str | None, *, exact: bool = True) -> Value:
        """The value of `text`, a traced DSL scalar. Without a `dtype` it is a float or a signed integer.

        A raw integer has no sign, and behaves as a signed one.
        """
        is_plain = not dtype or (exact and dtype == signed(dtype))
        same = fill(
            "{}.ir_value()", text.tight if is_plain else fill("{}({})", self.dsl(signed(dtype or "")), text)
        )
        return Value(text, same, "scalar", dtype, exact and dtype is not None, traced=True, converted=True)

    def vector(self, text: Code, dtype: str | None = None, kind: Kind = "vector") -> Value:
        """The value of `text`, a `TensorSSA`, which promotes numbers by other rules than a raw vector."""
        return Value(
            text, self.helper("raw", text), kind, dtype, kind == "vector", traced=True, converted=True
        )

    def like(self, text: Code, *operands: ast.expr, dtype: str | None = None) -> Value:
        """The value of `text`, from `compat`, which has the type of `operands`, or their shape and `dtype`."""
        values = [self.value(each) for each in operands]
        dtype = dtype or next((signed(each.dtype) for each in values if each.dtype), None)
        kinds = {each.kind for each in values}
        if kinds & {"scalar", "integer"}:
            return self.scalar(text, dtype)
        return self.vector(text, dtype, "vector" if "vector" in kinds else "elements")

    def effect(self, text: Code) -> Value:
        """The value of `text`, which gives None where the original gave an MLIR operation."""
        is_dropped = isinstance(self.module.parents[self.node], (ast.Return, ast.Lambda))
        return Value(text, text if is_dropped else None, "nothing", converted=True)

    def static(self, static: Type | Member, same: Code | None = None) -> Value:
        return Value(same or self.rewriter.untouched(self.node), same, converted=True, static=static)


def quoted(word: object) -> Code:
    """A modifier's value as source."""
    return plain(f'"{word}"' if isinstance(word, str) else str(word))


def is_none(node: ast.expr | None) -> bool:
    return node is None or (isinstance(node, ast.Constant) and node.value is None)


def _excerpt(node: ast.expr) -> str:
    text = ast.unparse(node)
    return text if len(text) <= 40 else f"{text[:37]}..."
