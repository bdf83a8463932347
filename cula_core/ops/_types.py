"""The type of an instruction that takes it from its operands. Signedness is never guessed."""

import logging
from collections.abc import Callable, Collection
from typing import Any

import cutlass
from cutlass import BFloat16, Float16, Float32, Float64, Int16, Int32, Int64, Uint16, Uint32, Uint64, cute

from cula_core.dsl import origin, scalars
from cula_core.ops._hooks import Settle
from cula_core.spec import Form, Slot, dtype_of, require, scalar, targets
from cula_core.spec.operands import kind_of, spell

WORDS = (Int32, Uint32)
WORDS_AND_LONGS = (*WORDS, Int64, Uint64)
INTEGERS = (Int16, Uint16, *WORDS_AND_LONGS)
HALVES = (Float16, BFloat16)
FLOATS = (*HALVES, Float32, Float64)


def ptx_type(dtype: Any) -> str:
    """PTX's name for a DSL numeric class, such as `u32`."""
    letter = "bf" if dtype is BFloat16 else "f" if dtype in FLOATS else "s" if dtype.signed else "u"
    return f"{letter}{dtype.width}"


def integer(width: int, *, signed: bool) -> Any:
    """The DSL's integer class of this width and signedness."""
    return getattr(cutlass, f"{'Int' if signed else 'Uint'}{width}")


def common_type(kinds: tuple[Any, ...], allowed: Collection[Any], *, sign_matters: bool = False) -> Any:
    """The type of operands that share one. A constant takes that of the others."""
    typed = [dtype_of(kind) for kind in kinds if kind not in (int, float)]
    dtype = typed[0] if typed else Float32 if float in kinds or Int32 not in allowed else Int32
    require(dtype in allowed, f"it takes {', '.join(map(spell, allowed))}, not {spell(dtype)}")
    require(
        not sign_matters or len(set(typed)) < 2,
        f"its operands must have one type, signedness included, not {spell(tuple(typed))}; convert one",
    )
    return dtype


def pure(instruction: str, result: Any, *, having: frozenset[str] = targets.ALL, **operands: Any) -> Form:
    """The form `instruction result, operands...`. Each is given as a DSL class or a slot."""
    slots = {name: each if isinstance(each, Slot) else scalar(each) for name, each in operands.items()}
    ptx = f"{instruction} $result, {', '.join(f'${name}' for name in slots)};"
    return Form(ptx, slots, scalar(result), targets=having, effect="pure")


def exact_constants(*names: str, when: Callable[[dict[str, Any]], object] = lambda _: True) -> Settle:
    """Where signedness decides the result, make these operands' constants mean the numbers that they are."""

    def settle(arguments: dict[str, Any]) -> dict[str, Any]:
        constants = {name: arguments[name] for name in names if type(arguments[name]) is int}
        if not constants or not when(arguments):
            return {}
        others = [kind_of(arguments[name]) for name in names if name not in constants]
        dtype = others[0] if others else Uint32 if max(constants.values()) >> 31 > 0 else Int32
        if dtype not in INTEGERS:
            return {}
        for name, value in constants.items():
            require(
                _holds(dtype, value),
                f"`{name}` is {value}, which is no {spell(dtype)}; give the operands a type that holds it",
            )
        return {name: dtype(value) for name, value in constants.items()}

    return settle


def ordered_constant(arguments: dict[str, Any]) -> dict[str, Any]:
    """Type the constant of an atomic `min` or `max`: as its tensor is, or else as only it can be."""
    ptr, value, op = arguments["ptr"], arguments["value"], arguments["op"]
    pointee = ptr.dtype if isinstance(ptr, cute.Pointer) else Int32
    if type(value) is not int or not isinstance(op, str) or op not in ("min", "max"):
        return {}
    if pointee not in WORDS_AND_LONGS:
        return {}
    signed, unsigned = (integer(pointee.width, signed=each) for each in (True, False))
    fitting = [dtype for dtype in (signed, unsigned) if _holds(dtype, value)]
    advice = f"write {spell(signed)}(...) or {spell(unsigned)}(...) around it"
    if (tensor_is_signed := pointee.signed and origin.is_signed(ptr)) is not None:
        dtype = signed if tensor_is_signed else unsigned
        require(dtype in fitting, f"the tensor holds {spell(dtype)}, which {value} is not; {advice}")
        fitting = [dtype]
    if len(fitting) == 2:
        logging.getLogger("cula").warning(
            "An atomic %s with the constant %d compares as signed, since its address tells no signedness; %s.",
            *(op, value, advice),
        )
    return {"value": scalars.constant(value, fitting[0])} if fitting else {}


def _holds(dtype: Any, value: int) -> bool:
    least = -(1 << dtype.width - 1) if dtype.signed else 0
    return bool(least <= value < least + (1 << dtype.width))
