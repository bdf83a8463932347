"""The host side of a compiled function: its signature as it was lowered, and its object code."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cutlass import cute

from cula_core.dsl import mlir
from cula_core.dsl.compiler import LOCK

_ANY_CPU = '[["target-cpu", "generic"], ["target-features", ""]]'
_FAT_BINARY = b"\x50\xed\x55\xba"


@contextmanager
def exporting(function: Any) -> Iterator[None]:
    """Surrounds the writing of `function`'s object code, which will run on any CPU of this architecture.

    CuTeDSL by itself uses every extension of the CPU that compiles. Its `_mlir_` wrappers, which take an array
    of arguments, still do: they are added later. Code that may be moved to another machine must not call them.
    """
    ir = mlir.ir
    with LOCK:
        # Writing resolves every symbol: the runtime's, which builds before 4.9.0 load only with a GPU, and
        # GCC's conversions of 16-bit floats.
        for path in (*cute.runtime.find_runtime_libraries(enable_tvm_ffi=False), "libgcc_s.so.1"):
            ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        with function.ir_module.context:
            added = list(ir.Attribute.parse(_ANY_CPU))
            for each in _definitions(function):
                present = each.attributes["passthrough"] if "passthrough" in each.attributes else ()  # noqa: SIM401
                kept = [attribute for attribute in present if attribute not in added]
                each.attributes["passthrough"] = ir.ArrayAttr.get(kept + added)
        yield


def tvm_ffi_object(function: Any, name: str) -> bytes:
    """The object code of a function that was compiled for TVM-FFI, under `name`."""
    with exporting(function), TemporaryDirectory(prefix="cula-") as directory:
        function.export_to_c(f"{directory}/{name}.o", function_name=name)
        return Path(directory, f"{name}.o").read_bytes()


def gpu_binaries(function: Any) -> list[bytes]:
    """The fat binaries that `function` loads."""
    operations = (each.operation for each in function.ir_module.body.operations)
    values = (each.attributes["value"] for each in operations if "value" in each.attributes)
    strings = (getattr(each, "value_bytes", b"") for each in values)
    return [each for each in strings if each.startswith(_FAT_BINARY)]


def parameter_types(function: Any) -> list[str] | None:
    """The LLVM types that `function` reads, or None if it is no plain function that returns a CUDA status."""
    if type(function).__name__.startswith("TVMFFI"):
        return None
    for each in _definitions(function):
        if each.attributes["sym_name"].value == function.function_name:
            # As text: on 4.4.2, asking a block for its arguments outside a trace aborts the process.
            if match := re.fullmatch(r"!llvm\.func<i32 \((.*)\)>", str(each.attributes["function_type"])):
                return _items(match[1])
    return None


def _items(text: str) -> list[str]:
    """`text`, split at the commas that are in no brackets."""
    items: list[str] = []
    for piece in filter(None, text.split(", ")):
        if items and items[-1].count("(") > items[-1].count(")"):
            items[-1] += f", {piece}"
        else:
            items.append(piece)
    return items


def _definitions(function: Any) -> list[Any]:
    operations = (each.operation for each in function.ir_module.body.operations)
    return [each for each in operations if each.name == "llvm.func" and len(each.regions[0].blocks)]
