import re

import cutlass
import pytest
from cutlass import BFloat16, Boolean, Float4E2M1FN, Float32, Float64, Int8, Int32, Int64, Uint8, Uint32, cute
from hypothesis import given, settings
from hypothesis import strategies as st

from cula_core import in_kernel, inline_ptx, ops
from cula_core.dsl import template
from cula_core.errors import ArgumentError
from tests.support import build, inputs_of


def test_each_type_gets_its_register_class():
    def body(pointer, word):
        kinds = (Boolean, BFloat16, Uint32, Float32, Int64, Float64)
        results = inline_ptx(
            "setp.eq.b32 $0, $6, 0; mov.b16 $1, 1; mov.b32 $2, %laneid; mov.b32 $3, $7; mov.b64 $4, $8; mov.b64 $5, 2;",
            word,
            1.5,
            pointer,
            outputs=kinds,
        )
        assert tuple(map(type, results)) == kinds

    ptx = build(body).ptx
    assert re.search(r"setp.eq.b32 %p\d+, %r\d+, 0; mov.b16 %rs\d+, 1; mov.b32 %r\d+, %laneid;", ptx)
    assert re.search(r"mov.b64 %rd\d+, %rd\d+; mov.b64 %[rf]d\d+, 2;", ptx)


def test_groups_are_written_in_braces_and_come_back_as_tuples():
    def body(pointer, word):
        (loaded,) = inline_ptx("ld.global.v2.b32 $0, [$1];", pointer, outputs=[(Int32, Int32)])
        inline_ptx("st.global.v4.b32 [$0], $1;", pointer, (*loaded, word, 0xFFFFFFFF))

    ptx = build(body).ptx
    first, second = re.search(r"ld.global.v2.b32 \{(%r\d+), (%r\d+)\}", ptx).groups()
    assert f"], {{{first}, {second}, %r" in ptx


def test_an_unsigned_constant_may_fill_64_bits():
    def body(x):
        inline_ptx("st.global.b64 [$0], $1;", Int64(x), cutlass.Uint64(2**64 - 2))

    assert inputs_of("st.global", body)[0][-2:] == (0xFFFFFFFE, 0xFFFFFFFF)


def test_the_bits_of_a_half_may_become_a_bfloat16():
    def body(pointer, word):
        ops.st_global(pointer, Float32(ops.bitcast(cutlass.Float16(word), BFloat16)))

    assert "cvt.rn.f16.s32" in build(body).ptx


def test_a_tied_operand_is_read_and_written():
    def body(pointer, word):
        ops.st_global(pointer, inline_ptx("mad.lo.s32 $0, $0, $1, $1;", 3, inout=[word], pure=True))

    ptx = build(body).ptx
    register = re.search(r"mad.lo.s32 (%r\d+), \1, ", ptx)[1]
    assert re.search(rf"(mov|ld.param)\.\w+\s+{register},", ptx)
    assert re.search(rf"st.global\S*\s+\S+ {register};", ptx)


def test_a_result_never_shares_a_register_with_an_input_that_is_read_later():
    @cute.jit
    def body(pointer, word):
        low, high = ops.ld_global(pointer, num=2)
        for _ in cutlass.range(word, unroll=1):
            low, high = inline_ptx(
                "mul.lo.u32 $0, $2, 7; mul.hi.u32 $1, $2, 7;", low, outputs=(Int32, Int32), pure=True
            )
        ops.st_global(pointer, (low, high))
        ops.st_global(pointer + 2, inline_ptx("not.b32 $0, $0; sub.s32 $0, $0, $1;", word, inout=[word]))

    ptx = build(body).ptx
    for pattern in (r"mul.lo.u32 (%r\d+), (%r\d+)", r"sub.s32 (%r\d+), \1, (%r\d+)"):
        result, source = re.search(pattern, ptx).groups()
        assert result != source


@pytest.mark.parametrize(
    ("text", "count"),
    [("", 0), ("exit;", 1), ("{ .reg .b32 t; .reg .pred p; mov.b32 t, {a, b}; }", 1), ("{ a; } { b; }", 2)],
)
def test_declarations_are_not_instructions(text, count):
    assert template.instruction_count(text) == count


def test_each_use_of_a_template_gets_labels_of_its_own():
    def body(pointer, word):
        for _ in range(2):
            inline_ptx("again${:uid}: @$0 bra again${:uid};", word > 0)

    assert len(set(re.findall(r"(again\d+): @%p\d+ bra \1;", build(body).ptx))) == 2


def test_a_byte_travels_in_a_16_bit_register():
    def body(x):
        (byte,) = inline_ptx("", inout=[Uint8(x)])
        assert type(byte) is Uint8
        inline_ptx("st.shared.v2.b16 [$0], {$1, $2};", x, Int8(x), byte)

    assert inputs_of("st.", body, 0x1F0) == [(0x1F0, 0x00F0_FFF0)]


def test_the_empty_template_keeps_memory_accesses_apart():
    def body(pointer, word):
        cell = cute.make_tensor(pointer, cute.make_layout(1))
        cell[0] = 1.0
        if barrier:
            inline_ptx("")
        cell[0] = 2.0

    for barrier in (False, True):
        assert build(body).ptx.count("st.global") == 1 + barrier


def test_a_kept_operand_is_computed_though_nothing_reads_it():
    def body(pointer, word):
        inline_ptx("", keep=[inline_ptx("popc.b32 $0, $1;", word, outputs=Int32, pure=True)])

    assert "popc" in build(body).ptx


def test_a_helper_can_tell_a_kernel_from_the_host():
    seen = [in_kernel()]
    build(lambda pointer, word: seen.append(in_kernel()))
    assert seen == [False, True]


def test_a_predicate_guards_every_statement():
    def body(pointer, word):
        inline_ptx("red.global.add.u32 [$0], 1;", pointer, predicate=word > 0)
        for _ in range(2):
            inline_ptx("red.global.or.b32 [$0], 2; red.global.or.b32 [$0], 4;", pointer, predicate=word > 1)

    ptx = build(body).ptx
    assert re.search(r"@%p\d+ red.global.add", ptx)
    assert len(re.findall(r"@!%p\d+ bra (\w+);\s+red.global.or[^:]+red.global.or[^:]+\s\1:", ptx)) == 2


@pytest.mark.parametrize(("pure", "count"), [(True, 0), (False, 1)])
def test_only_pure_code_is_deleted_when_unused(pure, count):
    ptx = build(lambda pointer, word: inline_ptx("popc.b32 $0, $1;", word, outputs=Int32, pure=pure)).ptx
    assert ptx.count("popc") == count


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (
            lambda w: inline_ptx("mov.b32 $0, $5;", w, outputs=Int32),
            r"refers to \$5, but there are 2 operands",
        ),
        (lambda w: inline_ptx("mov.b32 $0, 1;", w, outputs=Int32), r"never uses \$1"),
        (lambda w: inline_ptx("mov.b32 $0, 1; // $1", w, outputs=Int32), r"never uses \$1"),
        (lambda w: inline_ptx("mov.b32 %0, %1;", w, outputs=Int32), "syntax of CUDA C"),
        (lambda w: inline_ptx("mov.b32 {$w0}, {$r0};", w, outputs=Int32), "syntax of `cute.arch.inline_ptx`"),
        (lambda w: inline_ptx("mov.b32 $0, %%laneid;", outputs=Int32), "doubles a percent"),
        (lambda w: inline_ptx("bra $L1;"), "literal dollar"),
        (lambda w: inline_ptx("{ exit;"), "unbalanced"),
        (lambda w: inline_ptx("exit"), "does not end"),
        (lambda w: inline_ptx(" "), "no instruction"),
        (lambda w: inline_ptx("exit;" * 300_000), "longer than the limit"),
        (lambda w: inline_ptx("exit;", pure=True), "would be deleted"),
        (lambda w: inline_ptx("mov.b32 $0, 1;", outputs=Float4E2M1FN), "no register for Float4"),
        (lambda w: inline_ptx("nanosleep.u32 $0;", "1"), "no register for str"),
        (lambda w: inline_ptx("nanosleep.u32 $0;", 1 << 40), "Write Int64"),
        (lambda w: inline_ptx("exit;", predicate=w), "must be a Boolean"),
        (lambda w: inline_ptx("mov.b32 $0, 1;", outputs=Int32, predicate=True), "would be undefined"),
        (lambda w: inline_ptx("not.b32 $0, $0;", inout=w), r"inout=\(x,\)"),
        (lambda w: inline_ptx("", keep=w), r"keep=\(x,\)"),
        (lambda w: inline_ptx("st.b32 [0], $0;", ()), "cannot be empty"),
    ],
)
def test_misuse_is_an_error_before_llvm_sees_it(call, cause):
    with pytest.raises(ArgumentError, match=cause):
        build(lambda pointer, word: call(word))


def test_a_tensor_in_memory_is_not_a_register_group():
    with pytest.raises(ArgumentError, match=r"in gmem is not a register group.*\.iterator"):
        build(
            lambda pointer, word: inline_ptx(
                "st.b32 [0], $0;", cute.make_tensor(pointer, cute.make_layout(2))
            )
        )


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(["$", "$$", "0", "1", "2", "{", "}", "/", "*", "a ", ";", "\n"])).map("".join)
)
def test_an_accepted_template_holds_only_valid_references(text):
    try:
        expanded = template.expand(f"add $0, $1; {text};", ["${0}", "${1}"], range(0))
    except ArgumentError:
        return
    assert "$" not in re.sub(r"\$\$|\$\{[01]\}", "", expanded)
