"""The repair for a CuTeDSL that does not load. A reinstall mends damaged files, and nothing else."""

import os
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from cula_core.dsl import installation, installer
from cula_core.dsl.installation import Finding


def for_import(what: str, error: BaseException | None) -> Finding:
    """`what` went wrong because of `error`, which is None for an import that kills the process."""
    causes = []
    while error is not None:
        causes.append(error)
        error = error.__cause__ or error.__context__
    said = " ".join(map(str, causes))
    wheels = installation.wheels(sys.path)
    if re.search(r"libcuda\.so|driver version is insufficient", said, re.IGNORECASE):
        return Finding(
            what,
            "The NVIDIA driver's library is missing or too old, and no Python package has it. Install the driver, or "
            "start the container with its GPUs. To compile only, put the CUDA toolkit's stub of libcuda.so.1 on "
            "LD_LIBRARY_PATH.",
        )
    if re.search(r"(GLIBC|GLIBCXX|CXXABI)_[\d.]+. not found", said):
        return Finding(
            what,
            "The C or C++ library that Python loads is older than CuTeDSL needs. Use a newer system or image, or take "
            "the old library off LD_LIBRARY_PATH.",
        )
    if (arch := os.environ.get("CUTE_DSL_ARCH")) and arch in said:
        advice = f"CUTE_DSL_ARCH is {arch!r}. Set it to a target such as sm_90a, or unset it:"
        return Finding(what, advice, "unset CUTE_DSL_ARCH")
    missing = (each.name or "" for each in causes if isinstance(each, ModuleNotFoundError))
    main = next((wheel for wheel in wheels if wheel.name == installation.MAIN), None)
    if main and (
        name := next((name for name in missing if name.partition(".")[0] not in ("", "cutlass")), None)
    ):
        advice = f"CuTeDSL needs the module {name}. Install its dependencies:"
        return Finding(what, advice, installer.install(f"{main.name}=={main.version}"))
    advice = "Get a clean installation:"
    if stranger := _stranger(wheels):
        advice = f"`import cutlass` finds {stranger}, which is not CuTeDSL's. Rename or remove it. If that fails too:"
    return Finding(what, advice, installation.reinstall(wheels))


def _stranger(wheels: list[installation.Wheel]) -> str | None:
    """The file that hides CuTeDSL's own package, if one does."""
    spec = PathFinder.find_spec("cutlass")
    if wheels and spec and spec.origin and not any(Path(spec.origin) in wheel.files for wheel in wheels):
        return spec.origin
    return None
