"""Turn a command's TARGET into something to compile."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from cula_core.binary import probe
from cula_core.binary.failure import describe
from cula_core.dsl.directories import expand
from cula_core.dsl.target import is_guessed, known_archs, target
from cula_core.errors import ArgumentError, UnknownNameError
from cula_core.jobs.subject.calls import read_call
from cula_core.jobs.subject.names import is_file
from cula_core.spec import targets

CONTRACT = "It must take nothing, and return (jit_function, *compile_arguments) or call code that compiles."
_FORMS = "Write an op's name, file.py:function or module:function."


class LoadError(ArgumentError):
    """A target does not get as far as a compile."""


@dataclass(frozen=True)
class Subject:
    """What a TARGET names. `load()` imports the user's code, and gives the function that takes nothing.

    `guessed` says that nothing but a default chose `arch`.
    """

    name: str
    arch: str
    guessed: bool
    load: Callable[[], Callable[[], Any]]


def find(text: str, words: Sequence[str] = (), arch: str | None = None, tree: Path | None = None) -> Subject:
    """The subject that `text` names. `words` are an op's modifiers and operand types. Imports search `tree` first."""
    text = text.lstrip("\ufeff").strip()
    place, colon, name = (part.strip() for part in text.rpartition(":"))
    if not colon and not is_file(text):
        return _op(text, words, arch)
    if not (place and name):
        raise LoadError(f"The target {text!r} does not name both a place and a function. {_FORMS}")
    if words:
        raise LoadError(f"Only an op takes arguments such as {words[0]!r}. Set them inside {name}().")
    place, name = place.rstrip(":"), name.removesuffix("()")
    path = expand(place).resolve() if is_file(place) else None
    if path and not path.is_file():
        raise LoadError(f"There is no file {place!r}. {_FORMS}")

    def load() -> Any:
        for directory in filter(None, (path.parent if path else Path.cwd(), tree)):
            sys.path.insert(0, str(directory))
        module = _file(path) if path else _module(place)
        if hasattr(module, name):
            return getattr(module, name)
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        if not own:
            raise LoadError(f"{place} defines no function. Add {name}(). {CONTRACT}")
        raise LoadError(str(UnknownNameError("function", name, own, f" in {place}")))

    return Subject(f"{place}:{name}", target(arch), arch is None and is_guessed(), load)


def _op(name: str, words: Sequence[str], arch: str | None) -> Subject:
    request = read_call(name, words)
    available = request.op.form(request).targets & known_archs()
    chosen = default = target(arch)
    if arch is None:
        chosen = next((a for a in (chosen, *targets.TESTED, *sorted(available)) if a in available), chosen)
    guessed = arch is None and (chosen != default or is_guessed())
    launcher = partial(probe.launcher, [probe.Probe(request, probe.once)])
    return Subject(str(request), chosen, guessed, lambda: launcher)


def _file(path: Path) -> ModuleType:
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
    with _users_code(f"Importing {name}", "Check that it imports in this environment, from this directory."):
        return import_module(name)


@contextmanager
def _users_code(action: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise LoadError(f"{action} failed: {describe(error)}\n{advice}") from error
