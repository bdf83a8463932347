"""Builds shared libraries with gcc, and keeps them on disk under a hash of what went in."""

import ctypes
import hashlib
import platform
import shutil
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from cula_core.dsl.directories import cache_directory
from cula_core.simulator.errors import SimulationError

RUNTIME = Path(__file__).parent / "runtime"
_FLAGS = ("-shared", "-fPIC", "-march=x86-64-v3", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off")
_FLAGS_OF_ERRORS = ("-Werror=implicit-function-declaration", "-Wno-overflow", "-Wno-div-by-zero")


def directory() -> Path:
    path = cache_directory() / "simulator"
    try:
        path.mkdir(parents=True, exist_ok=True)
        TemporaryDirectory(dir=path).cleanup()
    except OSError as error:
        raise SimulationError(
            f"The simulator cannot keep its code in {path} ({error}). Set CULA_CACHE_DIR to a writable place."
        ) from None
    return path


def compiler() -> str:
    """The path of gcc, once it is clear that this machine can run what that will make."""
    if platform.machine() != "x86_64" or not {"avx2", "fma", "f16c"} <= set(
        Path("/proc/cpuinfo").read_text().split()
    ):
        raise SimulationError("The simulator needs an x86-64 processor with AVX2, and this is none.")
    if not (path := shutil.which("gcc")):
        raise SimulationError(
            "The simulator translates kernels to C, and there is no `gcc` on the PATH. Install version 11 or "
            "later, as with `apt install gcc` or `conda install -c conda-forge gcc`."
        )
    return path


def build(files: dict[str, bytes], *flags: str, needs: tuple[str, ...] = ()) -> Path:
    """The library made of `files`: C sources, headers and objects, by name. Load what it `needs` first."""
    digest = hashlib.sha256(repr((_FLAGS, flags, sorted(files.items()))).encode()).hexdigest()
    library = directory() / f"{digest[:32]}.so"
    if not _is_whole(library):
        with TemporaryDirectory(dir=directory()) as scratch:
            for name, content in files.items():
                Path(scratch, name).write_bytes(content)
            inputs = [name for name in files if not name.endswith(".h")]
            command = [compiler(), *_FLAGS, *_FLAGS_OF_ERRORS, *inputs, *flags, *needs, "-lm", "-o", "out.so"]
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=False)
            if done.returncode:
                raise SimulationError(
                    "gcc failed on the simulator's code. It must be version 11 or later, with the C library's "
                    f"headers.\n{done.stderr[:4000]}"
                )
            code = (built := Path(scratch, "out.so")).read_bytes()
            built.write_bytes(code + hashlib.sha256(code).digest())
            built.replace(library)
    return library


def _is_whole(library: Path) -> bool:
    """Loading a damaged library ends the process. So each ends in its own digest, which the loader ignores."""
    content = library.read_bytes() if library.exists() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def load_kernel(source: str) -> ctypes.CDLL:
    """Optimising a kernel takes gcc far longer than it saves on tests."""
    runtime()
    files = {"kernel.c": source.encode(), "simulator.h": _runtime_files()["simulator.h"]}
    return ctypes.CDLL(str(build(files, "-O0", needs=(str(_runtime_path()),))))


@cache
def runtime() -> ctypes.CDLL:
    return ctypes.CDLL(str(_runtime_path()))


@cache
def _runtime_files() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(RUNTIME.glob("*.[ch]"))}


@cache
def _runtime_path() -> Path:
    return build(
        _runtime_files(),
        "-O3",
        "-frounding-math",
        "-fno-semantic-interposition",
        "-Wl,-Bsymbolic,-soname,libcula_simulator.so",
    )
