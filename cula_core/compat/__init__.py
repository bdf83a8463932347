"""What migrated code needs and CuTeDSL has no public name for, or no one name on every build.

Each name is looked up at its first use, for the build at hand. `__all__` has only the operations, since a build
may lack a name of `moved.py`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cula_core.compat import moved

if TYPE_CHECKING:
    from cula_core.compat.operations import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name in moved.MOVED:
        value = moved.resolve(name)
    elif name in moved.RETIRED:
        value = getattr(import_module(f"{__name__}.retired"), name)
    elif name == "__all__" or (not name.startswith("_") and name in _operations().__all__):
        value = getattr(_operations(), name)
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_operations().__all__, *moved.MOVED, *moved.RETIRED})


def _operations() -> Any:
    return import_module(f"{__name__}.operations")
