"""What the source shows of an expression that is not itself private. Annotations show nothing: none is enforced."""

import ast
from dataclasses import replace

from cula_core.source.editing.code import Code
from cula_core.source.migrate.rewriter import Rewriter
from cula_core.source.migrate.values import WIDTHS, Number, Type, Value, as_it_is, is_float, signed

_KEEP_THE_TYPE = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.BitAnd, ast.BitOr, ast.BitXor)


def public(rewriter: Rewriter, node: ast.expr) -> Value:
    same = rewriter.around(node)
    match node:
        case ast.Call(func=ast.Attribute(attr="ir_value", value=owner), args=[]):
            inner, code = rewriter.value(owner), rewriter.same(owner)
            if inner.kind not in ("unknown", "scalar", "integer", "vector"):
                return as_it_is(same)
            exact = inner.exact and inner.code == code
            return replace(inner, code=code, same=same, exact=exact, converted=False, static=None)
        case (
            ast.Call(func=ast.Attribute(attr="to_llvm_ptr", value=owner))
            | ast.Attribute(attr="llvm_ptr", value=owner)
        ):
            return Value(rewriter.same(owner), same, "pointer")
        case ast.Call(func=ast.Attribute(attr="toint")):
            return Value(same, same, "integer")
        case ast.Call(func=function) if dtype := rewriter.dtype_named(function):
            return Value(same, same, "scalar", dtype, exact=True)
        case ast.Attribute(attr="mlir_type", value=owner):
            dtype = rewriter.dtype_named(owner)
            computed = None if dtype else rewriter.same(owner).tight
            return Value(same, same, static=Type("scalar", dtype and signed(dtype), computed))
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return Value(same, same, static=Number(same.text))
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
            return Value(same, same, static=Number(same.text))
        case ast.BinOp(op=operator, left=left, right=right) if isinstance(operator, _KEEP_THE_TYPE):
            return _arithmetic(rewriter, same, left, right)
    return as_it_is(same)


def wrapper(rewriter: Rewriter, node: ast.Call, argument: ast.expr) -> Value:
    """`Int32(x)` or `TensorSSA(x, ...)`, where `x` may now be a DSL value."""
    dtype = rewriter.dtype_named(node.func)
    inner = rewriter.value(argument, dtype)
    is_ready = inner.converted and inner.traced
    if dtype and is_ready and inner.exact and inner.kind == "scalar" and inner.dtype == dtype:
        code = inner.code
    elif is_ready and (_constructs_alike(dtype, inner) if dtype else inner.kind in ("vector", "elements")):
        others = (each for each in (node.func, *node.args[1:], *(k.value for k in node.keywords)))
        code = rewriter.text.piece(
            node, [(argument, inner.code), *((each, rewriter.same(each)) for each in others)]
        )
    else:
        code = rewriter.around(node)
    if dtype is None:
        return Value(code, code, converted=inner.converted)
    return Value(code, code, "scalar", dtype, exact=True, traced=inner.converted, converted=inner.converted)


def _constructs_alike(dtype: str, inner: Value) -> bool:
    """Whether `dtype(x)` is the same for the DSL scalar as for the raw one, which extends by `dtype`'s sign."""
    if inner.kind not in ("scalar", "elements"):
        return False
    if inner.dtype is None:  # it is a float or a signed integer
        return dtype == signed(dtype)
    if is_float(dtype) or is_float(inner.dtype):
        return is_float(inner.dtype)
    return dtype == "Boolean" or WIDTHS[inner.dtype] >= WIDTHS[dtype]


def _arithmetic(rewriter: Rewriter, code: Code, *operands: ast.expr) -> Value:
    """`a + b` keeps a type of 32 bits or more, if both have it or one is a small integer literal."""
    values = [
        rewriter.value(operand)
        for operand in operands
        if not (isinstance(operand, ast.Constant) and type(operand.value) is int and operand.value < 1 << 31)
    ]
    classes = {signed(each.dtype or "") if each.kind == "scalar" else "" for each in values}
    dtype = classes.pop() if len(classes) == 1 else ""
    return Value(code, code, "scalar", dtype) if WIDTHS.get(dtype, 0) >= 32 else as_it_is(code)
