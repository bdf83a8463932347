"""Builds shared libraries with gcc, and keeps them on disk under a hash of what went in."""

import ctypes
import hashlib
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

RUNTIME = Path(__file__).parent / "runtime"
_FLAGS = ("-shared", "-fPIC", "-march=x86-64-v3", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off")
_FLAGS_OF_ERRORS = ("-Werror=implicit-function-declaration", "-Wno-overflow", "-Wno-div-by-zero")


def cache_directory() -> Path:
    return user_cache_path("cula-simulator", version="1", ensure_exists=True)


def build(files: dict[str, bytes], *flags: str) -> Path:
    """The library made of `files`: C sources, headers and objects, by name."""
    digest = hashlib.sha256(repr((_FLAGS, flags, sorted(files.items()))).encode()).hexdigest()
    library = cache_directory() / f"{digest[:32]}.so"
    if not library.exists():
        with TemporaryDirectory(dir=library.parent) as directory:
            for name, content in files.items():
                Path(directory, name).write_bytes(content)
            inputs = [name for name in files if not name.endswith(".h")]
            command = ["gcc", *_FLAGS, *_FLAGS_OF_ERRORS, *inputs, *flags, "-lm", "-o", "out.so"]
            done = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
            if done.returncode:
                raise RuntimeError(f"gcc failed on the simulator's code:\n{done.stderr[:4000]}")
            Path(directory, "out.so").replace(library)
    return library


def load_kernel(source: str) -> ctypes.CDLL:
    """Optimising a kernel takes gcc far longer than it saves on tests."""
    headers = {name: text for name, text in _runtime_files().items() if name.endswith(".h")}
    return ctypes.CDLL(str(build({"kernel.c": source.encode(), **headers}, "-O0", str(_runtime_path()))))


@cache
def runtime() -> ctypes.CDLL:
    return ctypes.CDLL(str(_runtime_path()))


@cache
def _runtime_files() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(RUNTIME.glob("*.[ch]"))}


@cache
def _runtime_path() -> Path:
    return build(_runtime_files(), "-O3", "-frounding-math", "-fno-semantic-interposition", "-Wl,-Bsymbolic")
