"""Single GPU instructions for CuTeDSL kernels, stable across CuTeDSL releases.

Importing this package loads neither CuTeDSL nor torch: each name loads on first access.

PYTEST_DONT_REWRITE: pytest would warn if this package, which holds a plugin, was imported before it started.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cula_core.errors import CulaError

if TYPE_CHECKING:
    from cula_core import compat, ops
    from cula_core.binary.artifact import Artifact, compile
    from cula_core.binary.cache import cached
    from cula_core.dispatch.decision import Decision
    from cula_core.dispatch.fingerprint import fingerprint
    from cula_core.dispatch.query import explain, supports
    from cula_core.dispatch.scope import record, use
    from cula_core.dsl.build import current_build, require_tested_build
    from cula_core.dsl.inline import inline_ptx
    from cula_core.dsl.target import arch_of, current_arch
    from cula_core.dsl.trace import in_kernel
    from cula_core.jobs.export.files import export
    from cula_core.simulator.session import simulate
    from cula_core.tensor_map import TensorMap

__version__ = "0.3.0"

__all__ = [
    "Artifact",
    "CulaError",
    "Decision",
    "TensorMap",
    "arch_of",
    "cached",
    "compat",
    "compile",
    "current_arch",
    "current_build",
    "explain",
    "export",
    "fingerprint",
    "in_kernel",
    "inline_ptx",
    "ops",
    "record",
    "require_tested_build",
    "simulate",
    "supports",
    "use",
]

_HOMES = {
    "Artifact": "binary.artifact",
    "compile": "binary.artifact",
    "cached": "binary.cache",
    "arch_of": "dsl.target",
    "current_arch": "dsl.target",
    "current_build": "dsl.build",
    "require_tested_build": "dsl.build",
    "export": "jobs.export.files",
    "Decision": "dispatch.decision",
    "fingerprint": "dispatch.fingerprint",
    "explain": "dispatch.query",
    "supports": "dispatch.query",
    "record": "dispatch.scope",
    "use": "dispatch.scope",
    "inline_ptx": "dsl.inline",
    "in_kernel": "dsl.trace",
    "simulate": "simulator.session",
    "TensorMap": "tensor_map",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from cula_core.dsl.build import import_cutlass

        import_cutlass()
        if name in ("compat", "ops"):
            return import_module(f"cula_core.{name}")
        value = globals()[name] = getattr(import_module(f"cula_core.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
