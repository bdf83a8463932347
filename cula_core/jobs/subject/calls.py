"""Read a call of an op from words such as `Int64 Float32x4 sem=release`."""

import ast
import re
from collections.abc import Sequence
from typing import Any

import cutlass

from cula_core.dispatch.query import complete
from cula_core.dispatch.scope import current_registry
from cula_core.dsl import scalars
from cula_core.errors import ArgumentError, UnknownNameError
from cula_core.spec.op import Op, Request, choices
from cula_core.spec.operands import PointerKind

MAX_GROUP = 1024

_DTYPES = {name.lower(): value for name, value in vars(cutlass).items() if scalars.is_dtype(value)}
_KINDS = {
    **_DTYPES,
    **{kind.__name__: kind for kind in scalars.CONSTANT_TYPES},
    **{space: PointerKind(space) for space in ("gmem", "smem", "tmem")},
    "pointer": PointerKind(),
    "none": None,
}


def read_call(name: str, words: Sequence[str]) -> Request:
    """The request that `words` make of the op `name`. What they omit comes from its nearest sample."""
    op = current_registry().op(name.lstrip("\ufeff"))
    parameters = op.signature.parameters
    spellings = {parameter.lower(): parameter for parameter in parameters}
    positions = (key for key, parameter in parameters.items() if parameter.kind is not parameter.KEYWORD_ONLY)
    given: dict[str, Any] = {}
    for word in _split(words):
        written, named, text = word.rpartition("=")
        if named:
            key = spellings.get(written.lower().replace("-", "_"))
            if key is None:
                raise UnknownNameError("parameter", written, parameters, f" of {op.name}")
        elif (key := next(positions, None)) is None:
            raise ArgumentError(
                f"{op.name} has no place for {word!r}: it takes {op.usage}. Write a modifier as name=value."
            )
        if key in given:
            raise ArgumentError(f"`{key}` of {op.name} is given twice. Keep one.")
        text = text.strip("'\"")
        given[key] = _operand(text, key) if key in op.operands else _modifier(text, op, key)
    return complete(op, (), given)


def _split(words: Sequence[str]) -> list[str]:
    """The words, however the shell divided `num = 8` or `Float32 x 4`."""
    text = re.sub(r"\s*=\s*", "=", " ".join(words).replace(",", " ").replace("\ufeff", ""))
    return re.sub(r"(\s+x|\s*\*)\s*(?=\d)", "x", text, flags=re.IGNORECASE).split()


def _operand(text: str, key: str) -> Any:
    group = re.fullmatch(r"(.+)x(\d{1,9})", text, re.IGNORECASE)
    if group is None:
        return _named(text, _KINDS, key)
    if not 1 <= int(group[2]) <= MAX_GROUP:
        raise ArgumentError(f"`{key}` is {text}, but a group holds from 1 to {MAX_GROUP} values.")
    return (_named(group[1], _KINDS, key),) * int(group[2])


def _modifier(text: str, op: Op[...], key: str) -> Any:
    hint = op.hints.get(key, Any)
    if allowed := choices(hint):
        return {str(choice).lower(): choice for choice in allowed}.get(text.lower(), _literal(text))
    if hint is type:
        return _named(text, _DTYPES, key)
    return _DTYPES.get(_bare(text), _literal(text))


def _named(text: str, known: dict[str, Any], key: str) -> Any:
    if _bare(text) not in known:
        raise UnknownNameError("type", text, known, f" for `{key}`")
    return known[_bare(text)]


def _bare(text: str) -> str:
    return text.lower().removeprefix("cutlass.").removeprefix("cute.")


def _literal(text: str) -> Any:
    if not re.fullmatch(r"true|false|none|-?(0x[\da-f]+|0b[01]+|[\d.]+)", text, re.IGNORECASE):
        return text
    try:
        return ast.literal_eval(text.capitalize())
    except (SyntaxError, ValueError):
        return text
