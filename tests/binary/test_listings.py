import pytest

from cula_core.binary import ptx, sass, synchronisation
from cula_core.binary.failure import describe
from cula_core.errors import BuildError
from cula_core.jobs.compare import diff

PTX = """
// Generated
.visible .entry long_name(
    .param .u64 long_name_param_0
)
{
    .reg .b32 %r<9>;
    ld.param.u64 \t%rd1, [long_name_param_0];
    // begin inline asm
    { .reg .b32 t; mov.b32 t,{ %rs1,%rs2 }; tcgen05.fence::after_thread_sync; }
    @!%p1 bra $L__BB0_2;
    mov.u32 %r7,
        %clock64;
$L__BB0_2:
    ret;
}
"""


def test_ptx_loses_its_noise_and_keeps_its_instructions():
    statements = ptx.listing(PTX)
    assert statements == [
        ".visible .entry kernel0",
        ".param .u64 kernel0_param_0",
        "ld.param.b64 %rd, [kernel0_param_0]",
        "mov.b32 t, {%rs, %rs}",
        "tcgen05.fence::after_thread_sync",
        "@!%p bra $L",
        "mov.b32 %r, %clock64",
        "$L:",
        "ret",
    ]
    names = ["ld.param.b64", "mov.b32", "tcgen05.fence::after_thread_sync", "bra", "ret"]
    assert ptx.listed_opcodes(statements) == dict.fromkeys(names, 1) | {"mov.b32": 2}


def test_sass_counts_leave_out_padding():
    text = "  /*0000*/  LDC.64 R1, c[0x0][0x28] ;\n  /*0010*/  @!P0 EXIT ;\n.L_x_1:\n  /*0020*/  NOP;\n"
    assert sass.opcodes(text) == {"LDC.64": 1, "EXIT": 1}


def test_a_failing_or_missing_disassembler(monkeypatch):
    with pytest.raises(BuildError, match="nvdisasm failed"):
        sass.disassemble(b"not a cubin")
    monkeypatch.setattr(sass, "nvdisasm", lambda: None)
    with pytest.raises(BuildError, match=r"not installed.*nvidia-cuda-nvdisasm"):
        sass.disassemble(b"not a cubin")


def test_a_failure_quotes_no_ir():
    error = RuntimeError('\x1b[91mverification failed\x1b[0m\n-----\n%0 = "arith.constant"() : () -> i32\n')
    assert describe(error) == "RuntimeError: verification failed"


def test_sass_loses_its_noise_and_keeps_its_operands():
    text = """
        /*0000*/  @!P0 FFMA R12, R3.reuse, UR4, RZ ;
.L_x_7:
        /*0010*/  STG.E.128 desc[UR8][R2.64+0x10], R4 ;
        /*0020*/  BSSY B1, `(.L_x_7) ;
        /*0030*/  MOV R6, 0x50 ;
        /*0040*/  CALL.REL.NOINC `($long_name$__internal_0) ;
        /*0050*/  NOP;
    """
    assert sass.statements(text) == [
        "@!P FFMA R, R, UR, RZ",
        ".L:",
        "STG.E.128 desc[UR][R.64+0x10], R",
        "BSSY B, `(.L)",
        "MOV R, `(return)",
        "CALL.REL.NOINC `(function)",
    ]


def test_spellings_of_one_barrier_merge_and_scopes_do_not():
    opcodes = [
        "bar.sync",
        "barrier.cta.sync.aligned",
        "fence.acq_rel.gpu",
        "fence.gpu",
        "fence.cta",
        "add.f32",
    ]
    opcodes += ["mbarrier.arrive.shared.b64", "mbarrier.arrive.release.cta.shared::cta.b64", "elect.sync"]
    assert synchronisation.count(dict.fromkeys(opcodes, 1)) == {
        "barrier.sync": 2,
        "elect.sync": 1,
        "fence.cta": 1,
        "fence.gpu": 2,
        "mbarrier.arrive": 2,
    }


def test_old_and_new_spellings_of_a_float_load_agree():
    old, new = "ld.global.v2.f32 {%f1, %f2}, [%rd1];", "ld.global.v2.b32 {%r7, %r8}, [%rd3];"
    assert ptx.listing(old) == ptx.listing(new)
    assert ptx.listing("ld.global.s32 %rd1, [%rd2]; add.f64 %fd1, %fd1, %fd2;") == [
        "ld.global.s32 %rd, [%rd]",
        "add.f64 %rd, %rd, %rd",
    ]


def test_a_diff_of_repetitive_code_holds_only_the_changes():
    old = ["FFMA R, R, R, R", "FMUL R, R, R"] * 3000
    new = [line for n, kept in enumerate(old) for line in ([kept] if n % 100 else ["MOV R, R", kept])]
    changed = [line for line in diff.unified(old, new, "a", "b")[2:] if line[0] in "+-"]
    assert changed == ["+MOV R, R"] * 60
