"""The one importer of `cutlass._mlir`. Attributes load on first access, after a probe."""

import sys
from functools import cache
from importlib import import_module
from typing import Any

from cula_core.dsl.build import current_build
from cula_core.errors import BuildError

# What the gateway relies on. `vector.extractelement` is absent on purpose: 4.6 removed it.
_RELIED_ON = {
    "ir": (
        "ArrayAttr",
        "Attribute",
        "Block",
        "BlockArgument",
        "InsertionPoint",
        "IntegerType",
        "Location",
        "Module",
        "OpResult",
        "Type",
        "Value",
        "VectorType",
    ),
    "passmanager": ("PassManager",),
    "dialects.arith": ("bitcast",),
    "dialects.cute_nvgpu": ("atom_make_exec_tma", "get_tma_desc_addr"),
    "dialects.llvm": ("PointerType", "StructType", "bitcast", "extractvalue", "inline_asm", "inttoptr"),
    "dialects.nvvm": (),
    "dialects.vector": ("bitcast", "extract", "from_elements"),
}
_ADVICE = "`cula doctor` gives the repair."
_PATHS = {path.removeprefix("dialects."): path for path in _RELIED_ON}


@cache
def _load(path: str) -> Any:
    build = current_build()
    try:
        module = import_module(f"cutlass._mlir.{path}")
    except ImportError as error:
        raise BuildError(f"CuTeDSL {build} has no usable `{path}` bindings ({error}). {_ADVICE}") from error
    if missing := [name for name in _RELIED_ON[path] if not hasattr(module, name)]:
        raise BuildError(f"CuTeDSL {build} lacks `{path}.{missing[0]}`, which cula-core needs. {_ADVICE}")
    return module


def probe() -> None:
    """Raise `BuildError` unless every binding that the gateway relies on exists."""
    for path in _RELIED_ON:
        _load(path)


def op_helpers() -> Any:
    """The module that gives operations their source lines, or None in a release that keeps it elsewhere."""
    return sys.modules.get("cutlass._mlir_helpers.op")


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = globals()[name] = _load(_PATHS[name])
    return module
