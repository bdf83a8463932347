"""The enums of MLIR's bindings, each under every name that it has had: `enums.ReduxKind` is `enums.ReductionKind`."""

from typing import Any

from cula_core.dsl import mlir
from cula_core.dsl.modifiers import ENUMS


def __getattr__(name: str) -> Any:
    if name not in ENUMS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    dialect, names = ENUMS[name]
    for each in (name, *names):
        if hasattr(getattr(mlir, dialect), each):
            return getattr(getattr(mlir, dialect), each)
    raise AttributeError(f"The installed CuTeDSL has no enum {' or '.join(names)}.")
