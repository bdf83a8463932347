"""The inside of `inline_ptx`: operands become registers and constraints. The check of a release uses it too."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import cutlass
from cutlass import cute

from cula_core.dsl import mlir, raw, scalars, template
from cula_core.errors import ArgumentError

_REGISTERS = {
    cutlass.Boolean: ("b", cutlass.Boolean),
    cutlass.Float32: ("f", cutlass.Float32),
    cutlass.Float64: ("d", cutlass.Float64),
    **dict.fromkeys((cutlass.Int16, cutlass.Uint16, cutlass.Float16, cutlass.BFloat16), ("h", cutlass.Int16)),
    # LLVM has no 8-bit register for PTX.
    **dict.fromkeys(
        (cutlass.Int8, cutlass.Uint8, cutlass.Float8E4M3FN, cutlass.Float8E5M2, cutlass.Float8E8M0FNU),
        ("h", cutlass.Int16),
    ),
    **dict.fromkeys((cutlass.Int32, cutlass.Uint32), ("r", cutlass.Int32)),
    **dict.fromkeys((cutlass.Int64, cutlass.Uint64), ("l", cutlass.Int64)),
}


def emit(
    code: str,
    *inputs: Any,
    outputs: Any = (),
    inout: Sequence[Any] = (),
    keep: Sequence[Any] = (),
    predicate: Any = None,
    pure: bool = False,
) -> Any:
    """`inline_ptx`, at the current insertion point and location."""
    for name, operands in (("inout", inout), ("keep", keep)):
        if not isinstance(operands, (tuple, list)):
            raise ArgumentError(f"inline_ptx: `{name}` is a tuple of operands; write `{name}=(x,)` for one.")
    single = not isinstance(outputs, (tuple, list))
    written = [_output(entry) for entry in ((outputs,) if single else outputs)]
    if pure and not (written or inout):
        raise ArgumentError("inline_ptx: pure code with no result would be deleted. Drop `pure=True`.")
    if predicate is not None and written:
        raise ArgumentError(
            "inline_ptx: `outputs` would be undefined where the predicate is false. "
            "Pass their fallback values as `inout` instead."
        )
    tied, read = [_input(entry) for entry in inout], [_input(entry) for entry in inputs]
    guards = [] if predicate is None else [_predicate(predicate)]
    numbers = count()
    names = [_name(entry, numbers) for entry in (*written, *tied, *read)]
    text = template.expand(code, names, optional=range(len(written), len(written) + len(tied)))
    if code and not (text or tied or keep):
        raise ArgumentError('inline_ptx: the template holds no instruction. For a barrier, write "".')
    if guards:
        text = template.guard(text, _name(guards[0], numbers))
    read += [*guards, *map(_input, keep)]
    flat = iter(_emit(text, _flatten(written), _flatten(tied), _flatten(read), pure))
    results = tuple(
        tuple(next(flat) for _ in entry) if isinstance(entry, list) else next(flat)
        for entry in (*written, *tied)
    )
    return results[0] if single and not tied else results or None


def _emit(text: str, written: list[Any], tied: list[Any], read: list[Any], pure: bool) -> list[Any]:
    dtypes = [*written, *map(type, tied)]
    # LLVM assumes that all inputs are read before any result is written, and lets them share registers. That
    # holds for one instruction only; `&` keeps a result's register apart.
    mode = "=&" if template.instruction_count(text) > 1 else "="
    letters = [mode + _REGISTERS[dtype][0] for dtype in dtypes]
    letters += [_REGISTERS[type(value)][0] for value in read]
    letters += [str(len(written) + i) for i in range(len(tied))]
    carriers = [_REGISTERS[dtype][1] for dtype in dtypes]
    result_type = (
        raw.struct_type(carriers) if len(carriers) > 1 else carriers[0].mlir_type if carriers else None
    )
    result = mlir.llvm.inline_asm(
        result_type,
        [_to_register(value).ir_value() for value in (*read, *tied)],
        text,
        ",".join(letters if pure else [*letters, "~{memory}"]),
        has_side_effects=not pure,
    )
    if len(carriers) > 1:
        values = [
            mlir.llvm.extractvalue(carrier.mlir_type, result, [i]) for i, carrier in enumerate(carriers)
        ]
    else:
        values = [result] * len(carriers)
    return [
        _from_register(carrier(value), dtype)
        for carrier, value, dtype in zip(carriers, values, dtypes, strict=True)
    ]


def _to_register(value: Any) -> Any:
    """An `Int8` is extended by its sign, and any other byte by zeros."""
    carrier = _REGISTERS[type(value)][1]
    if value.width != 8:
        return raw.reinterpret(value, carrier)
    wide = carrier(raw.reinterpret(value, cutlass.Int8))
    return wide if type(value) is cutlass.Int8 else wide & carrier(0xFF)


def _from_register(value: Any, dtype: Any) -> Any:
    return raw.reinterpret(cutlass.Int8(value) if dtype.width == 8 else value, dtype)


def _output(entry: Any) -> Any:
    if isinstance(entry, (tuple, list)):
        return _group([_register_type(dtype) for dtype in entry])
    return _register_type(entry)


def _input(entry: Any) -> Any:
    if not scalars.is_group(entry):
        return _register(entry)
    try:
        values = scalars.elements(entry)
    except ArgumentError as error:
        raise ArgumentError(f"inline_ptx: {error}, or pass its `.iterator` as an address.") from None
    return _group([_register(value) for value in values])


def _group(members: list[Any]) -> list[Any]:
    if not members:
        raise ArgumentError("inline_ptx: a register group cannot be empty.")
    return members


def _register(value: Any) -> Any:
    if isinstance(value, cute.Pointer):
        return value.toint()
    if dtype := scalars.CONSTANT_TYPES.get(type(value)):
        try:
            return scalars.constant(value, dtype)
        except ArgumentError as error:
            raise ArgumentError(f"inline_ptx: {error}. Write Int64({value}) for a 64-bit operand.") from None
    value = scalars.numeric(value)
    _register_type(type(value))
    return value


def _register_type(dtype: Any) -> Any:
    if not isinstance(dtype, type) or dtype not in _REGISTERS:
        raise ArgumentError(
            f"inline_ptx: PTX has no register for {getattr(dtype, '__name__', repr(dtype))}. "
            "Use Boolean or an 8-, 16-, 32- or 64-bit DSL numeric type; pack narrower values into an Int32."
        )
    return dtype


def _predicate(predicate: Any) -> Any:
    value = _register(predicate)
    if type(value) is not cutlass.Boolean:
        raise ArgumentError(f"inline_ptx: the predicate must be a Boolean, not {type(value).__name__}.")
    return value


def _name(entry: Any, numbers: Iterator[int]) -> str:
    if isinstance(entry, list):
        return "{" + ", ".join(_name(member, numbers) for member in entry) + "}"
    return f"${{{next(numbers)}}}"


def _flatten(entries: list[Any]) -> list[Any]:
    return [member for entry in entries for member in (entry if isinstance(entry, list) else [entry])]
