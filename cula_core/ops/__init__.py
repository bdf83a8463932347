"""The operations: one function per PTX instruction, callable inside a CuTeDSL kernel."""

from typing import TYPE_CHECKING, Any

from cula_core.dsl.build import import_cutlass

import_cutlass()

# ruff: noqa: E402
import cula_core.dispatch.emit  # noqa: F401 (makes ops callable)
from cula_core.dispatch.registry import catalogue as _catalogue
from cula_core.dispatch.scope import current_registry as _current_registry
from cula_core.errors import UnknownNameError
from cula_core.ops import atoms as _atoms
from cula_core.ops import descriptors as _descriptors
from cula_core.ops import registers as _registers
from cula_core.ops.arithmetic import *
from cula_core.ops.async_copy import *
from cula_core.ops.atoms import *
from cula_core.ops.bit_manipulation import *
from cula_core.ops.conversion import *
from cula_core.ops.descriptors import *
from cula_core.ops.memory import *
from cula_core.ops.multimem import *
from cula_core.ops.registers import *
from cula_core.ops.scalar_arithmetic import *
from cula_core.ops.synchronisation import *
from cula_core.ops.tensor_memory import *
from cula_core.ops.warp import *
from cula_core.ops.warp_matrix import *
from cula_core.ops.warpgroup_matrix import *
from cula_core.spec import Op

CATALOGUE: tuple[Op[...], ...] = tuple(value for value in list(globals().values()) if isinstance(value, Op))
_catalogue.update(globals())


class _UnknownOp(UnknownNameError, AttributeError):
    """Also an AttributeError, so that `hasattr(ops, name)` works."""


if not TYPE_CHECKING:
    __all__ = [*(op.name for op in CATALOGUE), *_atoms.__all__, *_descriptors.__all__, *_registers.__all__]

    def __getattr__(name: str) -> Any:
        """The ops that plugins declare."""
        if name.startswith("_"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        known = _current_registry().ops
        if name not in known:
            raise _UnknownOp("op", name, known)
        return known[name]
