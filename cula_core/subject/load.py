"""Turn a command's TARGET into something to compile."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from cula_core.binary import probe
from cula_core.directories import expand
from cula_core.dsl.target import known_archs, target
from cula_core.errors import ArgumentError, UnknownNameError
from cula_core.failure import describe
from cula_core.spec import targets
from cula_core.subject.calls import read_call

_CONTRACT = "It must take nothing and return (jit_function, *compile_arguments)."
_FORMS = "Write an op's name, file.py:function or module:function."


@dataclass(frozen=True)
class Subject:
    """A `@cute.jit` function, its compile arguments and the architecture to compile it for."""

    name: str
    arch: str
    function: Any
    arguments: tuple[Any, ...]


def load(text: str, words: Sequence[str] = (), arch: str | None = None) -> Subject:
    """The subject that `text` names. `words` are the modifiers and operand types of an op."""
    text = text.lstrip("\ufeff").strip()
    place, colon, name = (part.strip() for part in text.rpartition(":"))
    if not colon and not _is_file(text):
        return _op(text, words, arch)
    if not (place and name):
        raise ArgumentError(f"The target {text!r} does not name both a place and a function. {_FORMS}")
    if words:
        raise ArgumentError(f"Only an op takes arguments such as {words[0]!r}. Set them inside {name}().")
    arch = target(arch)
    place, name = place.rstrip(":"), name.removesuffix("()")
    module = _file(expand(place)) if _is_file(place) else _module(place)
    if not hasattr(module, name):
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        if not own:
            raise ArgumentError(f"{place} defines no function. Add {name}(). {_CONTRACT}")
        raise UnknownNameError("function", name, own, f" in {place}")
    with _users_code(f"Calling {name}()", _CONTRACT):
        result = getattr(module, name)()
    if not (isinstance(result, (tuple, list)) and result and callable(result[0])):
        raise ArgumentError(f"{name}() returned {type(result).__name__}, with no function first. {_CONTRACT}")
    return Subject(f"{place}:{name}", arch, result[0], tuple(result[1:]))


def _op(name: str, words: Sequence[str], arch: str | None) -> Subject:
    request = read_call(name, words)
    available = request.op.form(request).targets & known_archs()
    chosen = target(arch)
    if arch is None:
        chosen = next((a for a in (chosen, *targets.TESTED, *sorted(available)) if a in available), chosen)
    function, *arguments = probe.launcher([probe.Probe(request, probe.once)])
    return Subject(str(request), chosen, function, tuple(arguments))


def _is_file(place: str) -> bool:
    return place.lower().endswith(".py") or "/" in place


def _file(path: Path) -> ModuleType:
    """Import `path` as `python path` would see it: with its neighbours importable."""
    if not path.is_file():
        raise ArgumentError(f"There is no file {str(path)!r}. {_FORMS}")
    path = path.resolve()
    _search(path.parent)
    # CuTeDSL finds a function's source and globals through sys.modules; the prefix shadows no real module.
    loader = SourceFileLoader(f"cula_target_{path.stem.replace('.', '_')}", str(path))
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = module_from_spec(spec)
    with _users_code(
        f"Importing {path.name}", "Repair it; a file inside a package is named module:function."
    ):
        loader.exec_module(module)
    return module


def _module(name: str) -> ModuleType:
    _search(Path.cwd())
    with _users_code(f"Importing {name}", "Check that it imports in this environment, from this directory."):
        return import_module(name)


def _search(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))


@contextmanager
def _users_code(action: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise ArgumentError(f"{action} failed: {describe(error)}\n{advice}") from error
