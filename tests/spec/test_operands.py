import re

import cutlass
import pytest
from cutlass import BFloat16, Float32, Int32, Int64, cute

import cula_core
from cula_core import ops
from cula_core.binary.ptx import kernel_bodies
from cula_core.dsl import raw
from cula_core.errors import ArgumentError, UnsupportedError
from cula_core.testing.evaluate import Machine
from tests.support import build, served


def stored(body):
    """The words that a kernel stores, given the address 0x1000 and the word 7."""
    machine = Machine([0x1000, 7])
    machine.run(*kernel_bodies(build(body).ptx).values())
    return [word for event in machine.events for word in event.inputs[1:]]


def test_constants_go_wherever_values_do():
    assert stored(lambda pointer, word: ops.st_global(pointer, [word, -1, 0x80000000, 1.0])) == [
        7,
        0xFFFFFFFF,
        0x80000000,
        0x3F800000,
    ]


@pytest.mark.parametrize("as_ssa", [False, True])
def test_a_narrow_register_tensor_travels_packed_lowest_element_first(as_ssa):
    def body(pointer, word):
        tensor = cute.make_rmem_tensor((2, 2), BFloat16)
        ops.store_registers([1.0, 2.0, -1.0, 0.5], tensor)
        ops.st_global(pointer, tensor.load() if as_ssa else tensor)

    assert stored(body) == [0x40003F80, 0x3F00BF80]


def test_words_fill_a_narrow_register_tensor():
    def body(pointer, word):
        tensor = cute.make_rmem_tensor(4, cutlass.Int16)
        ops.store_registers((0x00020001, word), tensor)
        ops.st_global(pointer, [Int32(tensor[i]) for i in range(4)])

    assert stored(body) == [1, 2, 7, 0]


def test_an_atomic_constant_takes_the_pointers_type_and_space():
    def body(pointer, word):
        ops.atom(pointer, 1)
        ops.atom(raw.cute_pointer(word, "shared", Int32, 4), 1)

    instructions = [decision.instruction for decision in build(body).decisions]
    assert instructions == ["atom.relaxed.gpu.global.add.f32", "atom.relaxed.gpu.shared.add.s32"]


def test_tuples_carry_through_a_dynamic_loop():
    @cute.jit
    def body(pointer, word):
        total = (Float32(0),) * 4
        for i in range(word):
            total = ops.mma_sync((i,) * 4, (word,) * 2, total, shape="m16n8k16", atype="bf16")
        ops.st_global(pointer, total)

    artifact = build(body, backend="asm")
    assert served(artifact) == {("mma_sync", "asm"), ("st_global", "asm")}
    assert re.search(r"mma\.sync.*\bbra\b.*st\.global\.v4", artifact.ptx, re.DOTALL)


def test_reg_fence_hides_a_value_from_the_optimiser():
    def body(pointer, word):
        (three,) = ops.reg_fence((Int32(3),))
        ops.st_global(pointer, word * three * three)

    artifact = build(body)
    assert ("reg_fence", "asm") in served(artifact)
    assert artifact.ptx.count("mul.lo") == 2


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda p, w: ops.tcgen05_ld(w, num=3), r"`num`: 3 is not one of 1, 2, 4"),
        (lambda p, w: ops.tcgen05_ld(w, num=w), "must be a Python constant, not Int32"),
        (lambda p, w: ops.tcgen05_ld(w, num=128, shape="16x256b"), "512 registers, and the limit is 128"),
        (lambda p, w: ops.tcgen05_ld(w, nmu=4), r"It takes \(taddr, \*, num"),
        (lambda p, w: ops.tcgen05_ld(w, num=1, dtype=BFloat16), "must be 32 bits wide"),
        (lambda p, w: ops.tcgen05_ld(w, num=1, dtype=float), "not a DSL numeric class"),
        (lambda p, w: ops.tcgen05_ld(p, num=1), "must be a tmem address.*not a pointer to gmem"),
        (lambda p, w: ops.tcgen05_st(w, (w,) * 3), "stores 1, 2, 4, 8, 16, 32, 64, 128 registers, not 3"),
        (lambda p, w: ops.tcgen05_cp(Int64(0), w, shape="128x256b"), "`taddr` must be a tmem address"),
        (
            lambda p, w: ops.mma_sync([w] * 3, [w] * 2, [0.0] * 4, shape="m16n8k16", atype="f16"),
            "4 registers.*not 3",
        ),
        (lambda p, w: ops.st_global(p, (BFloat16(1),) * 3), "must fill whole 32-bit registers"),
        (lambda p, w: ops.st_global(p, (Int64(1),)), "must be 32-bit word x 1, not Int64"),
        (lambda p, w: ops.st_global(p, (1 << 32,)), "does not fit Int32"),
        (lambda p, w: ops.st_global(p, None), "`values` cannot be None"),
        (lambda p, w: ops.st_global(cute.make_tensor(p, cute.make_layout(4)), (w,)), "not a register group"),
        (lambda p, w: ops.packed_add(w, w, fmt="f32x2"), "must be a group of Float32 x 2, not Int32"),
        (lambda p, w: ops.ex2(w), "must be one Float32, not Int32"),
        (lambda p, w: ops.ex2(1.0, ftz=1), "1 is not one of False, True"),
        (lambda p, w: ops.shfl(w, 32), "must be from 0 to 31, not 32"),
        (
            lambda p, w: ops.store_registers((w,) * 3, cute.make_rmem_tensor(4, Int32)),
            "hold 4 registers.*not 3",
        ),
    ],
)
def test_a_bad_operand_is_named(call, cause):
    with pytest.raises(ArgumentError, match=cause):
        build(call, "sm_100a")


@pytest.mark.parametrize("policy", ["", "asm", "tcgen05_*=asm"])
@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])
def test_tensor_memory_is_refused_where_it_does_not_exist(arch, policy):
    with pytest.raises(UnsupportedError, match=rf"{arch} has no tcgen05\.ld.*It exists on sm_100a.*supports"):
        build(lambda pointer, word: ops.tcgen05_ld(word, num=4), arch, backend=policy)


def test_a_256_bit_store_is_never_split():
    with pytest.raises(UnsupportedError, match=r"sm_90a has no st\.global\.v8"):
        build(lambda pointer, word: ops.st_global(pointer, (word,) * 8))


def test_an_op_outside_a_trace_is_an_error():
    with pytest.raises(
        ArgumentError, match=r"ops\.ex2 was called outside any traced function.*@cute\.kernel"
    ):
        ops.ex2(1.0)


def test_an_op_in_host_code_is_an_error():
    @cute.jit
    def host(x: Float32):
        ops.ex2(x)

    with pytest.raises(ArgumentError, match=r"ops\.ex2 was called in host code"):
        cula_core.compile(host, Float32(0), arch="sm_90a")
