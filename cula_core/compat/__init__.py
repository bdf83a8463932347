"""What migrated code needs and CuTeDSL has no public name for, or no one name on every build.

Each name is looked up at its first use, for the build at hand. `__all__` has only the operations, since a build
may lack a name of `moved.py`.
"""

from typing import TYPE_CHECKING, Any

from cula_core.compat import moved

if TYPE_CHECKING:
    from cula_core.compat.nvvm import *  # noqa: F403
    from cula_core.compat.operations import *  # noqa: F403
    from cula_core.compat.vectors import *  # noqa: F403

# Python asks for these as attributes before it imports them.
_MODULES = ("nvvm", "operations", "retired", "vectors")


def __getattr__(name: str) -> Any:
    if name in moved.MOVED:
        value = moved.resolve(name)
    elif name in moved.RETIRED:
        import cula_core.compat.retired as retired

        value = getattr(retired, name)
    elif name == "enums":
        import cula_core.compat.enums as enums

        value = enums
    elif name == "__all__":
        value = sorted([*_operations(), "enums"])
    elif not name.startswith("_") and name not in _MODULES and name in _operations():
        value = _operations()[name]
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_operations(), "enums", *moved.MOVED, *moved.RETIRED})


def _operations() -> dict[str, Any]:
    from cula_core.compat import nvvm, operations, vectors

    modules = (operations, vectors, nvvm)
    return {name: getattr(module, name) for module in modules for name in module.__all__}
