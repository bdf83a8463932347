"""What CuTeDSL does not learn by asking the driver."""

import math
import os
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import cutlass
from cuda.bindings.driver import CUfunction
from cutlass import cute
from cutlass.base_dsl.dsl import BaseDSL
from cutlass.cutlass_dsl import cutlass as languages
from cutlass.utils import HardwareInfo

from cula_core.dsl import trace
from cula_core.posing.driver import HANDLE
from cula_core.posing.patches import Patches

__tracebackhide__ = True  # pytest shows a hazard at the user's call
_TIMING_OPTIONS = ("warmup_iterations", "iterations", "use_cold_l2", "print_verbose", "current_stream")


def default_to(patches: Patches, arch: str) -> None:
    """Each of CuTeDSL's languages remembers its target, and has a variable of its own for it."""
    for name in ("CuTeDSL", "CuteExperimentalDSL"):
        if language := getattr(languages, name, None):
            settings = language._get_dsl().envar
            patches.callback(setattr, settings, "arch", settings.arch)
            settings.arch = arch
            patches.enter_context(patch.dict(os.environ, {f"{settings.prefix}_ARCH": arch}))


def pose(patches: Patches) -> None:
    patches.wrap(BaseDSL, "_func", _with_no_engine)
    # It would compile an empty kernel to ask about, which a command would take for one of the target's.
    patches.replace(HardwareInfo, "_get_device_function", lambda _: CUfunction(HANDLE))
    for module in (cute.testing, getattr(cutlass, "testing", None)):
        if hasattr(module, "benchmark"):
            patches.replace(module, "benchmark", _launch_once)
        if hasattr(module, "_benchmark_for_autotune"):
            patches.replace(module, "_benchmark_for_autotune", _try_once)


def _with_no_engine(start: Callable[..., Any]) -> Callable[..., Any]:
    """The engine that would run a compiled function links it to the real driver."""

    def compile(dsl: Any, body: Any, /, *args: Any, **kwargs: Any) -> Any:
        return start(dsl, body, *args, **kwargs if trace.tracing() else kwargs | {"no_jit_engine": True})

    return compile


def _launch_once(
    callable: Callable[..., Any], *, kernel_arguments: Any = None, workspace_generator: Any = None, **_: Any
) -> float:
    arguments = workspace_generator() if workspace_generator else kernel_arguments
    callable(*arguments.args, **arguments.kwargs)
    return math.nan


def _try_once(callable: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    """An autotuner finds no best among NaNs. So every candidate takes the same time, and the first wins."""
    callable(*args, **{name: value for name, value in kwargs.items() if name not in _TIMING_OPTIONS})
    return 1.0
