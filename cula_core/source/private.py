"""Which dotted names lead into CuTeDSL's private modules. tests/source/lint holds these tables to the real builds."""

from functools import cache
from typing import NamedTuple

DIALECTS = "cutlass._mlir.dialects."

# For each private module, the names under which other modules of cutlass hold it.
_HELD_AS = {
    "_mlir._mlir_libs._cutlass_ir": "_cutlass_ir",
    "_mlir._mlir_libs._cutlass_ir._mlirExecutionEngine": "_mlirExecutionEngine",
    "_mlir.dialects.arith": "arith _arith mlir_arith",
    "_mlir.dialects.builtin": "builtin",
    "_mlir.dialects.cf": "cf",
    "_mlir.dialects.cuda": "cuda cuda_dialect _cuda_dialect",
    "_mlir.dialects.cute": "cute _cute_ir",
    "_mlir.dialects.cute_nvgpu": "_cute_nvgpu_ir",
    "_mlir.dialects.func": "func",
    "_mlir.dialects.gpu": "gpu cutlass_gpu",
    "_mlir.dialects.iket": "iket",
    "_mlir.dialects.lir": "cutlass_lir cutlass_lir_ir _lir_ir",
    "_mlir.dialects.llvm": "llvm _llvm mlir_llvm",
    "_mlir.dialects.math": "math math_ir",
    "_mlir.dialects.nvvm": "nvvm _nvvm _nvvm_raw dialect",
    "_mlir.dialects.pyir": "pyir",
    "_mlir.dialects.scf": "scf",
    "_mlir.dialects.ub": "ub",
    "_mlir.dialects.vector": "vector vector_d mlir_vector _vector_dialect",
    "_mlir.execution_engine": "execution_engine",
    "_mlir.extras.types": "T",
    "_mlir.ir": "ir _ir",
    "_mlir.passmanager": "passmanager",
    "_mlir_helpers.arith": "arith_helper cutlass_arith",
    "_mlir_helpers.cuda": "cuda_helper",
    "_mlir_helpers.math": "_base_math",
}
REEXPORTS = {name: f"cutlass.{module}" for module, names in _HELD_AS.items() for name in names.split()}

# Names that mean something public elsewhere in cutlass, with the only modules where they are private.
ONLY_IN = {
    "cuda": "cutlass_dsl.cuda_event_adapter cutlass_dsl.cuda_library_adapter cutlass_dsl.cuda_stream_adapter",
    "cuda_helper": "cutlass_dsl cutlass_dsl.cutlass",
    "cute": "cute.ffi cutlass_dsl cutlass_dsl.cutlass",
    "iket": "cute.experimental.iket.iket",
    "math": "base_dsl.typing cute.arch cute.arch.nvvm_wrappers cute.math",
}
# The reverse: the modules where a name that is usually private is a public module.
_EXCEPT_IN = {"vector": ("", "base_dsl", "cutlass_dsl", "cutlass_dsl.cutlass")}


class Private(NamedTuple):
    """A private thing's own dotted name, and whether it was reached through another module's copy."""

    name: str
    reexported: bool


@cache
def private(path: str) -> Private | None:
    """What the dotted name `path` reaches, if that is private."""
    root, *parts = path.split(".")
    if root != "cutlass":
        return None
    for index, part in enumerate(parts):
        if part in ("_mlir", "_mlir_helpers"):
            return Private(path, reexported=False)
        if _holds(".".join(parts[:index]), part):
            return Private(".".join([REEXPORTS[part], *parts[index + 1 :]]), reexported=True)
    return None


def _holds(module: str, name: str) -> bool:
    if name in ONLY_IN:
        return module in ONLY_IN[name].split()
    return name in REEXPORTS and module not in _EXCEPT_IN.get(name, ())
