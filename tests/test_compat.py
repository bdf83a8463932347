"""`cula_core.compat`. tests/source/migrate holds each function to the machine code of the call that it replaces."""

import enum
import re
from pathlib import Path

import pytest
from cutlass import Boolean, Float16, Float32, Int8, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

import cula_core
from cula_core import CulaError, compat, inline_ptx, ops
from cula_core.dsl import mlir
from tests.support import build, inputs_of


@pytest.mark.parametrize(
    ("operand", "letter", "bits"),
    [
        (lambda x: Int8(x), "r", 0xFE),
        (lambda x: x != 0, "r", 1),
        (lambda x: Int64(x) << 8, "r", 0xFFFFFE00),
        (lambda x: x, "l", 0xFFFFFFFE),
        (lambda x: compat.bitcast(x, Float16, shape=(2,)), "r", 0xFFFFFFFE),
    ],
)
def test_a_register_holds_the_operands_bits(operand, letter, bits):
    def body(x):
        inline_ptx("st.global.u32 [$0], $1;", Int64(64), compat.register(operand(x), letter))

    assert inputs_of("st.global", body, value=0xFFFFFFFE)[0][-1] == bits


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: compat.inline_asm("trap;", "r,r", x), "has 2 inputs, but got 1"),
        (lambda x: compat.register(x, "q"), "the letter is one of"),
        (lambda x: compat.trunc_div(x, Int64(x)), "two integers of one type, not i32 and i64"),
        (lambda x: compat.maximum(x, x), "two floats"),
        (lambda x: compat.bitcast(x, Int64), "has 32 bits, and the result would have 64"),
        (lambda x: compat.bitcast(x, "f32"), "DSL numeric class"),
        (lambda x: compat.from_elements([x, Boolean(x)]), "one type"),
        (lambda x: compat.insert(compat.flat(x), 1, x), "has no element 1"),
        (lambda x: compat.insert(compat.flat(x), 0, Float32(x)), "holds no f32"),
        (lambda x: compat.subvector(compat.flat(x), 0, 2), "has no 2 elements"),
        (lambda x: compat.llvm_pointer(x, "gmem"), "the space is one of"),
        (lambda x: compat.tensor_map_pointer(x), "takes a TMA atom"),
        (lambda x: compat.flat("x"), "takes traced values"),
    ],
)
def test_a_wrong_call_is_refused_before_the_compiler_sees_it(call, cause):
    with pytest.raises(CulaError, match=rf"compat\.\w+: .*{cause}"):
        build(lambda _, word: call(word))


def test_a_call_outside_a_trace_is_refused():
    with pytest.raises(CulaError, match="outside any"):
        compat.trunc_div(7, 2)


def test_the_tensor_map_pointer_is_the_ops_address():
    def code(address_of):
        @cute.kernel
        def kernel(atom: cute.CopyAtom):
            ops.prefetch(address_of(atom).toint(), kind="tensormap")

        @cute.jit
        def launch(tensor: cute.Tensor):
            copy = cpasync.CopyBulkTensorTileG2SOp()
            atom, _ = cpasync.make_tiled_tma_atom(copy, tensor, cute.make_layout(64), (64,))
            kernel(atom).launch(grid=(1, 1, 1), block=(32, 1, 1))

        tensor = cute.runtime.make_fake_compact_tensor(Int32, (256,), assumed_align=16)
        return cula_core.compile(launch, tensor, arch="sm_90a").kernels[0].code

    assert code(lambda atom: compat.tensor_map_pointer(atom, align=128)) == code(ops.tensor_map_address)


def test_a_collector_has_ptxs_defaults():
    member = enum.Enum("Member", "B1 FILL")
    pairs = [(None, None), (member.B1, None), (None, member.FILL)]
    assert [compat.collector(*pair) for pair in pairs] == [None, "b1::discard", "b0::fill"]


@pytest.mark.parametrize("ours", [compat.CollectorBBuffer, compat.CollectorOp])
def test_an_enum_has_the_members_of_nvvms(ours):
    theirs = getattr(mlir.nvvm, f"Tcgen05MMA{ours.__name__}")
    assert [(m.name, int(m), str(m)) for m in ours] == [(m.name, int(m), str(m)) for m in theirs]


def test_the_guide_names_every_function():
    guide = (Path(__file__).parents[1] / "docs/migrating.md").read_text()
    assert set(compat.__all__) <= set(re.findall(r"`(?:compat\.)?(\w+)[(`]", guide))
