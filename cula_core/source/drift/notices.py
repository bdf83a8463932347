"""Find CuTeDSL's deprecation warnings in its functions and classes, without calling them."""

import ast
import inspect
import linecache
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any
from warnings import WarningMessage

from cula_core.source.drift import signature


def deprecations(caught: Iterable[WarningMessage]) -> list[str]:
    return [_tidy(str(each.message)) for each in caught if issubclass(each.category, DeprecationWarning)]


def of_object(value: Any) -> str:
    """The warning that every call of `value` gives, if any."""
    if inspect.isclass(value):
        return _tidy(vars(value).get("__deprecated__", "")) or of_object(vars(value).get("__init__"))
    if not inspect.isroutine(value):
        return ""
    # `deprecated` marks the function that it wraps too, which may be the replacement. So ask who holds the text.
    marked = getattr(value, "__deprecated__", None)
    for layer in layers(value) if marked else ():
        if marked in [each for each in inspect.getclosurevars(layer).nonlocals.values() if type(each) is str]:
            return _tidy(str(marked))
    return next((text for node in _definitions(value)[-1:] for text in _warnings(node.body)), "")


def retired(function: Any) -> tuple[tuple[str, str], ...]:
    """Each deprecated keyword and each deprecated overload of `function`, with its warning."""
    found = []
    for node in _definitions(function):
        if _is_overload(node) and overloads(function):
            found += [(signature.write([_signature(node)]), text) for text in _notices(node.decorator_list)]
        for test in node.body:
            match test:
                case ast.If(test=ast.Compare(ast.Name(name), [ast.IsNot()], [ast.Constant(None)])):
                    if name in _signature(node).parameters:
                        found += [(name, text) for text in _warnings(test.body)]
    return tuple(found)


def overloads(function: Any) -> list[inspect.Signature]:
    """The overloads of a plain function that itself takes `*args` and `**kwargs`, and so states no signature."""
    nodes = _definitions(function)
    if inspect.ismethod(function) or not (nodes and nodes[-1].args.vararg and nodes[-1].args.kwarg):
        return []
    return [_signature(node) for node in nodes if _is_overload(node)]


def layers(function: Any) -> Iterator[Any]:
    """A function, then what it wraps, and so on."""
    function = getattr(function, "__func__", function)
    while inspect.isfunction(function):
        yield function
        function = getattr(function, "__wrapped__", None)


def _definitions(function: Any) -> list[ast.FunctionDef]:
    """The `def` of the innermost function, after those of its overloads."""
    for layer in list(layers(function))[-1:]:
        return _functions(layer.__code__.co_filename).get(layer.__qualname__, [])
    return []


@cache
def _functions(file: str) -> dict[str, list[ast.FunctionDef]]:
    found = defaultdict(list)

    def collect(body: list[ast.stmt], prefix: str) -> None:
        for node in body:
            if isinstance(node, ast.ClassDef):
                collect(node.body, f"{prefix}{node.name}.")
            elif isinstance(node, ast.FunctionDef):
                found[prefix + node.name].append(node)

    source = "".join(linecache.getlines(file))
    if "deprecated" in source.lower():
        collect(ast.parse(source).body, "")
    return found


def _is_overload(node: ast.FunctionDef) -> bool:
    return any(ast.unparse(each).endswith("overload") for each in node.decorator_list)


def _signature(node: ast.FunctionDef) -> inspect.Signature:
    arguments = node.args
    positional = [*arguments.posonlyargs, *arguments.args]
    required = len(positional) - len(arguments.defaults)
    words = [each.arg + "=" * (index >= required) for index, each in enumerate(positional)]
    words.append("*_" if arguments.vararg else "*")
    for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        words.append(each.arg + "=" * (default is not None))
    return signature.read(",".join(words + ["**"] * bool(arguments.kwarg)))


def _warnings(body: list[ast.stmt]) -> Iterator[str]:
    """The deprecations that these statements give whenever they run."""
    return _notices(each.value for each in body if isinstance(each, ast.Expr))


def _notices(calls: Iterable[ast.expr]) -> Iterator[str]:
    for call in calls:
        match call:
            case ast.Call(args=[ast.Constant(str(text)), *_]):
                callee = ast.unparse(call.func)
                if "deprecated" in callee or (callee.endswith("warn") and "deprecated" in text.lower()):
                    yield _tidy(text)


def _tidy(text: str) -> str:
    return " ".join(text.split())
