"""The architecture that a compile targets."""

import os
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from cula_core.dsl import mlir, trace
from cula_core.dsl.build import current_build
from cula_core.errors import ArgumentError, UnknownNameError

_REFUSED = "sm_107"


def canonical(arch: str, where: str = "") -> str:
    """The one spelling of `arch`: `SM90a`, `90a` and `sm_90a` are the same, and `sm_101a` is `sm_110a`."""
    name = re.sub(r"^(sm)?[_-]?(?=\d)", "sm_", str(arch).strip().lower()).replace("sm_101", "sm_110")
    if name.startswith(_REFUSED):
        raise ArgumentError(
            f"cula-core does not support {name}{where}: its matrix descriptors and memory limits differ from "
            "sm_100's. Compile for another target."
        )
    if name not in known_archs():
        raise UnknownNameError(
            "architecture", str(arch), known_archs(), f"{where} for CuTeDSL {current_build()}"
        )
    return name


@cache
def known_archs() -> frozenset[str]:
    """The architectures that this build can name and compile for."""
    build = current_build()
    names = mlir.arch_names()
    archs = {name.replace("sm_101", "sm_110") for name in names if not name.startswith(_REFUSED)}
    if build.flavour == "cu12" and build.before("4.6.1") and not build.before("4.6"):
        archs -= {
            "sm_110",
            "sm_110a",
            "sm_110f",
        }  # 4.6.0 names Thor, but cannot compile even an empty kernel for it
    return frozenset(archs)


def arch_of(major: int, minor: int) -> str:
    """The target that gives a device of this compute capability all of its instructions."""
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def target(arch: str | None = None) -> str:
    """`arch` if given, else the target of the compile in progress, else the default target."""
    if arch is not None:
        return canonical(arch)
    if trace.tracing():
        return _traced(_dsl().get_arch_enum().name)
    return _configured()


# The public name, since to users a target is also what a command compiles.
current_arch = target
"""`current_arch(arch=None)` gives the architecture of the compile in progress, or else the default one.

Given `arch`, it gives the standard spelling of that.
"""


def default_target() -> tuple[str, str]:
    """The target of a compile that names none, and where it comes from."""
    arch = _configured()
    if os.environ.get("CUTE_DSL_ARCH"):
        return arch, "CUTE_DSL_ARCH"
    return arch, "the detected GPU" if has_gpu() else "CuTeDSL's default when there is no GPU"


def is_guessed() -> bool:
    """Whether neither a setting nor a GPU chose the default target."""
    return not (os.environ.get("CUTE_DSL_ARCH") or has_gpu())


def has_gpu() -> bool:
    """Whether the CUDA driver loads and sees a device. A posed one counts."""
    from cuda.bindings import driver

    return _sees_a_device(driver.cuInit)


@cache
def _sees_a_device(initialise: Callable[[int], Any]) -> bool:
    """Remembered for each driver's `cuInit`, so for the real one and the posed one apart."""
    from cuda.bindings import driver

    try:
        initialise(0)
        status, count = driver.cuDeviceGetCount()
    except RuntimeError:  # there is no libcuda
        return False
    return bool(status == driver.CUresult.CUDA_SUCCESS and count > 0)


@cache
def _traced(name: str) -> str:
    return canonical(name)


def _configured() -> str:
    return canonical(_dsl().envar.arch, " in CUTE_DSL_ARCH")


@cache
def _dsl() -> Any:
    current_build()
    return mlir.language()._get_dsl()
