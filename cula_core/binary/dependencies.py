"""What a kernel was traced from, beyond its key: a record that a later process checks against its own code."""

import builtins
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from threading import get_ident
from typing import Any, NamedTuple

from cula_core.dispatch import sources
from cula_core.dispatch.reach import Binding, Reach
from cula_core.dispatch.spelling import Speller, digest, home_of, is_given, is_standard
from cula_core.dsl.compiler import LOCK

VERSION = 1

Global = tuple[dict[str, Any], str, Any]
"""A namespace, a name in it, and its value."""

# A global that starts as one of these and grows while kernels are traced is a memo or a counter. It keeps the digest
# that it started with, or an entry would depend on which kernels its process had compiled before.
_BLANK = set(map(digest, map(Speller().spell, (0, [], {}, set()))))
_grown: dict[tuple[Binding, str], str] = {}


class File(NamedTuple):
    """A file that a trace read. A `path` beside a `module` is relative to that, so that it may move with it."""

    module: str
    path: str

    @classmethod
    def opened_by(cls, module: str, path: str) -> "File":
        for anchor in (module.partition(".")[0], module):
            if (directory := _directory(anchor)) and Path(path).is_relative_to(directory):
                return cls(anchor, str(Path(path).relative_to(directory)))
        return cls("", path)

    def read(self) -> str:
        path = Path(_directory(self.module), self.path)
        return sources.file_digest(str(path)) if path.is_file() else "absent"


@dataclass(frozen=True)
class Dependencies:
    """A digest of each thing that a trace could read. With `doubts`, a later process could not tell by those."""

    bindings: dict[Binding, str]
    files: dict[File, str]
    doubts: list[str] = field(default_factory=list)

    @property
    def modules(self) -> set[str]:
        return {each.module for each in self.bindings}

    def interactive(self) -> list[Global]:
        """The globals that belong to no file, and that a notebook's cell may set."""
        places = [
            (vars(sys.modules[each.module]), each.name) for each in self.bindings if each.kind == "global"
        ]
        return [(names, name, names.get(name)) for names, name in places if "__file__" not in names]

    def encode(self) -> bytes:
        """One line of JSON."""
        bindings, files = (
            [[*key, value] for key, value in each.items()] for each in (self.bindings, self.files)
        )
        return json.dumps({"version": VERSION, "bindings": bindings, "files": files}).encode()

    @classmethod
    def decode(cls, line: bytes) -> "Dependencies | None":
        """None for a line that `encode` did not give."""
        with suppress(ValueError):
            if (data := json.loads(line))["version"] == VERSION:
                bindings = {Binding(*row[:-1]): row[-1] for row in data["bindings"]}
                return cls(bindings, {File(*row[:-1]): row[-1] for row in data["files"]})
        return None

    def change(self) -> str | None:
        """The first thing that this process has otherwise, or None if it would trace the same kernel."""
        speller = Speller()
        try:
            for binding, expected in self.bindings.items():
                if _as_it_started(binding, binding.read(speller)) != expected:
                    return f"{'.'.join(filter(None, binding[1:]))} differs"
            for file, expected in self.files.items():
                if file.read() != expected:
                    return f"{file.path} differs"
        except Exception as error:  # an import, or a user's object, can raise anything
            return repr(error)
        return next(iter(speller.doubts), None)


class Witness:
    """Watches the traces of one cached function."""

    def __init__(self) -> None:
        # A library may read a file in its first trace only, so these add up.
        self._opened: dict[tuple[str, File], str] = {}
        self._imported: dict[tuple[str, str], None] = {}

    def watch(self, roots: Any, trace: Callable[[], tuple[Any, Any]]) -> tuple[Any, Dependencies]:
        """`trace` gives its result and what it compiled. This gives that result and what it depends on."""
        with LOCK:
            before = Reach([roots])
            with self._noting():
                result, compiled = trace()
            after = Reach([roots, compiled])
            if whole := [name for importer, name in self._imported if importer in after.homes]:
                after = Reach([roots, compiled], whole)
            files = {file: value for (opener, file), value in self._opened.items() if opener in after.homes}
            # No name that a later process could look up need lead to what the trace made or loaded.
            for function in set(after.functions) - set(before.functions):
                file = File.opened_by(home_of(function) or "", function.__code__.co_filename)
                files.setdefault(file, file.read())
            bindings = _at_the_start(before.bindings, after.bindings)
            return result, Dependencies(bindings, files, before.doubts + after.doubts)

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """Note the files that this thread reads, and the modules that it imports by a computed name."""
        from unittest.mock import patch

        threads, machinery = {get_ident()}, sys.modules["importlib._bootstrap"]
        open_file, import_name = io.open, machinery._gcd_import

        def opening(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if get_ident() in threads and "r" in mode and not isinstance(file, int):
                if not is_given(opener := _caller()):
                    with suppress(OSError):
                        read = File.opened_by(opener, os.fsdecode(file))
                        self._opened[opener, read] = read.read()
            return open_file(file, mode, *args, **kwargs)

        def importing(*args: Any, **kwargs: Any) -> Any:
            module = import_name(*args, **kwargs)
            if get_ident() in threads and not is_given(module.__name__):
                self._imported[_caller(), module.__name__] = None
            return module

        with ExitStack() as stack:
            stack.callback(threads.clear)
            stack.enter_context(patch.object(machinery, "_gcd_import", importing))
            for owner in (builtins, io, Path):
                stack.enter_context(patch.object(owner, "open", opening))
            yield


def _at_the_start(before: dict[Binding, str], after: dict[Binding, str]) -> dict[Binding, str]:
    """What the trace started from. Of a module that it imported, only the later state is known."""
    start = {binding: _as_it_started(binding, value) for binding, value in (after | before).items()}
    for binding, value in after.items():
        if start[binding] in _BLANK and value != before.get(binding, value):
            _grown[binding, value] = start[binding]
    return start


def _as_it_started(binding: Binding, value: str) -> str:
    return _grown.get((binding, value), value)


def _caller() -> str:
    """The nearest module outside the standard library that led to the call of this one's caller."""
    frame: Any = sys._getframe(2)
    while frame.f_back and is_standard(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _directory(module: str) -> str:
    file = getattr(sys.modules.get(module) or import_module(module), "__file__", None) if module else None
    return str(Path(file).parent) if file else ""
