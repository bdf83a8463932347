"""Patch a library as soon as a target imports it. Most targets need no torch, which takes seconds to import."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from typing import Any

# It imports torch halfway through its own import, and what patches torch may need it whole.
_IMPORTS_TORCH = "tvm_ffi"


@contextmanager
def once_imported(name: str, patches: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    """Be inside `patches()` from when the module `name` is there to the end of this block."""
    with ExitStack() as stack:
        if name in sys.modules:
            stack.enter_context(patches())
        else:
            watcher: Any = _Watcher(name, lambda: stack.enter_context(patches()))
            sys.meta_path.insert(0, watcher)
            stack.callback(sys.meta_path.remove, watcher)
        yield


class _Watcher:
    """A finder that stays in place, since a library may look for a module long before it imports it."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._actions, self._importing = name, [action], 0

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name not in (self._name, _IMPORTS_TORCH) or not self._actions:
            return None
        finders: list[Any] = sys.meta_path
        specs = (finder.find_spec(name, *where) for finder in finders[finders.index(self) + 1 :])
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = self._acting_after(spec.loader.exec_module)
        found: ModuleSpec | None = spec
        return found

    def _acting_after(self, execute: Callable[[Any], None]) -> Callable[[Any], None]:
        def execute_and_act(module: Any) -> None:
            self._importing += 1
            try:
                execute(module)
            finally:
                self._importing -= 1
            if self._actions and not self._importing and self._name in sys.modules:
                self._actions.pop()()

        return execute_and_act
