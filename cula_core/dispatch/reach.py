"""All that some code can read: the globals of its functions, and so on through what those hold, in any package."""

import builtins
import dis
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import resolve_name
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from cula_core.dispatch import sources
from cula_core.dispatch.spelling import Speller, class_at, code_of, digest, home_of, is_given, names_in

_IMPORT = dis.opmap["IMPORT_NAME"]
_READS_ENVIRONMENT = {"environ", "getenv"}
_VARIABLE = re.compile(r"[A-Z][A-Z\d_]*")
_ABSENT = "absent"


class Binding(NamedTuple):
    """A `global` or a `class` of a module, or an environment `variable`.

    A new global can matter too, so there are also a module's `names`, and the built-in ones that it `shadows`.
    """

    kind: str
    module: str
    name: str

    def read(self, speller: Speller) -> str:
        """A digest of what it is now. This imports the module, as the code that reads it would."""
        if self.kind == "variable":
            return digest(repr(os.environ.get(self.name)))
        namespace = vars(sys.modules.get(self.module) or import_module(self.module))
        if self.kind == "shadows":
            return digest(repr(sorted(filter(_is_own, namespace.keys() & vars(builtins)))))
        if self.kind == "names":  # but for its submodules, which anyone may have imported
            own = (name for name in list(namespace) if f"{self.module}.{name}" not in sys.modules)
            return digest(repr(sorted(filter(_is_own, own))))
        if self.kind == "class":
            found = class_at(self.module, self.name)
            return digest(speller.body(found)) if isinstance(found, type) else _ABSENT
        if self.name not in namespace and "__path__" in namespace:
            with suppress(ImportError):
                import_module(f"{self.module}.{self.name}")
        return digest(speller.spell(namespace[self.name])) if self.name in namespace else _ABSENT


class Reach:
    """`bindings` has a digest of each thing that `roots` can read, each after the one that leads to it.

    A module in `whole` counts with all of its globals. What a function imports counts if it is loaded or, with
    `importing`, if it loads. Without `doubts`, equal digests mean equal code.
    """

    def __init__(self, roots: Iterable[Any], whole: Iterable[str] = (), *, importing: bool = False) -> None:
        self.bindings: dict[Binding, str] = {}
        self.homes: set[str] = set()
        """The modules that hold the functions."""
        self._speller, self._importing = Speller(), importing
        self._names: set[str] = set()
        self._followed = 0
        self.doubts = self._speller.doubts
        self.spelling = ""
        try:
            self.spelling = self._speller.spell([*roots])
            self._read(each for module in whole for each in _globals(module, vars(sys.modules[module])))
            while self._follow():
                pass
        except Exception as error:  # users' objects can raise anything
            self.doubts.append(f"going through what it reads raised {error!r}")

    @property
    def functions(self) -> list[FunctionType]:
        return list(self._speller.functions)

    def _follow(self) -> bool:
        """Go one step further, and say whether that led anywhere."""
        known = len(self.bindings), self._followed
        functions = self.functions[self._followed :]
        self._followed += len(functions)
        for function in functions:
            self._read(self._read_by(function))
        self._read([Binding("class", each.__module__, each.__qualname__) for each in self._speller.classes])
        for module in list(self._speller.modules):  # any function may have been handed it
            self._read([Binding("names", module, ""), *_globals(module, self._names)])
        return (len(self.bindings), self._followed) != known

    def _read(self, bindings: Iterable[Binding]) -> None:
        for each in bindings:
            if each not in self.bindings:
                self.bindings[each] = each.read(self._speller)

    def _read_by(self, function: FunctionType) -> Iterator[Binding]:
        names = names_in(code_of(function)) | {"__getattr__"}
        self._names |= names
        if names & _READS_ENVIRONMENT:
            held = (function.__globals__.get(name) for name in names)
            candidates = names | {each for each in held if isinstance(each, str)}
            yield from (
                Binding("variable", "", each) for each in sorted(filter(_VARIABLE.fullmatch, candidates))
            )
        if (home := home_of(function)) is not None:
            self.homes.add(home)
            yield Binding("shadows", home, "")
            yield from _globals(home, function.__globals__ if "globals" in names else names)
        modules = [self._loaded(name) for name in _imports(function) if not is_given(name)]
        if "getattr" in names:  # with a name that is computed
            modules += [function.__globals__.get(name) for name in sorted(names)]
        for module in (each for each in modules if issubclass(type(each), ModuleType)):
            self._speller.spell(module)
            if "getattr" in names and not is_given(name := vars(module)["__name__"]):
                yield from _globals(name, vars(module))

    def _loaded(self, module: str) -> ModuleType | None:
        if self._importing:
            with suppress(ImportError):
                import_module(module)
        return sys.modules.get(module)


def _globals(module: str, names: Iterable[str]) -> list[Binding]:
    present = sorted(vars(sys.modules[module]).keys() & set(names))
    return [Binding("global", module, name) for name in present if _is_own(name)]


def _is_own(name: str) -> bool:
    """Python's globals, such as `__file__`, say only where a module is installed. pytest's begin with `@`."""
    return name == "__getattr__" or not name.startswith(("__", "@"))


def _imports(function: FunctionType) -> Iterator[str]:
    """The modules that the function's own import statements name."""
    for code in sources.nested(code_of(function)):
        if _IMPORT in code.co_code[::2]:
            steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
            for level, step in zip(steps, steps[2:], strict=False):
                if step.opcode == _IMPORT:
                    with suppress(ImportError):
                        name = resolve_name(
                            "." * level.argval + step.argval, function.__globals__.get("__package__")
                        )
                        yield from (name, name.partition(".")[0])
