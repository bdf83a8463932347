"""Each expression that lint advises traces, and gives the operation that it replaces."""

import warnings

import cutlass
from cutlass import Boolean, Float16, Float32, Int16, Int32, Int64, Uint32, Uint64, cute

from cula_core import compat, ops
from cula_core.dsl import mlir
from cula_core.source.lint.equivalents import EQUIVALENTS
from tests.support import build

# For the bindings that do not take Int32: the class of `a` and `b`, and `dtype`.
CLASSES = {
    "arith.extf": (Float16, Float32),
    "arith.truncf": (Float32, Float16),
    "arith.extsi": (Int32, Int64),
    "arith.extui": (Uint32, Uint64),
    "arith.trunci": (Int32, Int16),
    "arith.sitofp": (Int32, Float32),
    "arith.uitofp": (Uint32, Float32),
    "arith.fptosi": (Float32, Int32),
    "arith.fptoui": (Float32, Uint32),
    "arith.bitcast": (Int32, Float32),
    "vector.bitcast": (Int32, Float32),
}
# These come out as an op, or as other operations with the same result. The `llvm` ones are lowerings of those here.
INDIRECT = """math.absf math.absi math.fma math.ctlz math.ctpop vector.shuffle vector.insert_strided_slice
    vector.shape_cast vector.extract vector.extractelement vector.insert vector.insertelement vector.broadcast
    vector.splat"""


def classes(binding):
    if binding in CLASSES:
        return CLASSES[binding]
    is_float = binding.endswith("f") or binding.startswith(("llvm.f", "math."))
    if is_float and binding not in ("math.absi", "math.ctlz", "math.ctpop"):
        return Float32, Float32
    return (Uint32 if binding.endswith("ui") else Int32), Int32


def test_each_expression_traces_to_its_operation():
    pairs = [(text, binding) for text, names in EQUIVALENTS.items() for binding in names.split()]
    pairs = [
        (text, binding) for text, binding in pairs if "atom" not in text
    ]  # tests/source/migrate has a TMA kernel
    emitted = {}

    def body(pointer, word):
        block = mlir.ir.InsertionPoint.current.block
        for text, binding in pairs:
            source, dtype = classes(binding)
            a, b = source(word), source(word + 1)
            names = {"cutlass": cutlass, "cute": cute, "ops": ops, "compat": compat}
            names |= {"a": a, "b": b, "c": a if "fma" in text else Boolean(word > 0), "dtype": dtype, "i": 1}
            names |= {"v": ops.tensor_ssa((a, b)), "values": (a, b), "shape": (2,), "start": 1, "size": 1}
            names |= {"p": pointer, "space": "shared", "constant": 3, "sem": "sc", "scope": "gpu"}
            names |= {"results": ops.ld_global(pointer, num=2)}
            before = len(block.operations)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", (DeprecationWarning, FutureWarning)[text == "a % b"])
                result = eval(text, names)
            if binding == "arith.constant":
                result.ir_value()
            emitted[text, binding] = {each.operation.name for each in list(block.operations)[before:]}

    build(body)
    direct = [key for key in pairs if not key[1].startswith("llvm.") and key[1] not in INDIRECT.split()]
    assert len(direct) > 50
    assert [key for key in direct if key[1].rstrip("_") not in emitted[key]] == []
