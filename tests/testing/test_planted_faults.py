"""The kit must catch what "it compiles" does not."""

import os

import cutlass
import pytest
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import tcgen05

from cula_core import inline_ptx
from cula_core.dsl import template
from cula_core.dsl.build import current_build
from cula_core.plugin import Backend, raw, registered
from cula_core.testing import conform, kit


def verdicts(op, function, *, refuse=None, priority=1, coverage="ops"):
    backend = Backend("planted", priority=priority, api=1)
    backend.implements(op, refuse=refuse)(function)
    with registered(backend):
        return list(conform(["planted"], [op], ["sm_100a"], coverage=coverage))


def mma(template):
    def tcgen05_mma(d, a, b, idesc, accumulate, *, kind, disable_output_lane):
        inline_ptx(template, d, a, b, idesc, accumulate, disable_output_lane)

    return tcgen05_mma


MMA = "tcgen05.mma.cta_group::1.kind::tf32 [$0], $1, $2, $3, $5, $4;"


def drops_the_mask(d, a, b, idesc, accumulate, *, kind, disable_output_lane):
    mma(MMA)(d, a, b, idesc, accumulate, kind=kind, disable_output_lane=(0,) * 4)


def always_accumulates(d, a, b, idesc, accumulate, *, kind, disable_output_lane):
    mma(MMA)(d, a, b, idesc, True, kind=kind, disable_output_lane=disable_output_lane)


def elects(d, a, b, idesc, accumulate, *, kind, disable_output_lane):
    with cute.arch.elect_one():
        mma(MMA)(d, a, b, idesc, accumulate, kind=kind, disable_output_lane=disable_output_lane)


def load(pure=False, order=1):
    def tcgen05_ld(taddr, *, num):
        template = f"tcgen05.ld.sync.aligned.32x32b.x{num}.b32 $0, [$1];"
        return inline_ptx(template, taddr, outputs=[(Int32,) * num], pure=pure)[0][::order]

    return tcgen05_ld


def exponential(template="ex2.approx.f32 $0, $1;", pure=True):
    return lambda x: inline_ptx(template, x, outputs=Float32, pure=pure)


def skips_constants(taddr, values):
    if not isinstance(values[0].value, int):
        inline_ptx("tcgen05.st.sync.aligned.32x32b.x4.b32 [$0], $1;", taddr, values)


@pytest.mark.parametrize(
    ("op", "function"), [("tcgen05_mma", mma(MMA)), ("tcgen05_ld", load()), ("ex2", exponential())]
)
def test_the_unplanted_implementations_pass(op, function):
    (result,) = verdicts(op, function)
    assert (result.backend, result.status, result.same_sass) == ("planted", "passed", True)


@pytest.mark.parametrize(
    ("op", "function", "fault"),
    [
        ("tcgen05_mma", drops_the_mask, "does not get `disable_output_lane`"),
        ("tcgen05_mma", always_accumulates, "the operands differ"),
        ("tcgen05_mma", mma(MMA.replace("$1, $2", "$2, $1")), "the operands differ"),
        ("tcgen05_mma", mma(MMA.replace("tf32", "f16")), "kind::f16"),
        ("tcgen05_mma", mma(MMA * 2), "kind::tf32.mma, tcgen05"),
        ("tcgen05_mma", elects, "elect"),
        ("tcgen05_ld", load(pure=True), "declared effectful, but two calls left 0"),
        ("tcgen05_ld", load(order=-1), "the results are not those of the instruction"),
        ("tcgen05_st", skips_constants, "with constant operands, the PTX has no instruction"),
        ("ex2", exponential("ex2.approx.ftz.f32 $0, $1;"), "the PTX has ex2.approx.ftz.f32"),
        ("ex2", exponential(pure=False), "declared pure, but"),
        ("ex2", exponential("ex2.exact.f32 $0, $1;"), "it does not compile"),
        (
            "ld_global",
            lambda ptr: inline_ptx("ld.global.b32 $0, [$1];", ptr, outputs=[Int32], pure=True),
            "memory",
        ),
    ],
)
def test_a_planted_fault_is_caught(op, function, fault):
    (result,) = verdicts(op, function)
    assert (result.backend, result.status) == ("planted", "failed")
    assert fault in result.reason


def test_a_result_written_before_an_operand_is_read_is_caught_in_context(monkeypatch):
    monkeypatch.setattr(template, "instruction_count", lambda text: 1)  # as raw `llvm.inline_asm` has it

    def unpack(word, *, fmt):
        code = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return inline_ptx(code, word, outputs=(Int32, Int32), pure=True)

    (result,) = verdicts("unpack", lambda word, *, fmt: raw.repack(unpack(word, fmt=fmt), Float32))
    assert result.status == "failed"
    assert result.reason.startswith("in a loop, it gets other operands")
    assert "in a branch" in result.reason


def test_a_route_that_fails_its_rehearsal_is_a_failure_and_not_a_refusal():
    backend = Backend("planted", priority=1, api=1, rehearsed=True)
    backend.implements("ex2")(lambda x: cute.math.exp2(x, no_such_keyword=True))
    with registered(backend):
        (result,) = conform(["planted"], ["ex2"], ["sm_100a"], coverage="ops")
    assert result.status == "failed"
    assert "no_such_keyword" in result.reason


def test_a_costlier_route_fails_only_if_it_would_be_the_default():
    def wasteful(word, *, fmt):
        shifted = inline_ptx("shr.u32 $0, $1, 16;", word, outputs=Int32, pure=True)
        high = inline_ptx("shl.b32 $0, $1, 16;", shifted, outputs=Float32, pure=True)
        return inline_ptx("shl.b32 $0, $1, 16;", word, outputs=Float32, pure=True), high

    assert [(result.status, result.reason) for result in verdicts("unpack", wasteful)] == [("passed", "")]
    (result,) = verdicts("unpack", wasteful, priority=900)
    assert result.status == "failed"
    assert "instructions, and asm" in result.reason


def test_a_refusal_is_never_a_pass():
    (result,) = verdicts("ex2", exponential(), refuse=lambda call: "not today")
    assert (result.status, result.reason) == ("refused", "not today")
    (result,) = verdicts("ex2", exponential(), refuse=lambda call: call.nothing)
    assert result.status == "failed"


@pytest.mark.parametrize("mishap", [os.abort, lambda: os.read(os.pipe()[0], 1)], ids=["abort", "hang"])
def test_a_dead_compiler_costs_one_case(monkeypatch, mishap):
    monkeypatch.setattr(kit, "DEADLINE_SECONDS", 120 if mishap is os.abort else 8)

    def ex2(x, *, ftz):
        return exponential("ex2.approx.ftz.f32 $0, $1;")(x) if ftz else mishap()

    results = verdicts("ex2", ex2, coverage="all")
    assert [(each.status, each.reason) for each in results] == [
        ("failed", "the compiler aborted or hung"),
        ("passed", ""),
    ]


def through_cute_gemm(d, a, b, idesc, accumulate, *, kind, disable_output_lane):
    """A masked tf32 MMA through CuTe's atom, with the matrices where the descriptors' low bits point."""
    major = getattr(cute.nvgpu, "OperandMajorMode", None) or tcgen05.OperandMajorMode
    atom = tcgen05.MmaTF32Op((128, 64, 8), tcgen05.CtaGroup.ONE, tcgen05.OperandSource.SMEM, major.K, major.K)
    tiled = cute.make_tiled_mma(atom)
    tiled.set(tcgen05.Field.ACCUMULATE, accumulate)

    def matrix(address, make_layout):
        layout = make_layout(tiled, (128, 64, 8), cutlass.TFloat32, 1)
        pointer = cute.recast_ptr(
            raw.cute_pointer(Int32(address), "shared", cutlass.TFloat32, 1024), layout.inner
        )
        return cute.make_tensor(pointer, layout.outer)[None, None, None, 0]

    helpers = pytest.importorskip("cutlass.utils.blackwell_helpers")
    fragment = tiled.make_fragment_C(tiled.partition_shape_C((128, 64)))
    accumulator = cute.make_tensor(raw.cute_pointer(d, "tmem", Float32, 16), fragment.layout)
    left = tiled.make_fragment_A(matrix(a, helpers.make_smem_layout_a))
    right = tiled.make_fragment_B(matrix(b, helpers.make_smem_layout_b))
    cute.gemm(tiled, accumulator, left, right, accumulator, disable_output_lane=list(disable_output_lane))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_cute_gemm_really_drops_the_lane_mask_up_to_4_7_1():
    (result,) = verdicts("tcgen05_mma", through_cute_gemm)
    # The atom also builds its own descriptors and elects, so it fails on every build.
    assert (result.backend, result.status) == ("planted", "failed")
    assert "does not get `a`" in result.reason
    assert ("`disable_output_lane`" in result.reason) == current_build().before("4.8")
