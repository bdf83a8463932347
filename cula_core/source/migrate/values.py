"""What is known of an expression, and the two ways to write it after the migration."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from cula_core.source.editing.code import Code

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
    "results",  # a struct; `code` is a tuple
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

    A vector has a `shape`. A struct has `members`, `times` over if that is set.
    """

    kind: Literal["scalar", "vector", "struct", "pointer", "tensor map"]
    dtype: str | None = None
    computed: Code | None = None
    shape: tuple[Code, ...] = ()
    members: tuple["Type", ...] = ()
    times: Code | None = None
    space: str | None = None
    align: Code | None = None


class Member(NamedTuple):
    """A member of one of MLIR's enums."""

    name: str


class Number(NamedTuple):
    """A literal number, as it is written."""

    text: str


@dataclass(frozen=True)
class Value:
    """`code` is for converted consumers, and is a DSL value where the original was a raw one.

    `same` gives just what the original gave, for all others; it is None if public names cannot give that.
    """

    code: Code
    same: Code | None
    kind: Kind = "unknown"
    dtype: str | None = None
    # `code` is an instance of `dtype` or a `TensorSSA`: not a raw value, nor one of the other sign.
    exact: bool = False
    # `code` is sure to hold a traced value. `Int32(3)` holds a Python number, and computes by Python's rules.
    traced: bool = False
    converted: bool = False
    members: tuple[str | None, ...] = ()  # the class of each of several results
    space: str | None = None
    # What a consumer can write in place of a variable that holds it.
    static: Type | Member | Number | None = None


def as_it_is(code: Code) -> Value:
    return Value(code, code)


def rewritten(code: Code) -> Value:
    """The value of new code that gives just what the old code gave."""
    return Value(code, code, converted=True)


def is_float(dtype: str) -> bool:
    return "Float" in dtype


def signed(dtype: str) -> str:
    """The class that behaves as a raw value of this type does."""
    return dtype.replace("Uint", "Int")


def unsigned(dtype: str) -> str:
    return dtype.replace("Int", "Uint")
