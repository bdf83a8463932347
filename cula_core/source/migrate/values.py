"""What is known of an expression, and the two ways to write it after the migration."""

from dataclasses import dataclass
from typing import Literal

WIDTHS = {
    "Boolean": 1,
    **{f"{family}{width}": width for family in ("Int", "Uint") for width in (8, 16, 32, 64)},
    **{f"Float{width}": width for width in (16, 32, 64)},
    "BFloat16": 16,
}

Kind = Literal[
    "unknown",
    "scalar",
    "integer",  # a scalar of unknown width, such as a pointer's `toint()`
    "vector",
    "elements",  # a scalar or a vector
    "results",  # the struct of an asm with several outputs; `code` is a tuple
    "nothing",
    "pointer",  # an LLVM pointer; `code` is the `cute.Pointer`
    "address",  # an LLVM pointer; `code` is the integer
    "atom",  # an executable TMA atom; `code` is the `CopyAtom`
]


class Stays(Exception):
    """Why a use cannot be converted safely."""


@dataclass(frozen=True)
class Type:
    """An MLIR type. `dtype` is the name of a DSL class, and `computed` the code for one that is not known.

    `count` is the code for a vector's length. A struct has `members`, `count` times if that is set.
    """

    kind: Literal["scalar", "vector", "struct", "pointer", "tensor map"]
    dtype: str | None = None
    computed: str | None = None
    count: str | None = None
    members: tuple["Type", ...] = ()
    space: str | None = None
    align: int | None = None


@dataclass(frozen=True)
class Value:
    """`code` is for converted consumers, and is a DSL value where the original was a raw one.

    `same` gives just what the original gave, for all others; it is None if public names cannot give that.
    """

    code: str
    same: str | None
    kind: Kind = "unknown"
    dtype: str | None = None
    exact: bool = False  # `code` is an instance of `dtype`, not a raw value or one of the other sign
    declared: str | None = None  # the class that annotations give it, which nothing enforces
    converted: bool = False
    members: tuple["Value", ...] = ()
    space: str | None = None
    # What a consumer can write in place of a variable that holds it: a type, an enum's member or a number.
    static: Type | str | None = None


def is_float(dtype: str) -> bool:
    return "Float" in dtype


def signed(dtype: str) -> str:
    """The class that behaves as a raw value of this type does."""
    return dtype.replace("Uint", "Int")


def unsigned(dtype: str) -> str:
    return dtype.replace("Int", "Uint")
