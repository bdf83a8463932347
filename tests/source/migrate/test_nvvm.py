"""NVVM's calls become ops, and the machine code stays. Each case holds several, since a compile is the cost."""

import re

import pytest

from cula_core import current_build
from cula_core.binary.ptx import kernel_bodies
from cula_core.source.lint.bindings import BINDINGS
from cula_core.source.lint.search import find
from cula_core.source.migrate.rules import RULES
from cula_core.testing.evaluate import Machine
from tests.source.migrate.sources import code, compiled, converted, function
from tests.support import served

# `s`, `m` and `g` are raw pointers whose origin the source does not show; `w`, `h` and `y` are raw numbers.
SETUP = """\
shared = cute.arch.alloc_smem(Int32, 64, alignment=128)
s, m, g = (each.llvm_ptr for each in (shared, shared + 32, p))
w, h, y = (each.ir_value() for each in (i, i + 16, x))
def tmem(address):
    return llvm.inttoptr(llvm.PointerType.get(6), Int32(address).ir_value())
a, b, go = Int64(i).ir_value(), (Int64(i) << 7).ir_value(), (i > 0).ir_value()
"""
CASES = {
    "approximations": """
        calls = [nvvm.sin(y, ftz=True), nvvm.cos(y), nvvm.ex2(y, ftz=True), nvvm.log2(y), nvvm.rsqrt(y, ftz=True)]
        return [Float32(each) for each in calls] + [Float32(nvvm.rcp_approx_ftz_f(y))]
    """,
    "arithmetic": """
        z = nvvm.fabs(y)
        z = nvvm.subf(nvvm.addf(z, y, rnd=nvvm.FPRoundingMode.RM), y, rnd=nvvm.FPRoundingMode.RP)
        return [Float32(nvvm.fmin(z, y, c=nvvm.fmax(z, y, nan=True)))]
    """,
    "bytes and conversions": """
        z, rn = (x * x).ir_value(), nvvm.FPRoundingMode.RN
        finite = nvvm.SaturationMode.SATFINITE
        fp8 = nvvm.convert_f32x2_to_f8x2(T.i16(), y, z, cutlass.Float8E4M3FN.mlir_type, rnd=rn, sat=finite)
        halves = nvvm.convert_f32x2_to_bf16x2(ir.VectorType.get([2], T.bf16()), y, z, rnd=rn, relu=True)
        more = nvvm.convert_f32x2_to_f16x2(ir.VectorType.get([2], T.f16()), y, z, rnd=nvvm.FPRoundingMode.RZ)
        return [
            Int16(fp8), Int32(llvm.bitcast(T.i32(), halves)), Int32(llvm.bitcast(T.i32(), more)),
            Int32(nvvm.prmt(w, Int32(0x3175).ir_value(), nvvm.PermuteMode.DEFAULT, hi=h)),
            Int32(nvvm.convert_float_to_tf32(y, rnd=nvvm.FPRoundingMode.RNA)),
        ]
    """,
    "packed floats": """
        subtract = partial(cute.arch.calc_packed_f32x2_op, src_c=None, calc_func=nvvm.sub_packed_f32x2)
        v = cute.make_tensor(p, 2).load().ir_value()
        fused = nvvm.fma_packed_f32x2(v, nvvm.mul_packed_f32x2(v, v, rnd=nvvm.FPRoundingMode.RZ), v, rnd=nvvm.FPRoundingMode.RN)
        return subtract((x, Float32(vector.extract(fused, [], [0]))), (Float32(vector.extract(fused, [], [1])), x))
    """,  # noqa: E501
    "the warp": """
        all_lanes = Int32(-1).ir_value()
        lane = nvvm.read_ptx_sreg_laneid(T.i32())
        u = (Uint32(lane) - 7).ir_value()
        return [
            Int32(nvvm.redux_sync(u, nvvm.ReductionKind.MAX, all_lanes)),
            Int32(nvvm.redux_sync(Int32(u).ir_value(), nvvm.ReductionKind.UMIN, all_lanes)) >> 1,
            Int32(nvvm.shfl_sync(all_lanes, u, h, Int32(0x181F).ir_value(), nvvm.ShflKind.bfly)),
            Int32(nvvm.vote_sync(all_lanes, (Int32(lane) > i).ir_value(), nvvm.VoteSyncKind.ballot)),
            Int32(nvvm.match_sync(all_lanes, u, nvvm.MatchSyncKind.any)),
        ]
    """,
    "control": """
        nvvm.nanosleep(w)
        nvvm.bar_warp_sync(h)
        nvvm.griddepcontrol(nvvm.GridDepActionKind.launch_dependents)
        cutlass.cutlass_dsl.if_generate(Boolean(nvvm.elect_sync()), lambda: nvvm.nanosleep(h))
        nvvm.exit()
        return []
    """,
    "barriers and fences": """
        nvvm.barrier(barrier_id=w, number_of_threads=h)
        nvvm.barrier_arrive(h, barrier_id=w)
        nvvm.barrier_cta_arrive(w, h, aligned=False)
        nvvm.cluster_arrive_relaxed()
        nvvm.fence_sync_restrict(nvvm.MemOrderKind.RELEASE)
        nvvm.fence_mbarrier_init()
        nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cluster)
        nvvm.fence_proxy_release(nvvm.MemScopeKind.GPU)
        llvm.fence(llvm.AtomicOrdering.release, syncscope="cluster")
        return []
    """,
    "mbarriers": """
        nvvm.mbarrier_init(m, w)
        nvvm.mbarrier_arrive_expect_tx(m, h)
        nvvm.mbarrier_txn(m, w, nvvm.MBarrierTxnKind.EXPECT_TX)
        remote = nvvm.mapa(llvm.PointerType.get(7), m, w)
        nvvm.mbarrier_arrive([remote][0], count=h, scope=nvvm.MemScopeKind.CLUSTER, relaxed=True)
        nvvm.mbarrier_try_wait_parity(m, w, h)
        nvvm.mbarrier_try_wait_parity(m, h, w)
        scope = [nvvm.MemScopeKind.CLUSTER][0]
        done = nvvm.mbarrier_wait_parity(m, w, nvvm.MBarrierWaitKind.TRY, scope=scope, order=nvvm.MemOrderKind.RELAXED)
        return [Int32(Boolean(done))]
    """,
    "atomics on pointers that the source does not show": """
        order, scope = nvvm.MemOrderKind.RELEASE, nvvm.MemScopeKind.SYS
        nvvm.red(nvvm.ReductionOp.MAX, nvvm.ReductionType.U32, g, w, mem_order=order, mem_scope=scope)
        return [
            Int32(nvvm.atomicrmw(nvvm.AtomicOpKind.MAX, g, [Uint32(i).ir_value()][0])),
            Float32(nvvm.atomicrmw(nvvm.AtomicOpKind.FADD, g, y)),
            Int32(nvvm.atomicrmw(nvvm.AtomicOpKind.UMIN, s, w) >> 1),
        ]
    """,
    "copies": """
        nvvm.cp_async_shared_global(s, g, 16, nvvm.LoadCacheModifierKind.CG, cp_size=w)
        nvvm.cp_async_mbarrier_arrive(m, noinc=True)
        nvvm.cp_async_commit_group()
        nvvm.cp_async_wait_group(1)
        nvvm.cp_async_bulk_prefetch(g, w)
        nvvm.cp_async_bulk_global_shared_cta(g, s, h)
        nvvm.cp_async_bulk_commit_group()
        nvvm.cp_async_bulk_wait_group(1, read=True)
        nvvm.prefetch(g, cache_level=nvvm.PrefetchCacheLevel.L2)
        nvvm.clusterlaunchcontrol_try_cancel(s, m)
        return []
    """,
    "tensor maps": """
        d = llvm.addrspacecast(llvm.PointerType.get(0), g)
        far = llvm.addrspacecast(llvm.PointerType.get(7), s)
        nvvm.prefetch(d, tensormap=True)
        nvvm.cp_async_bulk_tensor_prefetch(d, [w, h], [])
        nvvm.cp_async_bulk_tensor_shared_cluster_global(far, d, [w, h], m, [], mode=nvvm.TMALoadMode.TILE)
        nvvm.cp_async_bulk_tensor_global_shared_cta(d, s, [h, w])
        nvvm.cp_async_bulk_tensor_reduce(d, s, nvvm.TMAReduxKind.ADD, [h, w])
        return []
    """,
    "the warp's matrices": """
        loaded = nvvm.ldmatrix(s, len("four"), nvvm.MMALayout.col if loc is None else nvvm.MMALayout.row)
        words = [llvm.extractvalue(T.i32(), loaded, [k]) for k in range(4)]
        nvvm.stmatrix(m, words[:2], nvvm.MMALayout.row)
        product = nvvm.mma_sync(
            llvm.StructType.get_literal([T.f32()] * 4), ir.Attribute.parse("#nvvm.shape<m = 16, n = 8, k = 16>"),
            nvvm.MMALayout.row, nvvm.MMALayout.col, words, [w, h], [y] * 4,
            multiplicand_a_ptx_type=nvvm.MMATypes.bf16, multiplicand_b_ptx_type=nvvm.MMATypes.bf16,
        )
        return [Float32(llvm.extractvalue(T.f32(), product, [k])) for k in range(4)]
    """,
    "tensor memory through tables and a helper": """
        group = [None, nvvm.CTAGroupKind.CTA_1][1]
        shape, registers = {"wide": (nvvm.Tcgen05LdStShape.SHAPE_16X256B, 4)}["wide"]
        nvvm.tcgen05_alloc(s, Int32(512).ir_value(), group=group)
        v = nvvm.tcgen05_ld(ir.VectorType.get([registers * 2], T.i32()), shape, tmem(i))
        nvvm.tcgen05_wait(nvvm.Tcgen05WaitKind.LOAD)
        nvvm.tcgen05_st(shape, tmem(i + 8), v)
        nvvm.tcgen05_relinquish_alloc_permit(group=group)
        nvvm.tcgen05_dealloc(tmem(0), Int32(512).ir_value(), group=group)
        return []
    """,
    "MMAs through tables and a helper": """
        group, multicast = [nvvm.CTAGroupKind.CTA_2, nvvm.Tcgen05CpMulticast.WARPX4][:]
        nvvm.tcgen05_mma(nvvm.Tcgen05MMAKind.F16, group, tmem(i), tmem(i + 8), b, w, go)
        nvvm.tcgen05_mma(nvvm.Tcgen05MMAKind.F16, group, tmem(i), [a][0], b, w, go)
        block = {"block_scale": None}
        nvvm.tcgen05_mma_block_scale(nvvm.Tcgen05MMAKind.MXF8F6F4, group, tmem(i), a, b, w, go, tmem(1), tmem(2), **block)
        nvvm.tcgen05_cp(nvvm.Tcgen05CpShape.SHAPE_32x128b, tmem(i), a, group=group, multicast=multicast)
        nvvm.tcgen05_commit(m, multicast_mask=Int16(i).ir_value(), group=group)
        return []
    """,  # noqa: E501
    "loads and stores": """
        v = llvm.load(ir.VectorType.get([4], T.f32()), g, alignment=16)
        llvm.store(v, s, alignment=16)
        rows = vector.shape_cast(ir.VectorType.get([2, 2], T.f32()), v)
        total = arith.addf(vector.extract(rows, [], [0]), vector.extract(rows, [], [1]))
        return [Float32(vector.extract(math.absf(total), [], [1])), Float32(math.absf(y)), Int32(llvm.load(T.i32(), m))]
    """,
}
# The calls that have an op and are still left, as docs/migrating.md says.
LEFT = re.compile(
    r"multimem_|convert_(?!f32x2_to_(b?f16|f8)x2|float)|cvt_packfloat|(load|store)_ext|mma_block_scale|movmatrix"
    r"|dot_accumulate|tensormap_replace|tcgen05_mma_smem_desc|mbarrier_test_wait"
    r"|cp_async_bulk_tensor_shared_cta_global"
)


def module(name):
    source = function(SETUP + "\n".join(line[8:] for line in CASES[name].splitlines()))
    return f"from functools import partial\nfrom cutlass._mlir.dialects import math\n{source}"


@pytest.mark.parametrize("name", CASES)
def test_the_calls_become_ops_with_the_same_machine_code(name):
    source = converted(module(name)).source
    assert find(source) == []
    after = compiled(source)
    called = set(re.findall(r"ops\.(\w+)\(", source)) - {"tensor_ssa"}
    called |= {f"packed_{each}" for each in re.findall(r'packed_f32x2\("(\w+)"', source)}
    assert {op for op, _ in served(after)} == called != set()
    # The originals call the bindings as 4.9 has them. What they become compiles on all releases.
    if not current_build().before("4.9"):
        assert code(after) == code(compiled(module(name)))


def test_each_call_that_has_an_op_has_a_rule_or_is_known_to_be_left():
    lacking = {name for name in BINDINGS if name not in RULES and not name.endswith("_packed_f32x2")}
    assert lacking == {name for name in BINDINGS if LEFT.match(name.removeprefix("nvvm."))}


def test_a_compare_and_swap_written_for_4_4_keeps_its_meaning():
    """There the value that is compared comes last, and from 4.6 on first."""
    call = "nvvm.atomicrmw(T.i32(), nvvm.AtomicOpKind.CAS, p.llvm_ptr, Int32(7).ir_value(), b=Int32(9).ir_value())"
    original = function(f"return [Int32({call})]")
    sources = [converted(original).source] + [original] * (
        current_build().before("4.6") and current_build().flavour == "cu12"
    )
    for source in sources:
        machine = Machine([0, 0])
        machine.run(*kernel_bodies(compiled(source).ptx).values())
        assert [event.inputs[1:] for event in machine.events if "cas" in event.opcode] == [(9, 7)]
