"""Public CuTeDSL or plain Python for the operations of MLIR's general dialects. tests/lint traces each one.

`a`, `b` and `c` are scalars, `v` is a `TensorSSA`, `p` a `cute.Pointer` and `i` an index.
"""

# For each replacement, the bindings that it stands for.
EQUIVALENTS = {
    "a + b": "arith.addi arith.addf",
    "a - b": "arith.subi arith.subf",
    "a * b": "arith.muli arith.mulf",
    "a / b": "arith.divf",
    "-a": "arith.negf",
    "cutlass.select_(c, a, b)": "arith.select llvm.select",
}

_BY_LETTERS: dict[str, tuple[str, ...]] = {}
for _replacement, _bindings in EQUIVALENTS.items():
    for _binding in _bindings.replace("_", "").split():
        _BY_LETTERS[_binding] = (*_BY_LETTERS.get(_binding, ()), _replacement)


def equivalent(binding: str) -> tuple[str, ...]:
    """The replacements for a function such as `arith.select`, or for its class, `arith.SelectOp`."""
    return _BY_LETTERS.get(binding.removesuffix("Op").replace("_", "").lower(), ())
