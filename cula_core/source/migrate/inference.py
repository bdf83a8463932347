"""What the source shows of an expression that is not itself converted."""

import ast
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cula_core.source.migrate.code import tight
from cula_core.source.migrate.flow import Binding
from cula_core.source.migrate.values import WIDTHS, Type, Value, signed

if TYPE_CHECKING:
    from cula_core.source.migrate.rewriter import Rewriter

_KEEP_THE_TYPE = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.BitAnd, ast.BitOr, ast.BitXor)


def is_raw_view(node: ast.expr) -> bool:
    """Whether `node` is `x.ir_value()`, `x.llvm_ptr` or `x.mlir_type`."""
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Attribute) and node.func.attr in ("ir_value", "to_llvm_ptr")
    return isinstance(node, ast.Attribute) and node.attr in ("llvm_ptr", "mlir_type")


def of_origin(rewriter: "Rewriter", origin: Any) -> Value:
    """What a variable gets from one of its bindings."""
    if isinstance(origin, ast.expr):
        return rewriter.value(origin)
    annotation = origin.annotation if isinstance(origin, ast.arg) else None
    return Value("", "", declared=_annotated(rewriter, annotation) if annotation else None)


def plain(rewriter: "Rewriter", node: ast.expr) -> Value:
    same = rewriter.verbatim(node)
    match node:
        case ast.Call(func=ast.Attribute(attr="ir_value", value=owner), args=[]):
            inner, code = rewriter.value(owner), rewriter.code(owner)
            if inner.kind not in ("unknown", "scalar", "integer", "vector"):
                return Value(same, same)
            exact = inner.exact and inner.code == code
            return replace(inner, code=code, same=same, exact=exact, converted=False, static=None)
        case (
            ast.Call(func=ast.Attribute(attr="to_llvm_ptr", value=owner))
            | ast.Attribute(attr="llvm_ptr", value=owner)
        ):
            return Value(rewriter.code(owner), same, "pointer")
        case ast.Call(func=ast.Attribute(attr="toint")):
            return Value(same, same, "integer")
        case ast.Call(func=function) if dtype := rewriter.dtype_named(function):
            return Value(same, same, "scalar", dtype, exact=True)
        case ast.Attribute(attr="mlir_type", value=owner):
            dtype = rewriter.dtype_named(owner)
            computed = None if dtype else tight(rewriter.code(owner))
            return Value(same, same, static=Type("scalar", dtype and signed(dtype), computed))
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return Value(same, same, static=same)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
            return Value(same, same, static=same)
        case ast.BinOp(op=operator, left=left, right=right) if isinstance(operator, _KEEP_THE_TYPE):
            return _arithmetic(rewriter, same, left, right)
        case ast.Call(func=ast.Name(id=name)):
            return Value(same, same, declared=_returned(rewriter, rewriter.flow.scope(node).lookup(name)))
    return Value(same, same)


def _arithmetic(rewriter: "Rewriter", code: str, *operands: ast.expr) -> Value:
    """`a + b` keeps a class of 32 bits or more, if both have it or one is a small integer literal."""
    values = [
        rewriter.value(operand)
        for operand in operands
        if not (isinstance(operand, ast.Constant) and type(operand.value) is int and operand.value < 1 << 31)
    ]
    classes = {signed((each.dtype if each.kind == "scalar" else each.declared) or "") for each in values}
    dtype = classes.pop() if len(classes) == 1 else ""
    if WIDTHS.get(dtype, 0) < 32:
        return Value(code, code)
    if all(each.kind == "scalar" for each in values):
        return Value(code, code, "scalar", dtype)
    return Value(code, code, declared=dtype)


def _returned(rewriter: "Rewriter", bindings: list[Binding]) -> str | None:
    """The class that a function of this file says it returns."""
    origin, function = bindings[0] if len(bindings) == 1 else (None, None)
    if origin or not isinstance(function, ast.FunctionDef) or function.returns is None:
        return None
    rewriter.flow.enter(function)
    return _annotated(rewriter, function.returns)


def _annotated(rewriter: "Rewriter", annotation: ast.expr) -> str | None:
    """The one DSL class in `Int32`, `int | Int32` or `Optional[Int32]`."""
    match annotation:
        case ast.BinOp(op=ast.BitOr(), left=left, right=right):
            choices = [each for each in (left, right) if ast.unparse(each) not in ("int", "float", "None")]
            return _annotated(rewriter, choices[0]) if len(choices) == 1 else None
        case ast.Subscript(value=generic, slice=inner) if rewriter.flow.path(generic) == "typing.Optional":
            return _annotated(rewriter, inner)
    return rewriter.dtype_named(annotation)
