"""Spell a Python value as it is in memory: text that is the same in every process for it, and for no other.

A function is spelt with its bytecode and its closure. A module, or a class at the top of one, is spelt by its name.
`reach` follows those names and the globals that functions read.
"""

import enum
import hashlib
import inspect
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from cula_core.dispatch import sources

# The code of these is not followed. The fingerprint has ours and CuTeDSL's, and the others emit none.
_GIVEN = frozenset(
    {
        "_pytest",  # a test module's asserts call into it
        "cula_core",
        "cula_backends",
        "cutlass",
        "cuda",
        "tvm_ffi",
        "torch",
        "triton",
        "numpy",
        "typing_extensions",
    }
)
_STANDARD_LIBRARY = str(Path(os.__file__).parent)
_MAX_VALUES, _MAX_ELEMENTS = 500_000, 1 << 16

# CuTeDSL replaces a jit function's code when it first traces it, and older builds do not keep the original.
_first_code: WeakKeyDictionary[FunctionType, CodeType] = WeakKeyDictionary()
_first_file: WeakKeyDictionary[FunctionType, str] = WeakKeyDictionary()


@cache
def is_standard(module: str) -> bool:
    """A user's module may shadow one of the standard library's."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD_LIBRARY
    return package in sys.stdlib_module_names and file.startswith(_STANDARD_LIBRARY)


def is_given(module: object) -> bool:
    return isinstance(module, str) and (module.partition(".")[0] in _GIVEN or is_standard(module))


def home_of(function: FunctionType) -> str | None:
    """The loaded module whose globals `function` reads. `__module__` may be that of a function that it wraps."""
    name = function.__globals__.get("__name__", "")
    return name if getattr(sys.modules.get(name), "__dict__", None) is function.__globals__ else None


def code_of(function: FunctionType) -> CodeType:
    """As it was imported, if that can be had."""
    code: CodeType = vars(function).get("_original_code") or _first_code.get(function) or function.__code__
    return code


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that `code` may read. A string may name one too."""
    within = list(sources.nested(code))
    strings = (
        each for part in within for each in part.co_consts if isinstance(each, str) and len(each) < 100
    )
    return {*strings, *(name for part in within for name in part.co_names)}


def class_at(module: str, qualified_name: str) -> Any:
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


class Speller:
    """Spells values, and keeps the users' functions, modules and classes that it meets in them.

    `doubts` says why a spelling may fit other values too, as for code that has no file or is no longer its file's.
    """

    def __init__(self) -> None:
        self.functions: dict[FunctionType, None] = {}
        self.modules: dict[str, None] = {}
        self.classes: dict[type, None] = {}
        self.doubts: list[str] = []
        self._open: list[int] = []
        self._count = 0
        self._settled, self._file = cache(sources.is_settled), cache(sources.file_digest)

    def spell(self, value: Any) -> str:
        kind = type(value)
        if value is None or kind in (bool, str, bytes, complex):
            return repr(value)
        if kind is int:
            return hex(value)
        if kind is float:
            return f"float {struct.pack('<d', value).hex()}"
        if id(value) in self._open:
            return f"cycle {len(self._open) - self._open.index(id(value))}"
        self._count += 1
        if self._count > _MAX_VALUES:
            raise OverflowError(f"it reaches more than {_MAX_VALUES:,} values")
        self._open.append(id(value))
        try:
            return self._compound(value, kind)
        finally:
            self._open.pop()

    def body(self, kind: type) -> str:
        """What a class holds. Python and `enum` keep their own books under names that start and end with `_`."""
        own = {
            name: value
            for name, value in vars(kind).items()
            if name[:1] + name[-1:] != "__" or name == "__annotations__" or _is_method(value)
        }
        return self._all((kind.__qualname__, type(kind), kind.__bases__, own)) + self._binary(kind.__module__)

    def _all(self, values: Iterable[Any]) -> str:
        return f"({','.join(map(self.spell, values))})"

    def _compound(self, value: Any, kind: type) -> str:
        if kind in (tuple, list):
            return kind.__name__ + self._all(value)
        if kind in (dict, MappingProxyType):
            return f"dict{self._all(list(value))}{self._all(list(value.values()))}"
        if issubclass(kind, (set, frozenset)):
            return f"set({','.join(sorted(map(self.spell, value)))})"
        if kind is FunctionType:
            return self._function(value)
        if kind is CodeType:
            shape = (
                value.co_argcount,
                value.co_kwonlyargcount,
                value.co_flags,
                value.co_names,
                value.co_varnames,
            )
            return f"{shape}{value.co_code.hex()}{self._all(value.co_consts)}"
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType):
            return self._module(value)
        if (parts := _parts(value, kind)) is not None:
            return self.spell(kind) + self._all(parts)
        return self._pickled(value, kind)

    def _function(self, function: FunctionType) -> str:
        attributes = {name: each for name, each in vars(function).items() if not name.startswith("_")}
        wrapped = vars(function).get("__wrapped__")
        if is_given(home := function.__globals__.get("__name__")):
            inside = _closure(function) if wrapped is None else wrapped
            return f"{home}.{function.__code__.co_name}{self._all((inside, attributes))}"
        self.functions[function] = None
        parts = [function.__defaults__, function.__kwdefaults__, _closure(function), wrapped, attributes]
        if home_of(function) is None:  # no name leads to its globals
            read = sorted(names_in(code_of(function)) & function.__globals__.keys())
            parts.append({name: function.__globals__[name] for name in read if not name.startswith("__")})
        return f"{home}.{function.__name__} {self._code(function)}{self._all(parts)}"

    def _code(self, function: FunctionType) -> str:
        """CuTeDSL traces a jit function from its file, and not from its bytecode."""
        place, path = vars(function).get("_decorator_location"), function.__code__.co_filename
        try:
            if place is None:
                # It may hold a jit function, which is traced from the file too.
                if not self._settled(path) and Path(path).is_file():
                    self._expect(sources.compiles_to(path, function.__code__), path)
                return self.spell(function.__code__)
            if not vars(function).get("_preprocessed"):
                _first_code[function] = function.__code__
            file = self._file(path)
            self._expect(_first_file.setdefault(function, file) == file, path)
            self._expect(self._settled(path) or sources.compiles_to(path, code_of(function)), path)
            return f"{file}:{place.lineno}{self.spell(function.__annotations__)}"
        except OSError:
            self.doubts.append(f"the source of {function.__name__} is in no file")
            return ""

    def _expect(self, unchanged: bool, path: str) -> None:
        if not unchanged:
            self.doubts.append(f"{path} has changed since it was imported")

    def _class(self, kind: type) -> str:
        name = f"{kind.__module__}.{kind.__qualname__}"
        if is_given(kind.__module__) and kind.__module__ not in (
            "types",
            "abc",
        ):  # as for a class that a call made
            return name
        if class_at(kind.__module__, kind.__qualname__) is not kind:
            return self.body(kind)
        if not is_given(kind.__module__):
            self.classes[kind] = None
        return name

    def _module(self, module: ModuleType) -> str:
        name = module.__name__
        if is_given(name):
            return name
        if sys.modules.get(name) is not module:
            self.doubts.append(f"the module {name} is not in sys.modules")
            return name
        self.modules[name] = None
        return name + self._binary(name)

    def _binary(self, module: object) -> str:
        """The digest of an extension module, whose code cannot be followed. For any other module, nothing."""
        file = getattr(sys.modules.get(str(module)), "__dict__", {}).get("__file__") or ""
        if is_given(module) or not file.endswith(tuple(EXTENSION_SUFFIXES)):
            return ""
        self._expect(self._settled(file), file)
        return self._file(file)

    def _pickled(self, value: Any, kind: type) -> str:
        """Any other object is what it would be pickled as. One that cannot be, such as a lock, is its class."""
        if inspect.isroutine(value) and (module := getattr(value, "__module__", None)):
            if (binary := self._binary(module)) or is_given(module):
                return f"{module}.{getattr(value, '__name__', '')} {binary}"
        try:
            recipe = value.__reduce_ex__(4)
        except Exception:
            if not is_given(kind.__module__):
                self.doubts.append(f"it reads a {kind.__name__}, whose contents cannot be seen")
            return self.spell(kind)
        if isinstance(recipe, str):
            return f"{self.spell(kind)} {getattr(value, '__module__', '')}.{recipe}"
        return self._all(_lasting(each, kind) for each in recipe)


def _parts(value: Any, kind: type) -> tuple[Any, ...] | None:
    """What decides a value that pickling would misjudge or refuse."""
    if value is os.environ:  # `reach` reads the variables that the code names
        return ()
    if str(kind.__module__).startswith(("triton.", "torch._ops", "torch._library")):  # kernels of other kinds
        return ()
    if issubclass(kind, enum.Enum):
        return value.name, value.value
    if kind is MethodType:
        return value.__func__, value.__self__
    if issubclass(kind, (staticmethod, classmethod)):
        return (value.__func__,)
    if issubclass(kind, property):
        return value.fget, value.fset
    if issubclass(kind, cached_property):
        return (value.func,)
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        readable = value.is_cpu and value.numel() <= _MAX_ELEMENTS
        return value.dtype, tuple(value.shape), value.stride(), value.tolist() if readable else None
    if is_given(kind.__module__) and "__wrapped__" in getattr(value, "__dict__", ()):
        return (value.__wrapped__,)
    return None


def _lasting(part: Any, kind: type) -> Any:
    """A part of a pickle, without what a `cached_property` has left in it."""
    if isinstance(part, Iterator):
        return list(part)
    if type(part) is dict:
        return {
            key: each
            for key, each in part.items()
            if not isinstance(getattr(kind, str(key), 0), cached_property)
        }
    return part


def _closure(function: FunctionType) -> list[Any]:
    return [None if cell == CellType() else cell.cell_contents for cell in function.__closure__ or ()]


def _is_method(value: Any) -> bool:
    return isinstance(value, FunctionType | staticmethod | classmethod | property)
