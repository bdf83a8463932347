"""Has CuTeDSL compile with no driver, and its compiled functions run on the simulator."""

import copy
import ctypes
import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cutlass
from cutlass import cute
from cutlass.base_dsl import compiler as options
from cutlass.base_dsl.dsl import BaseDSL
from cutlass.base_dsl.export.external_binary_module import ExternalBinaryModule
from cutlass.cutlass_dsl.cuda_jit_executor import CudaDialectJitCompiledFunction

from cula_core.dsl import trace
from cula_core.dsl.host_code import exporting, gpu_binaries, tvm_ffi_object
from cula_core.posing.patches import Patches
from cula_core.simulator import binaries, host
from cula_core.simulator.ledger import scratch_directory
from cula_core.simulator.source_lines import keep_source_lines, with_true_files

__tracebackhide__ = True  # pytest shows a hazard at the user's call
_NO_CACHE = 5
"""The place of `no_cache` among the arguments of `compile_and_cache`."""


def simulate_functions(patches: Patches) -> None:
    directory = patches.enter_context(scratch_directory())
    keep_source_lines(patches)
    patches.replace(BaseDSL, "_func", _keeping_ptx(BaseDSL._func, directory))
    patches.wrap(BaseDSL, "compile_and_cache", _remembering_ptx)
    patches.replace(CudaDialectJitCompiledFunction, "to", lambda function, device=None: _Executor(function))
    patches.wrap(CudaDialectJitCompiledFunction, "dump_to_object", _exportable)
    if hasattr(CudaDialectJitCompiledFunction, "get_aux_func"):
        patches.wrap(CudaDialectJitCompiledFunction, "get_aux_func", _with_engine)
    for module in (cute.runtime, getattr(cutlass, "runtime", None)):
        if hasattr(module, "load_module"):
            patches.replace(module, "load_module", _Module)
    if find_spec("tvm_ffi"):
        from cutlass.cutlass_dsl import tvm_ffi_provider as ffi

        patches.replace(
            ffi.TVMFFIJitCompiledFunctionWithKwargs, "_create_tvm_ffi_function", _linked_when_called
        )
        patches.replace(ffi.TVMFFIJitCompiledFunction, "__call__", _call_positionally)


def _keeping_ptx(original: Callable[..., Any], directory: Path) -> Callable[..., Any]:
    def start(dsl: Any, body: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not trace.tracing():
            dsl.compile_options = copy.deepcopy(dsl.compile_options)
            chosen = dsl.compile_options.options
            dumps = any(kind.__name__.startswith("Keep") and chosen[kind].value for kind in chosen)
            if not (dumps or dsl.envar.keep_ptx or dsl.envar.keep_cubin or chosen[options.DumpDir].value):
                (own := directory / str(os.getpid())).mkdir(
                    exist_ok=True
                )  # a fork dumps under the same names
                chosen[options.DumpDir].value = str(own)
            chosen[options.KeepPTX].value = chosen[options.GenerateLineInfo].value = True
        return original(dsl, body, *args, **kwargs)

    return start


def _remembering_ptx(original: Callable[..., Any]) -> Callable[..., Any]:
    """CuTeDSL's own caches keep no PTX, so direct calls of a jit function get one of ours."""
    called: dict[str, Any] = {}

    def compile_and_cache(dsl: Any, *args: Any, **kwargs: Any) -> Any:
        key, no_cache = args[1], args[_NO_CACHE]
        if not no_cache and key in called:
            return called[key]
        function = original(dsl, *args[:_NO_CACHE], True, *args[_NO_CACHE + 1 :], **kwargs)
        for binary in gpu_binaries(function):
            # For sm_110a the file has another name than the one that CuTeDSL gives.
            named = Path(dsl.compile_options.full_ptx_path)
            dumps = [named] if named.exists() else named.parent.glob("*.ptx")
            newest = max(dumps, key=lambda path: path.stat().st_mtime_ns)
            binaries.remember(binary, with_true_files(newest.read_text().replace("\0", "")))
        return function if no_cache else called.setdefault(key, function)

    return compile_and_cache


def _exportable(dump: Callable[..., bytes]) -> Callable[..., bytes]:
    def dump_to_object(function: Any, *args: Any, **kwargs: Any) -> bytes:
        with exporting(function):
            return dump(function, *args, **kwargs)

    return dump_to_object


def _linked(function: Any) -> ctypes.CDLL:
    """Its host code, under the prefix `entry`."""
    # The object would hold the signature, pickled, and a default such as a stream cannot be.
    provider = function.export_provider
    signatures = getattr(provider, "signature_processor", None) or provider.arg_spec_processor
    with patch.object(signatures, "dumps", lambda _: b"unused"):
        return host.load(function.dump_to_object("entry"))


def _with_engine(find: Callable[..., Any]) -> Callable[..., Any]:
    """A function's helpers, such as the one that sizes its workspace, are looked up in its engine."""

    def get_aux_func(function: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function.engine, _Engine):
            return find(function, *args, **kwargs)
        with patch.multiple(function, engine=_Engine(_linked(function)), prefix="entry"):
            return find(function, *args, **kwargs)

    return get_aux_func


class _Executor:
    """Stands for CuTeDSL's `JitExecutor`."""

    def __init__(self, function: Any) -> None:
        self.generate_execution_args = function.generate_execution_args
        if isinstance(function.engine, _Engine):
            self._entry = host.plain_entry(function.engine.library, function.prefix, function.function_name)
        else:
            symbol = f"_mlir_entry__mlir_ciface_{function.function_name}"
            self._entry = host.plain_entry(_linked(function), "entry", symbol)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        addresses, _alive = self.generate_execution_args(*args, **kwargs)
        return self.run_compiled_program(addresses)

    def run_compiled_program(self, addresses: list[Any]) -> Any:
        return self._entry(*addresses)


class _Engine:
    """Stands for the engine that holds a loaded file."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library

    def lookup(self, name: str) -> int | None:
        found = getattr(self.library, name, None)
        return ctypes.cast(found, ctypes.c_void_p).value if found else None

    raw_lookup = lookup


class _Module(ExternalBinaryModule):
    """Stands for the result of `cute.runtime.load_module`."""

    def __init__(self, file_path: str, *, enable_tvm_ffi: bool = False) -> None:
        for path in cute.runtime.find_runtime_libraries(enable_tvm_ffi=enable_tvm_ffi):
            ctypes.CDLL(path)  # A shared library may name them, with no directory.
        self.enable_tvm_ffi, self.engine = enable_tvm_ffi, _Engine(host.load(Path(file_path).read_bytes()))

    def __getattr__(self, name: str) -> Any:
        if self.enable_tvm_ffi:
            return host.tvm_ffi_entry(self.engine.library, name)
        return super().__getattr__(name)

    __getitem__ = __getattr__


def _linked_when_called(function: Any) -> Callable[..., Any]:
    entry = cache(lambda: host.tvm_ffi_entry(host.load(tvm_ffi_object(function, "entry")), "entry"))
    return lambda *args: entry()(*args)


def _call_positionally(function: Any, *args: Any) -> Any:
    if "_simulated" not in vars(function):
        function._simulated = _linked_when_called(function)
    return function._simulated(*args)
