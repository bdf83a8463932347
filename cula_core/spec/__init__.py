"""What an op is made of: operands, forms, targets and samples."""

from cula_core.spec import targets
from cula_core.spec.form import Effect, Form, mnemonic
from cula_core.spec.op import Op, Sample, operation, require
from cula_core.spec.operands import Operand, Registers, dtype_of
from cula_core.spec.slots import Slot, address, group, scalar, words

__all__ = [
    "Effect",
    "Form",
    "Op",
    "Operand",
    "Registers",
    "Sample",
    "Slot",
    "address",
    "dtype_of",
    "group",
    "mnemonic",
    "operation",
    "require",
    "scalar",
    "targets",
    "words",
]
