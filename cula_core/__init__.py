"""Single GPU instructions for CuTeDSL kernels, stable across CuTeDSL releases.

Importing this package loads neither CuTeDSL nor torch: each name loads on first access.

PYTEST_DONT_REWRITE: pytest would warn if this package, which holds a plugin, was imported before it started.
"""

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

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from cula_core.dsl.build import import_cutlass

        import_cutlass()
        if name == "compat":
            import cula_core.compat as value
        elif name == "ops":
            import cula_core.ops as value
        else:
            value = getattr(_home(name), name)
        globals()[name] = value
        return value

    def _home(name: str) -> object:
        """The module that defines `name`. These are statements, so that import-linter sees them."""
        if name in ("explain", "supports", "fingerprint", "record", "use"):
            import cula_core.ops  # noqa: F401 (gives the registry its ops)
        match name:
            case "Artifact" | "compile":
                from cula_core.binary import artifact as home
            case "cached":
                from cula_core.binary import cache as home
            case "Decision":
                from cula_core.dispatch import decision as home
            case "fingerprint":
                from cula_core.dispatch import fingerprint as home
            case "explain" | "supports":
                from cula_core.dispatch import query as home
            case "record" | "use":
                from cula_core.dispatch import scope as home
            case "current_build" | "require_tested_build":
                from cula_core.dsl import build as home
            case "inline_ptx":
                from cula_core.dsl import inline as home
            case "arch_of" | "current_arch":
                from cula_core.dsl import target as home
            case "in_kernel":
                from cula_core.dsl import trace as home
            case "export":
                from cula_core.jobs.export import files as home
            case "simulate":
                from cula_core.simulator import session as home
            case "TensorMap":
                import cula_core.tensor_map as home
        return home


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
