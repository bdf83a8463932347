"""Signatures as the facts write them, such as `shape,/,dtype,*,loc=,**`, and whether they take a call."""

from collections.abc import Iterable, Sequence
from functools import cache
from inspect import Parameter, Signature

ANY = "*_,**"
_OR = " | "
_PACKED: dict[object, str] = {Parameter.VAR_POSITIONAL: "*_", Parameter.VAR_KEYWORD: "**"}


def write(signatures: Iterable[Signature]) -> str:
    """The overloads of one function. Annotations and the values of defaults are left out."""
    return _OR.join(map(_write, signatures))


def _write(signature: Signature) -> str:
    words: list[str] = []
    previous = None
    for parameter in signature.parameters.values():
        kind = parameter.kind
        if previous == Parameter.POSITIONAL_ONLY != kind:
            words.append("/")
        if kind == Parameter.KEYWORD_ONLY and previous not in (kind, Parameter.VAR_POSITIONAL):
            words.append("*")
        named = parameter.name + ("" if parameter.default is Parameter.empty else "=")
        words.append(_PACKED.get(kind, named))
        previous = kind
    return ",".join(words + ["/"] * (previous == Parameter.POSITIONAL_ONLY))


def overloads(text: str) -> list[str]:
    return text.split(_OR)


@cache
def read(text: str) -> Signature:
    """One overload."""
    words = [word for word in text.split(",") if word]
    kind: object = Parameter.POSITIONAL_ONLY if "/" in words else Parameter.POSITIONAL_OR_KEYWORD
    parameters = []
    for word in words:
        if word == "/":
            kind = Parameter.POSITIONAL_OR_KEYWORD
        elif word == "**":
            parameters.append(Parameter("_keywords", Parameter.VAR_KEYWORD))
        elif word.startswith("*"):
            kind = Parameter.KEYWORD_ONLY
            parameters += [Parameter("_arguments", Parameter.VAR_POSITIONAL)] * (word == "*_")
        else:
            default = None if word.endswith("=") else Parameter.empty
            parameters.append(Parameter(word.rstrip("="), kind, default=default))  # type: ignore[arg-type]
    return Signature(parameters)


def bind(text: str, keywords: Sequence[str], partial: bool = False) -> tuple[str, ...]:
    """The parameter that each argument fills. A positional one has an empty keyword. Raises TypeError."""
    signature = read(text)
    positional = keywords.count("")
    binder = signature.bind_partial if partial else signature.bind
    binder(*range(positional), **dict.fromkeys(filter(None, keywords)))
    names = [
        name for name, each in signature.parameters.items() if each.kind <= Parameter.POSITIONAL_OR_KEYWORD
    ]
    return (*(names + ["*"] * positional)[:positional], *keywords[positional:])
