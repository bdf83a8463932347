"""The one importer of `cutlass._mlir`. Attributes load on first access, after a probe."""

import sys
from functools import cache
from importlib import import_module
from typing import Any

from cula_core.dsl.identity import identify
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
    "dialects.cute": (),
    "dialects.math": (),
    "dialects.nvvm": (),
    "dialects.vector": ("bitcast", "extract", "from_elements"),
}
_ADVICE = "`cula doctor` gives the repair."
_PATHS = {path.removeprefix("dialects."): path for path in _RELIED_ON}


@cache
def _load(path: str) -> Any:
    build = identify()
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
    language()
    arch_names()


def language() -> Any:
    """The class whose instance holds a compile's target. There is no public accessor; CuTe's atoms use this one."""
    kind = import_module("cutlass.cutlass_dsl").CuTeDSL
    if not (hasattr(kind, "_get_dsl") and hasattr(kind, "get_arch_enum")):
        raise BuildError(f"CuTeDSL {identify()} does not tell its target. {_ADVICE}")
    return kind


def arch_names() -> list[str]:
    """The names of CuTeDSL's architectures. The enum became public in 4.7, where its old home started to warn."""
    home = import_module("cutlass")
    return list((home if hasattr(home, "Arch") else import_module("cutlass.base_dsl.arch")).Arch.__members__)


def op_helpers() -> Any:
    """The module that gives operations their source lines, or None in a release that keeps it elsewhere."""
    return sys.modules.get("cutlass._mlir_helpers.op")


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = globals()[name] = _load(_PATHS[name])
    return module
