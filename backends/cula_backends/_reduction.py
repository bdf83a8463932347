"""The type and operand of `red`, as CuTe and Primitives both take them."""

from typing import Any

from cutlass import BFloat16, Float

from cula_core.plugin import raw


def reduction_type(op: str, value: Any) -> str:
    """The PTX type with which `op` applies to a scalar, or to each member of a tuple."""
    dtype = type(value[0] if isinstance(value, tuple) else value)
    if issubclass(dtype, Float):
        letter = "bf" if dtype is BFloat16 else "f"
    elif op in ("and", "or", "xor"):
        letter = "b"
    else:
        letter = "s" if dtype.signed and op != "add" else "u"
    return f"{letter}{dtype.width}"


def reduction_operand(value: Any) -> Any:
    """A scalar as it is, and a tuple as a vector."""
    return raw.to_vector(value) if isinstance(value, tuple) else value
