import pytest

from cula_core.analysis import ptx, sass
from cula_core.analysis.failure import describe
from cula_core.errors import BuildError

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
    statements = ptx.statements(PTX)
    assert statements == [
        ".visible .entry kernel0",
        ".param .u64 kernel0_param_0",
        "ld.param.u64 %rd, [kernel0_param_0]",
        "mov.b32 t, {%rs, %rs}",
        "tcgen05.fence::after_thread_sync",
        "@!%p bra $L",
        "mov.u32 %r, %clock64",
        "$L:",
        "ret",
    ]
    names = ["ld.param.u64", "mov.b32", "tcgen05.fence::after_thread_sync", "bra", "mov.u32", "ret"]
    assert ptx.opcodes(statements) == dict.fromkeys(names, 1)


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
