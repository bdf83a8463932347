from cula_core.binary import ptx

MODULE = """// Generated
.version 8.8
.target sm_90a, debug
.global .align 1 .b8 table[2] = {1, 2};
.extern .func (.param .b32 status) vprintf(.param .b64 format);
.func helper() { trap; }
.visible .entry first(
    .param .u64 first_param_0,
    .param .align 8 .b8 first_param_1[16]
)
.reqntid 32, 1, 1
{
    .reg .b32 %r<9>;
    .loc 1 10 0
    /* a comment; with
       a break */ mov.u32 %r1,
        %tid.x;
    .loc 2 20 4, function_name $L__info_string0, inlined_at 1 10 0
    .loc 2 30 4, function_name $L__info_string1, inlined_at 2 20 4
    { .reg .pred p; again: @!p ld.global.L1::no_allocate.v2.b32 {%r2, %r3}, [%rd1 + 8]; }
$L__tmp0:
    ret;
}
.entry second() { ret; }
.file 1 "/a//b.py"
.file 2 "c.py"
.section .debug_str { $L__info_string0: .b8 95 }
"""


def test_a_module_gives_its_kernels_and_variables():
    module = ptx.read(MODULE)
    assert list(module.entries) == ["first", "second"]
    first = module.entries["first"]
    assert first.parameters == (".param .u64 first_param_0", ".param .align 8 .b8 first_param_1[16]")
    assert first.directives == ".reqntid 32, 1, 1"
    assert module.directives[-1].text == ".global .align 1 .b8 table[2] = {1, 2}"
    kinds = "directive instruction open directive label instruction close label instruction"
    assert [each.kind for each in first.body] == kinds.split()


def test_a_statement_knows_its_parts_and_its_place():
    _, move, _, _, label, load, *_ = ptx.read(MODULE).entries["first"].body
    assert (move.text, move.line, move.guard) == ("mov.u32 %r1, %tid.x", 16, None)
    assert move.sources == (("/a//b.py", 10),)
    assert label.opcode == "again"
    assert (load.guard, load.opcode) == ("!p", "ld.global.L1::no_allocate.v2.b32")
    assert load.arguments == (ptx.Argument(("%r2", "%r3"), False), ptx.Argument(("%rd1+8",), True))
    assert load.sources == (("c.py", 30), ("c.py", 20), ("/a//b.py", 10))


def test_a_body_reads_back_as_it_was():
    again = ptx.statements(ptx.kernel_bodies(MODULE)["first"])
    assert [each.text for each in again] == [each.text for each in ptx.read(MODULE).entries["first"].body]


def test_a_listing_has_no_line_information():
    lines = ptx.listing(MODULE)
    assert lines[1] == ".target sm_90a"
    assert lines[lines.index(".reqntid 32, 1, 1") - 1] == ".param .align 8 .b8 kernel0_param_1[16]"
    assert not [line for line in lines if line.startswith((".loc", ".file", ".section", ".b8", "$L"))]
