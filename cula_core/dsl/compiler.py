"""One call of `cute.compile` that yields PTX and a cubin on every build, with or without a GPU."""

import re
import shlex
import threading
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cutlass import cute

from cula_core.dsl.target import has_gpu
from cula_core.errors import ArgumentError, CompileError, CulaError

# Before 4.9.0, concurrent compiles return each other's PTX with no error.
LOCK = threading.RLock()
_OURS = ("--gpu-arch", "--dump-dir")
_COMPILER_ERRORS = {"MLIRError", "CompilerDiagnosticError", "CompilationError"}


def compile_to_binary(fn: Any, args: tuple[Any, ...], arch: str, options: str) -> tuple[Any, str, bytes]:
    """CuTeDSL's compiled object, its PTX and its cubin."""
    with LOCK, TemporaryDirectory(prefix="cula-") as directory:
        flags = [*_split(options), "--gpu-arch", arch, "--keep-ptx", "--keep-cubin", "--dump-dir", directory]
        try:
            # With no driver, 4.4.2 fails to create the engine that would launch the kernel.
            function = cute.compile(fn, *args, no_jit_engine=not has_gpu(), options=shlex.join(flags))
        except CulaError:
            raise
        except Exception as error:
            if type(error).__name__ not in _COMPILER_ERRORS and "Verification failed" not in str(error):
                raise
            raise CompileError(f"Compiling for {arch} failed: {_summary(str(error))}", str(error)) from None
        # Read the files: for sm_110a, `__ptx__` and `__cubin__` hold dead paths on some builds.
        ptx, cubin = (next(Path(directory).glob(f"*.{suffix}"), None) for suffix in ("ptx", "cubin"))
        if ptx is None or cubin is None:
            name = getattr(fn, "__name__", type(fn).__name__)
            raise ArgumentError(f"{name} launches no kernel. Pass a @cute.jit function that launches one.")
        return function, ptx.read_text().replace("\0", ""), cubin.read_bytes()


def _split(options: str) -> list[str]:
    try:
        flags = shlex.split(options)
    except ValueError as error:
        raise ArgumentError(f"Cannot read the compile options {options!r}: {error}.") from None
    if clash := next((flag for flag in flags if flag.partition("=")[0] in _OURS), None):
        raise ArgumentError(
            f"`options` may not hold {clash}: pass the target as `arch=`, and read `.ptx` and `.cubin` "
            "from the result."
        )
    return flags


def _summary(log: str) -> str:
    """The lines of a compiler log that name the cause, without the IR that it quotes."""
    lines = [line.strip() for line in re.sub(r"\x1b\[[\d;]*m", "", log).splitlines() if line.strip()]
    lines = [line for line in lines if "see current operation" not in line]
    causes = [line for line in lines if re.search(r"\b(error|fatal)\b", line, re.IGNORECASE)] or lines
    return "\n  ".join(line[:300] for line in list(dict.fromkeys(causes))[:6])
