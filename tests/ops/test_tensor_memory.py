import re

import pytest
from cutlass import Boolean, Int32, Int64, cute

import cula_core
from cula_core import ops
from cula_core.errors import ArgumentError

MMA = (Int32, Int64, Int64, Int32, Boolean)
SCALED = (Int32, Int64, Int64, Int32, Int32, Int32, Boolean)


def ptx_of(body, backend=None):
    @cute.kernel
    def kernel(out: Int64):
        body(out)

    @cute.jit
    def host(out: Int64):
        kernel(out).launch(grid=(1, 1, 1), block=(32, 1, 1))

    return cula_core.compile(host, Int64(0), arch="sm_100a", backend=backend).ptx


@pytest.mark.parametrize("backend", ["cute", "primitives", "asm", "nvvm"])
def test_the_life_of_an_accumulator_keeps_its_order(backend):
    def body(out):
        slot, barrier = cute.arch.alloc_smem(Int32, 1), cute.arch.alloc_smem(Int64, 1)
        tile = cute.arch.alloc_smem(Int32, 4096, 1024)
        matrix = ops.tcgen05_matrix_descriptor(
            tile, leading_byte_offset=16, stride_byte_offset=1024, swizzle="128B"
        )
        ops.tcgen05_alloc(slot, 64)
        ops.tcgen05_relinquish()
        (taddr,) = ops.ld_shared(slot)
        idesc = ops.tcgen05_instruction_descriptor(m=128, n=64, atype="bf16")
        ops.tcgen05_mma(taddr, matrix, matrix, idesc, False, kind="f16")
        ops.tcgen05_commit(barrier, multicast=0x8001)
        row = ops.tcgen05_ld(taddr, num=4)
        ops.tcgen05_wait("ld")
        ops.st_global(out, row)
        ops.tcgen05_dealloc(taddr, 64)

    steps = re.findall(r"^[\s{]*tcgen05\.([a-z]+)", ptx_of(body, backend), re.MULTILINE)
    assert steps == ["alloc", "relinquish", "mma", "commit", "ld", "wait", "dealloc"]


@pytest.mark.parametrize("op", [ops.tcgen05_alloc, ops.tcgen05_dealloc])
@pytest.mark.parametrize("columns", [16, 96, 1024])
def test_columns_are_a_power_of_two(op, columns):
    with pytest.raises(ArgumentError, match=f"32, 64, 128, 256, 512, not {columns}"):
        ptx_of(lambda _: op(0, columns))


@pytest.mark.parametrize(
    ("op", "operands", "modifiers", "message"),
    [
        ("tcgen05_ld", (Int32,), {"num": 64, "shape": "16x256b"}, "256 registers, and the limit is 128"),
        ("tcgen05_ld", (Int32,), {"num": 1, "shape": "16x32bx2"}, "`half_split_offset` goes with"),
        ("tcgen05_st", (Int32, (Int32,) * 3), {}, "registers, not 3"),
        ("tcgen05_cp", (Int32, Int64), {"shape": "32x128b"}, "takes multicast='warpx4'"),
        ("tcgen05_commit", (Int32,), {"multicast": Int32}, "`multicast` must be one Int16"),
        ("tcgen05_alloc", (Int64, Int32), {}, "`ptr` must be a shared address"),
        ("tcgen05_mma", MMA, {"kind": "f16", "a_from": "tmem"}, "`a` must be a tmem address"),
        ("tcgen05_mma", MMA, {"kind": "f16", "disable_output_lane": (Int32,) * 8}, "must hold 4 registers"),
        ("tcgen05_mma_block_scale", SCALED, {"kind": "mxf4nvf4"}, "needs block=16"),
        ("tcgen05_mma_block_scale", SCALED, {"kind": "mxf4", "block": 16}, "only mxf4nvf4 has block=16"),
    ],
)
def test_a_bad_call_is_explained(op, operands, modifiers, message):
    with pytest.raises(ArgumentError, match=message):
        cula_core.explain(op, *operands, arch="sm_100a", **modifiers)
