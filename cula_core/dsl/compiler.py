"""One call of `cute.compile` that yields PTX and a cubin on every build, with or without a GPU."""

import gc
import os
import re
import shlex
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cutlass import cute
from cutlass.cutlass_dsl import CuTeDSL

from cula_core.dsl.build import current_build
from cula_core.dsl.target import has_gpu
from cula_core.errors import ArgumentError, CompileError, CulaError, UnsupportedError

# Before 4.9.0, concurrent compiles return each other's PTX with no error.
LOCK = threading.RLock()
_OURS = ("--gpu-arch", "--dump-dir")
_COMPILER_ERRORS = {"MLIRError", "CompilerDiagnosticError", "CompilationError"}
_MAX_CAUSES, _MAX_WIDTH = 40, 1000
_LEAVES_THE_CODE = re.compile(
    r"^(log|print|keep|dump|warnings)_|cach(e|ing)|_?arch$|stacktrace|profiling|shared_libs|toolkit|tvm_ffi"
)

# By process id: what each fork of this process keeps alive.
_inherited: dict[int, list[object]] = {os.getpid(): []}


def compile_to_binary(fn: Any, args: tuple[Any, ...], arch: str, options: str) -> tuple[Any, str, bytes]:
    """CuTeDSL's compiled object, its PTX and its cubin."""
    flags = split(options)
    with compiling(arch, tvm_ffi="--enable-tvm-ffi" in flags) as directory:
        flags += ["--gpu-arch", arch, "--keep-ptx", "--keep-cubin", "--dump-dir", directory]
        # With no driver, 4.4.2 fails to create the engine that would launch the kernel.
        function = cute.compile(fn, *args, no_jit_engine=not has_gpu(), options=shlex.join(flags))
        if (code := dumped(directory)) is None:
            raise launches_nothing(fn)
        return function, *code


@contextmanager
def compiling(arch: str, *, tvm_ffi: bool) -> Iterator[str]:
    """Surrounds one compile, and gives it a directory to dump into. A rejected kernel is a `CompileError`."""
    with LOCK, TemporaryDirectory(prefix="cula-") as directory, _allowing_no_engine(tvm_ffi):
        _hold_inherited_contexts()
        try:
            yield directory
        except CulaError:
            raise
        except Exception as error:
            if type(error).__name__ not in _COMPILER_ERRORS and "Verification failed" not in str(error):
                raise
            raise CompileError(f"Compiling for {arch} failed: {_summary(str(error))}", str(error)) from None


@contextmanager
def _allowing_no_engine(tvm_ffi: bool) -> Iterator[None]:
    """4.5 asserts that a TVM-FFI function with a default or keyword argument has an engine to launch it."""
    if not (current_build().before("4.6") and (tvm_ffi or CuTeDSL._get_dsl().envar.enable_tvm_ffi)):
        yield
        return
    from unittest.mock import patch

    from cutlass.cutlass_dsl.tvm_ffi_provider import TVMFFIJitCompiledFunctionWithKwargs as Function

    def refuse(*_args: Any) -> None:
        raise UnsupportedError("Cannot launch: this function was compiled with no CUDA device.")

    create = Function._create_tvm_ffi_function
    with patch.object(Function, "_create_tvm_ffi_function", lambda function: create(function) or refuse):
        yield


def code_settings() -> list[tuple[str, Any]]:
    """What the `CUTE_DSL_*` variables have set, but for what is known to leave the code as it is."""
    settings = vars(CuTeDSL._get_dsl().envar).items()
    plain = ((name, value) for name, value in settings if isinstance(value, int | float | str))
    return sorted((name, value) for name, value in plain if not _LEAVES_THE_CODE.search(name))


def dumped(directory: str) -> tuple[str, bytes] | None:
    """The PTX and the cubin of a compile, or None if it has no kernel."""
    # Read the files: for sm_110a, `__ptx__` and `__cubin__` hold dead paths on some builds.
    ptx, cubin = (next(Path(directory).glob(f"*.{suffix}"), None) for suffix in ("ptx", "cubin"))
    return None if ptx is None or cubin is None else (ptx.read_text().replace("\0", ""), cubin.read_bytes())


def launches_nothing(fn: Any) -> ArgumentError:
    name = getattr(fn, "__name__", type(fn).__name__)
    return ArgumentError(f"{name} launches no kernel. Pass a @cute.jit function that launches one.")


def split(options: str) -> list[str]:
    """A user's options for `cute.compile`, as words."""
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
    """The messages of a compiler log that name the cause, each whole, without the IR and source that it quotes."""
    text = re.sub(r"\x1b\[[\d;]*m", "", log)
    # From 4.6 on CuTeDSL wraps ptxas's lines, and indents all of its log alike.
    text = re.sub(r"\n {8,}(?!ptxas |[ %^\"}])", " ", text)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    lines = [line for line in lines if "see current operation" not in line]
    named = (line for line in lines if re.search(r"\b(error|fatal)\b|^ptxas ", line, re.IGNORECASE))
    causes = list(dict.fromkeys(named)) or lines[:6]
    rest = [f"and {len(causes) - _MAX_CAUSES} more, in the error's `log`"] * (len(causes) > _MAX_CAUSES)
    return "\n  ".join([*(line[:_MAX_WIDTH] for line in causes[:_MAX_CAUSES]), *rest])


def _hold_inherited_contexts() -> None:
    """In a fork, CuTeDSL's caches hold the MLIR contexts of the parent's compiles.

    Evicting one would join threads that the fork left behind, and crash.
    """
    if os.getpid() not in _inherited:
        kind, frozen = type(lru_cache(print)), gc.get_freeze_count()
        gc.unfreeze()  # or `get_objects` would not list them
        _inherited[os.getpid()] = gc.get_referents(*(each for each in gc.get_objects() if type(each) is kind))
        if frozen:
            gc.freeze()


# A fork waits for the compiles in progress. Its child would inherit a lock that no thread will release, and a
# compiler that is halfway through a trace. The handlers run last to first, so the locks are taken in a compile's order.
for _lock in (getattr(sys.modules.get("cutlass.base_dsl.dsl_lock"), "dsl_lock", None), LOCK):
    if _lock is not None:
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
