"""The plugin API: all that a backend needs, ours included. `API` is its version."""

from cula_core.dsl.build import import_cutlass

import_cutlass()

# ruff: noqa: E402
import cula_core.ops  # noqa: F401 (gives the registry the ops that a backend is checked against)
from cula_core.dispatch.backend import API, Backend, Call
from cula_core.dispatch.scope import registered
from cula_core.dsl import raw
from cula_core.dsl.trace import here, vectorizing
from cula_core.spec import (
    Form,
    Operand,
    Registers,
    Sample,
    address,
    group,
    mnemonic,
    require,
    scalar,
    targets,
    words,
)

__all__ = [
    "API",
    "Backend",
    "Call",
    "Form",
    "Operand",
    "Registers",
    "Sample",
    "address",
    "group",
    "here",
    "mnemonic",
    "raw",
    "registered",
    "require",
    "scalar",
    "targets",
    "vectorizing",
    "words",
]
