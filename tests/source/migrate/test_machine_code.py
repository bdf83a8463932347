"""Each rule, on a wrapper as libraries write them: no private use is left, and the machine code is the same."""

import pytest

from cula_core import current_build
from cula_core.source.lint.search import find
from tests.source.migrate.sources import code, compiled, converted, function
from tests.support import served

VECTOR = "v = cute.make_tensor(p, 8).load().ir_value()\n"
TMEM = "t = llvm.inttoptr(llvm.PointerType.get(6), i.ir_value())\n"
DESCRIPTORS = "a, b = Int64(i).ir_value(), (Int64(i) << 7).ir_value()\n"

# Each is the text that the result must hold, and the wrapper's body.
CASES = {
    "an unsigned result": (
        "outputs=Uint32",
        """
        r = Uint32(llvm.inline_asm(T.i32(), [Int32(i).ir_value()], "brev.b32 $0, $1;", "=r,r", loc=loc, ip=ip))
        return [r >> 3, Float32(r)]
        """,
    ),
    "a raw result is extended by the sign of the class around it": (
        "pure=True).ir_value()",
        """
        r = llvm.inline_asm(Uint32.mlir_type, [i.ir_value()], "brev.b32 $0, $1;", "=r,r")
        return [Int64(r), Uint64(r), Int32(r >> 3)]
        """,
    ),
    "side effects keep two loads, and their absence merges them": (
        "pure=True",
        """
        a = p.toint().ir_value()
        kept = [llvm.inline_asm(T.i32(), [a], "ld.volatile.u32 $0, [$1];", "=r,l", has_side_effects=True) for _ in "ab"]
        pure = [llvm.inline_asm(T.i32(), [a], "ld.volatile.u32 $0, [$1+4];", "=r,l") for _ in "ab"]
        return [Int32(each) for each in kept + pure]
        """,
    ),
    "several results": (
        "outputs=(Int32, Float32)",
        """
        both = ir.Type.parse("!llvm.struct<(i32, f32)>")
        r = llvm.inline_asm(both, [i.ir_value(), x.ir_value()], "popc.b32 $0, $2; sin.approx.f32 $1, $3;", "=r,=f,r,f")
        return Uint32(llvm.extractvalue(T.i32(), r, [0])) >> 1, Float32(llvm.extractvalue(T.f32(), r, [1]))
        """,
    ),
    "tied and unused operands are renumbered": (
        '"mad.lo.s32 $0, $1, $0, $1;"',
        """
        r = llvm.inline_asm(
            T.i32(), [i.ir_value(), x.ir_value(), (i + 5).ir_value()], "mad.lo.s32 $0, $3, $1, $3;", "=r,0,f,r"
        )
        return [Int32(r)]
        """,
    ),
    "operands of another class than their registers": (
        'compat.register(x, "r")',
        """
        pair = cute.make_tensor(cute.recast_ptr(p, dtype=Float16), 2).load()
        operands = "add.s32 $0, $1, $2; st.u32 [$3], $0;"
        r = llvm.inline_asm(T.i32(), [x.ir_value(), llvm.bitcast(T.i32(), pair.ir_value()), p.llvm_ptr], operands, "=&r,r,r,l", has_side_effects=True)
        return [Int32(r)]
        """,  # noqa: E501
    ),
    "a computed template and a comprehension": (
        "*[Float32(v) for v in (x, x * x)]",
        """
        name = "min" if loc is None else "max"
        r = llvm.inline_asm(T.f32(), [Float32(v).ir_value() for v in (x, x * x)], f"{name}.f32 $0, $1, $2;", "=f,f,f")
        return [Float32(r)]
        """,
    ),
    "computed constraints": (
        "compat.inline_asm(",
        """
        n = len([i, x])
        r = llvm.inline_asm(
            llvm.StructType.get_literal([T.f32()] * n), [x.ir_value()] * n,
            " ".join(f"cos.approx.f32 ${k}, ${k + n};" for k in range(n)), ",".join(["=f"] * n + ["f"] * n),
        )
        return [Float32(llvm.extractvalue(T.f32(), r, [k])) for k in range(n)]
        """,
    ),
    "division rounds toward zero": (
        "compat.trunc_div(Int32(i), Int32(8))",
        "return [Int32(arith.divsi(Int32(i).ir_value(), Int32(8).ir_value()))]",
    ),
    "shifts and extensions keep their signs": (
        "Uint64(Uint32(",
        """
        w = Int32(i).ir_value()
        three = arith.constant(T.i32(), 3)
        u = Uint32(i).ir_value()
        return [
            Int32(arith.shrui(w, three)), Int32(arith.shrsi(u, three)), Int32(arith.remui(w, three)),
            Int64(arith.extui(T.i64(), w)), Int64(arith.extsi(T.i64(), u)), Int16(arith.trunci(T.i16(), w)),
            Int32(Boolean(arith.trunci(ir.IntegerType.get_signless(1), w))),
        ]
        """,
    ),
    "floats and their bits": (
        "bits & Int32(-8192)",
        """
        bits = arith.bitcast(T.i32(), x.ir_value())
        high = arith.bitcast(T.f32(), arith.andi(bits, arith.constant(T.i32(), -8192)))
        tenth = arith.addf(Float32(16777217.0).ir_value(), Float32(1.0).ir_value())
        return [
            Float32(arith.subf(x.ir_value(), high)), Float32(tenth), Float32(arith.maxnumf(x.ir_value(), high)),
            Float32(arith.minimumf(x.ir_value(), high)),
        ]
        """,
    ),
    "a choice and a count": (
        "cutlass.select_(",
        """
        r = Float32(arith.select((i > 3).ir_value(), x.ir_value(), Float32(2.0).ir_value()))
        return [r, Int32(llvm.intr_ctlz(Int32(i).ir_value(), False))]
        """,
    ),
    "vectors stay vectors for their callers": (
        "compat.subvector(",
        VECTOR
        + """
half = vector.extract_strided_slice(ir.VectorType.get([4], T.f32()), v, [2], [4], [1])
half = vector.insert(x.ir_value(), half, [], [1])
words = vector.bitcast(ir.VectorType.get([8], BFloat16.mlir_type), half)
total = cute.TensorSSA(words, (8,), BFloat16).to(Float32) * x
return [total[k] for k in range(8)] + [Float32(vector.extract(v, [], [ir.VectorType(v.type).shape[0] - 1]))]
""",
    ),
    "pointers": (
        "compat.llvm_pointer(",
        """
        address = Int64(llvm.ptrtoint(T.i64(), p.llvm_ptr)) + 64
        return [cute.arch.load(llvm.inttoptr(llvm.PointerType.get(1), address.ir_value()), Float32)]
        """,
    ),
    "NVVM's arithmetic, atomics and barriers": (
        'ops.atom(p, Float32(x), op="add")',
        """
        nvvm.barrier_cta_sync(i.ir_value(), thread_count=Int32(64).ir_value(), aligned=False)
        nvvm.atomicrmw(op=nvvm.AtomicOpKind.FADD, ptr=p.llvm_ptr, a=Float32(x).ir_value())
        q = cute.recast_ptr(p, dtype=Int32) + 1
        old = nvvm.atomicrmw(nvvm.AtomicOpKind.UMAX, q.llvm_ptr, Int32(i).ir_value())
        nvvm.memory_barrier(nvvm.MemScopeKind.GPU)
        nvvm.cluster_arrive(aligned=True)
        nvvm.cluster_wait()
        return [Float32(nvvm.fmax(Float32(x).ir_value(), (x * x).ir_value(), nan=True)), Int32(old)]
        """,
    ),
    "tensor memory": (
        "ops.tensor_ssa(",
        TMEM
        + """
v = nvvm.tcgen05_ld(ir.VectorType.get([8], T.i32()), nvvm.Tcgen05LdStShape.SHAPE_16X256B, t)
nvvm.tcgen05_wait(nvvm.Tcgen05WaitKind.LOAD)
nvvm.tcgen05_st(nvvm.Tcgen05LdStShape.SHAPE_32X32B, t, (cute.TensorSSA(v, (8,), Int32) + 1).ir_value())
nvvm.tcgen05_fence(nvvm.Tcgen05FenceKind.BEFORE_THREAD_SYNC)
return []
""",
    ),
    "tensor-memory MMA": (
        'collector="b1::fill"',
        TMEM
        + DESCRIPTORS
        + """
go = (i > 0).ir_value()
nvvm.tcgen05_mma(nvvm.Tcgen05MMAKind.TF32, nvvm.CTAGroupKind.CTA_1, t, t, b, i.ir_value(), go)
nvvm.tcgen05_mma_ws(
    nvvm.Tcgen05MMAKind.F16, t, a, b, i.ir_value(), go,
    collector_b_buffer=nvvm.Tcgen05MMACollectorBBuffer.B1, collector_op=nvvm.Tcgen05MMACollectorOp.FILL,
)
nvvm.tcgen05_cp(nvvm.Tcgen05CpShape.SHAPE_128x256b, t, a)
return []
""",
    ),
}

AS_OPS = """
    a = p.toint().ir_value()
    r = llvm.inline_asm(T.i32(), [a, Int32(i).ir_value()], "atom.global.max.u32 $0, [$1], $2;", "=r,l,r", has_side_effects=True)
    e = Float32(llvm.inline_asm(T.f32(), [Float32(x).ir_value()], "ex2.approx.ftz.f32 $0, $1;", "=f,f"))
    h = llvm.inline_asm(T.i32(), [e.ir_value(), x.ir_value()], "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f")
    llvm.inline_asm(None, [a, i.ir_value()], "red.release.gpu.global.add.s32 [$0], $1;", "l,r", has_side_effects=True)
    return [Int64(r), Int32(h), Float32(llvm.inline_asm(T.f32(), [e.ir_value()], "abs.f32 $0, $1; neg.f32 $0, $0;", "=f,f"))]
"""  # noqa: E501


@pytest.mark.parametrize("name", CASES)
def test_a_migrated_wrapper_has_the_same_machine_code(name):
    expected, body = CASES[name]
    source = converted(function(body)).source
    assert find(source) == []
    assert expected in source
    after = compiled(source)
    # The originals call the bindings as recent releases have them. What they become compiles on all.
    if not current_build().before("4.7"):
        assert code(after) == code(compiled(function(body)))


def test_with_ops_an_instruction_becomes_the_op_that_emits_it():
    source = converted(function(AS_OPS), ops=True).source
    assert source.count("inline_ptx(") == 1
    after = compiled(source, backend="asm")
    assert {op for op, _ in served(after)} >= {"atom", "ex2", "pack", "red"}
    assert code(after) == code(compiled(function(AS_OPS)))
