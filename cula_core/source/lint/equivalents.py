"""What to write for an operation of MLIR's general dialects. tests/source/lint traces each of these expressions.

`a`, `b` and `c` are scalars, `v` is a `TensorSSA`, `p` a `cute.Pointer`, `i` an index and `dtype` a DSL class.
`results` is the tuple that an op or `inline_ptx` returns.
"""

_MATH = "cos erf exp exp2 log log2 rsqrt sin sqrt tanh"

# For each expression, the bindings that it stands for.
EQUIVALENTS = {
    "a + b": "arith.addi arith.addf llvm.add llvm.fadd",
    "a - b": "arith.subi arith.subf llvm.sub llvm.fsub",
    "a * b": "arith.muli arith.mulf llvm.mul llvm.fmul",
    "a / b": "arith.divf llvm.fdiv",
    "a // b": "arith.divui llvm.udiv",
    'compat.elementwise("floordivsi", a, b)': "arith.floordivsi",
    "compat.trunc_div(a, b)": "arith.divsi llvm.sdiv",
    "a % b": "arith.remui llvm.urem",
    'compat.elementwise("remsi", a, b)': "arith.remsi llvm.srem",
    "-a": "arith.negf llvm.fneg",
    "a & b": "arith.andi llvm.and_",
    "a | b": "arith.ori llvm.or_",
    "a ^ b": "arith.xori llvm.xor",
    "a << b": "arith.shli llvm.shl",
    "a >> b": "arith.shrsi arith.shrui llvm.ashr llvm.lshr",
    "a < b": "arith.cmpi arith.cmpf llvm.icmp llvm.fcmp",
    "a == b": "arith.cmpi arith.cmpf llvm.icmp llvm.fcmp",
    "cutlass.select_(c, a, b)": "arith.select llvm.select",
    "cutlass.min(a, b)": "arith.minsi arith.minui",
    "cutlass.max(a, b)": "arith.maxsi arith.maxui",
    "compat.minimum(a, b)": "arith.minnumf",
    "compat.maximum(a, b)": "arith.maxnumf",
    "compat.minimum(a, b, nan=True)": "arith.minimumf",
    "compat.maximum(a, b, nan=True)": "arith.maximumf",
    "dtype(constant)": "arith.constant llvm.mlir_constant llvm.mlir_zero",
    "a.to(dtype)": """arith.extf arith.truncf arith.extsi arith.extui arith.trunci arith.sitofp arith.uitofp
        arith.fptosi arith.fptoui llvm.fpext llvm.fptrunc llvm.sext llvm.zext llvm.trunc""",
    "compat.bitcast(a, dtype)": "arith.bitcast llvm.bitcast",
    "compat.bitcast(v, dtype)": "vector.bitcast",
    **{f"cute.math.{name}(a)": f"math.{name}" for name in _MATH.split()},
    "ops.fabs(a)": "math.absf",
    "ops.iabs(a)": "math.absi",
    "ops.fma(a, b, c)": "math.fma",
    "ops.clz(a)": "math.ctlz llvm.intr_ctlz",
    "ops.popc(a)": "math.ctpop llvm.intr_ctpop",
    "compat.extract(v, i)": "vector.extract vector.extractelement llvm.extractelement",
    "compat.insert(v, i, a)": "vector.insert vector.insertelement llvm.insertelement",
    "compat.subvector(v, start, size)": "vector.extract_strided_slice",
    "ops.tensor_ssa(values)": """vector.from_elements vector.shuffle vector.insert_strided_slice llvm.mlir_zero
        llvm.mlir_undef""",
    "cute.full(shape, a, dtype)": "vector.broadcast vector.splat",
    "v.reshape(shape)": "vector.shape_cast",
    "results[i]": "llvm.extractvalue",
    "p.toint()": "llvm.ptrtoint",
    "compat.llvm_pointer(a, space)": "llvm.inttoptr llvm.addrspacecast",
    "p + i": "llvm.getelementptr",
    "cute.recast_ptr(p, dtype=dtype)": "cute.recast_iter",
    "cute.arch.load(p, dtype)": "llvm.load",
    "cute.arch.store(p, a)": "llvm.store",
    "cute.make_rmem_tensor(shape, dtype)": "llvm.alloca",
    "ops.fence(sem, scope=scope)": "llvm.fence",
    "cute.testing.assert_(c)": "cf.assert_",
    "compat.tensor_map_pointer(atom)": "cute_nvgpu.atom_make_exec_tma cute_nvgpu.get_tma_desc_addr",
}


def equivalent(binding: str) -> tuple[str, ...]:
    """The expressions for a function such as `arith.select`, or for its class, `arith.SelectOp`."""
    letters = binding.removesuffix("Op").replace("_", "").lower()
    return tuple(text for text, names in EQUIVALENTS.items() if letters in names.replace("_", "").split())
