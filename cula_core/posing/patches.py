"""Changes to other people's modules, which are all undone together."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch


class Patches(ExitStack):
    def replace(self, owner: Any, name: str, value: Any) -> None:
        self.enter_context(patch.object(owner, name, value))

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        self.replace(owner, name, wrapper(getattr(owner, name)))

    def once_imported(self, name: str, action: Callable[[], object]) -> None:
        """Do `action` as soon as the module is there. Most targets need no torch, which takes seconds to import."""
        if name in sys.modules:
            action()
        else:
            sys.meta_path.insert(0, watcher := _Watcher(name, action))
            self.callback(watcher.leave)


class _Watcher:
    """An import hook that acts when a module's code has run."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action
        self._is_asking = self._has_left = False

    def leave(self) -> None:
        self._has_left = True
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, *_where: Any) -> ModuleSpec | None:
        """Libraries also call this only to learn whether the module is installed, so it stays until the import."""
        if name != self._name or self._is_asking:
            return None
        with patch.object(self, "_is_asking", True):
            spec = find_spec(name)
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                if not self._has_left:
                    self.leave()
                    self._action()

            loader.exec_module = execute_and_act
        return spec
