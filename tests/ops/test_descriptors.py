"""Descriptors against the PTX ISA's tables, and against those that CuTe and Primitives build."""

from functools import partial

import cutlass
import numpy as np
import pytest
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import tcgen05

from cula_core import ops
from cula_core.dsl import raw
from cula_core.errors import ArgumentError
from tests.support import inputs_of

matrix = partial(ops.tcgen05_matrix_descriptor, leading_byte_offset=16, stride_byte_offset=1024)
dense = partial(ops.tcgen05_instruction_descriptor, m=128, n=64, atype="f16")
scaled = partial(ops.tcgen05_block_scale_descriptor, kind="mxf4nvf4", m=128, n=64)

ELEMENTS = {
    "f16": cutlass.Float16,
    "bf16": cutlass.BFloat16,
    "f32": Float32,
    "tf32": Float32,
    "e4m3": cutlass.Float8E4M3FN,
    "e5m2": cutlass.Float8E5M2,
    "e2m3": cutlass.Float6E2M3FN,
    "e3m2": cutlass.Float6E3M2FN,
    "e2m1": cutlass.Float4E2M1FN,
    "u8": cutlass.Uint8,
    "s8": cutlass.Int8,
    "s32": Int32,
}


def bits(fields, width):
    """A descriptor written in binary, from its highest field to its lowest."""
    digits = fields.replace(" ", "")
    assert len(digits) == width
    return int(digits, 2)


def primitives():
    return pytest.importorskip("cutlass.experimental.primitives")


# swizzle, 0, base offset, 001, stride offset, 0, leading offset, 0, address
@pytest.mark.parametrize(
    ("ptr", "fields", "expected"),
    [
        (0, {}, "000 000000000 000 001 00000001000000 00 00000000000001 00 00000000000000"),
        (0x3FFF0, {"swizzle": "128B"}, "010 000000000 000 001 00000001000000 00 00000000000001 00 11111111111111"),
        (
            0x410,
            {"swizzle": "64B", "leading_byte_offset": 0x3FFF0, "stride_byte_offset": 0},
            "100 000000000 000 001 00000000000000 00 11111111111111 00 00000001000001",
        ),
        (
            0x80,
            {"swizzle": "32B", "stride_byte_offset": 0x3FFF0, "base_offset": 1},
            "110 000000000 001 001 11111111111111 00 00000000000001 00 00000000001000",
        ),
        (
            0x300,
            {"swizzle": "128B_base32B", "base_offset": 6},
            "001 000000000 110 001 00000001000000 00 00000000000001 00 00000000110000",
        ),
    ],
)  # fmt: skip
def test_matrix_descriptor_follows_the_isa(ptr, fields, expected):
    assert matrix(ptr, **fields) == bits(expected, 64)


# shift, 0, M, 0, N, transpose B and A, negate B and A, B's type, A's type, 0, D's type, saturate, sparsity
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "00 0 01000 0 001000 00 00 000 000 0 01 0 000"),
        ({"ctype": "f16", "m": 64, "n": 8, "negate_a": True}, "00 0 00100 0 000001 00 01 000 000 0 00 0 000"),
        ({"atype": "bf16", "transpose_a": True}, "00 0 01000 0 001000 01 00 001 001 0 01 0 000"),
        ({"atype": "tf32", "m": 256, "n": 256, "cta_group": 2}, "00 0 10000 0 100000 00 00 010 010 0 01 0 000"),
        ({"atype": "e2m1", "btype": "e5m2", "transpose_b": True}, "00 0 01000 0 001000 10 00 001 101 0 01 0 000"),
        ({"atype": "e2m3", "btype": "e3m2", "negate_b": True}, "00 0 01000 0 001000 00 10 100 011 0 01 0 000"),
        ({"atype": "u8", "btype": "s8", "saturate": True, "n": 24}, "00 0 01000 0 000011 00 00 001 000 0 10 1 000"),
        ({"atype": "e4m3", "m": 32, "ws": True, "max_shift": 16}, "10 0 00010 0 001000 00 00 000 000 0 01 0 000"),
        ({"ws": True, "max_shift": 8}, "01 0 01000 0 001000 00 00 000 000 0 01 0 000"),
        ({"ws": True, "max_shift": 32}, "11 0 01000 0 001000 00 00 000 000 0 01 0 000"),
    ],
)  # fmt: skip
def test_instruction_descriptor_follows_the_isa(fields, expected):
    assert dense(**fields) == bits(expected, 32)


# K, A's scale ID, M, 0, scale type, N, transpose, negate, B's type, A's type, 0, B's scale ID, sparsity
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "0 00 01 000 0 001000 00 00 001 001 0 00 0000"),
        ({"stype": "ue8m0", "scale_id_a": 2, "negate_a": True}, "0 10 01 000 1 001000 00 01 001 001 0 00 0000"),
        ({"kind": "mxf4", "m": 256, "n": 256, "cta_group": 2}, "0 00 10 000 1 100000 00 00 001 001 0 00 0000"),
        (
            {"kind": "mxf8f6f4", "btype": "e4m3", "scale_id_a": 1, "scale_id_b": 3, "transpose_b": True},
            "0 01 01 000 1 001000 10 00 000 101 0 11 0000",
        ),
    ],
)  # fmt: skip
def test_block_scale_descriptor_follows_the_isa(fields, expected):
    assert scaled(**fields) == bits(expected, 32)


@pytest.mark.parametrize(
    ("atype", "btype", "ctype"),
    [
        ("f16", "f16", "f16"),
        ("bf16", "bf16", "f32"),
        ("tf32", "tf32", "f32"),
        ("e4m3", "e5m2", "f32"),
        ("s8", "u8", "s32"),
    ],
)
@pytest.mark.parametrize(("m", "n", "transpose"), [(64, 8, False), (128, 256, True)])
def test_instruction_descriptor_equals_that_of_primitives(atype, btype, ctype, m, n, transpose):
    theirs = primitives().Tcgen05InstrDesc.build(
        a_dtype=ELEMENTS[atype],
        b_dtype=ELEMENTS[btype],
        c_dtype=ELEMENTS[ctype],
        m_dim=m,
        n_dim=n,
        b_major=int(transpose),
    )
    assert dense(atype=atype, btype=btype, ctype=ctype, m=m, n=n, transpose_b=transpose) == theirs.value


@pytest.mark.parametrize("element", ["e4m3", "e5m2", "e2m3", "e3m2", "e2m1"])
def test_block_scale_descriptor_equals_that_of_primitives(element):
    theirs = primitives().Tcgen05MxInstrDesc.build(
        a_dtype=ELEMENTS[element],
        b_dtype=ELEMENTS["e5m2"],
        m_dim=256,
        n_dim=96,
        a_sf_id=1,
        b_sf_id=2,
        b_negate=1,
    )
    shape = {"m": 256, "n": 96, "cta_group": 2}
    ours = scaled(
        kind="mxf8f6f4", atype=element, btype="e5m2", scale_id_a=1, scale_id_b=2, negate_b=True, **shape
    )
    assert ours == theirs.value


def test_matrix_descriptor_equals_that_of_primitives():
    build, modes = primitives().Tcgen05SmemDesc.build, primitives().Tcgen05SmemSwizzle
    names = {"32B": "32B", "64B": "64B", "128B": "128B", "128B_base32B": "128B_ATOM_32B"}

    def body(taddr):
        for name in names.values():
            theirs = build(0x2A80, 16, 1024, base_offset=5, layout=modes[f"SWIZZLE_{name}"])
            ops.tcgen05_cp(taddr, Int64(theirs.ir_value()), shape="128x256b")

    theirs = [descriptor for _, descriptor in inputs_of("tcgen05.128x256b", body)]
    assert theirs == [matrix(0x2A80, swizzle=swizzle, base_offset=5) for swizzle in names]


@pytest.mark.parametrize("width", [32, 64, 128])
def test_descriptors_equal_those_of_a_cute_mma(width):
    def body(taddr):
        element, k_major = (
            cutlass.BFloat16,
            getattr(cute.nvgpu, "OperandMajorMode", None) or tcgen05.OperandMajorMode,
        )
        op = tcgen05.MmaF16BF16Op(
            element,
            Float32,
            (128, 64, 16),
            tcgen05.CtaGroup.ONE,
            tcgen05.OperandSource.SMEM,
            k_major.K,
            k_major.K,
        )
        mma = cute.make_tiled_mma(op)
        atom = tcgen05.make_smem_layout_atom(tcgen05.SmemLayoutAtomKind[f"K_SW{width}"], element)

        def tile(address, rows):
            pointer = cute.recast_ptr(raw.cute_pointer(Int32(address), "shared", element, 1024), atom.inner)
            return cute.make_tensor(
                pointer, cute.make_layout(((rows, 16), 1, 1), stride=((width // 2, 1), 0, 0))
            )

        layout = mma.make_fragment_C(mma.partition_shape_C((128, 64))).layout
        d = cute.make_tensor(raw.cute_pointer(taddr, "tmem", Float32, 16), layout)
        cute.gemm(mma, d, mma.make_fragment_A(tile(0x400, 128)), mma.make_fragment_B(tile(0x8000, 64)), d)

    ((_, a, b, idesc, *_),) = inputs_of("kind::f16", body)
    ours = partial(matrix, stride_byte_offset=8 * width, swizzle=f"{width}B")
    assert (a, b, idesc) == (ours(0x400), ours(0x8000), dense(atype="bf16"))


@pytest.mark.executes("st_global")
def test_runtime_fields_give_the_bits_of_constants(device):
    def body(values, out):
        lane = cute.arch.thread_idx()[0]
        address, start = ops.ld_global(values + 2 * lane, num=2)
        built = cute.make_tensor(out + 4 * lane, cute.make_layout(2))
        built[0] = matrix(address, swizzle="32B")
        built[1] = matrix(raw.cute_pointer(address, "shared", Int32, 16))
        idesc = scaled(kind="mxf8f6f4", scale_id_a=start, scale_id_b=3 - start)
        ops.st_global(out + 4 * lane + 2, (idesc, 0, 0, 0))

    addresses = [*range(0, 31 * 0x1F10, 0x1F10), 0x3FFF0]
    ranked = [(address | lane % 8 << 24, lane % 4) for lane, address in enumerate(addresses)]
    out = device.tensor(np.zeros((32, 4), np.int64))
    device.launch(body, device.tensor(np.array(ranked, np.int32)), out)

    assert out.cpu().numpy().view(np.uint64).tolist() == [
        [
            matrix(address, swizzle="32B"),
            matrix(address),
            scaled(kind="mxf8f6f4", scale_id_a=i % 4, scale_id_b=3 - i % 4),
            0,
        ]
        for i, address in enumerate(addresses)
    ]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: matrix(Int64(x)), "`ptr` must be a shared address"),
        (lambda x: matrix(0, stride_byte_offset=x), "`stride_byte_offset` must be a Python constant"),
        (lambda x: scaled(scale_id_b=x), "`scale_id_b` must be the constant 0 for blocks of 16"),
        (
            lambda x: ops.tcgen05_mma_block_scale(
                x, 0, 0, scaled(stype="ue8m0", scale_id_b=2), x, x, True, kind="mxf4nvf4", block=16
            ),
            "with block=16 .* needs scale_id_a=0 and scale_id_b=0",
        ),
        (lambda x: dense(n=x), "`n` must be a Python constant"),
        (lambda x: scaled(scale_id_a=Float32(x)), "`scale_id_a` must be one Int32"),
    ],
)
def test_a_bad_runtime_field_is_explained(build, message):
    with pytest.raises(ArgumentError, match=message):
        inputs_of("", build)


@pytest.mark.parametrize(
    ("build", "fields", "message"),
    [
        (
            matrix,
            {"ptr": 8},
            "tcgen05_matrix_descriptor: `ptr` must be from 0 to 262128 in steps of 16, not 8",
        ),
        (matrix, {"ptr": 0, "leading_byte_offset": -16}, "`leading_byte_offset` must be"),
        (matrix, {"ptr": 0, "stride_byte_offset": 1 << 18}, "`stride_byte_offset` must be"),
        (matrix, {"ptr": 0, "swizzle": 128}, "`swizzle` must be '32B' or"),
        (matrix, {"ptr": 0, "swizzle": "64B", "base_offset": 8}, "from 0 to 7, not 8"),
        (matrix, {"ptr": 0, "base_offset": 1}, "needs a `swizzle`"),
        (dense, {"atype": "fp16"}, "`atype` must be 'f16' or"),
        (dense, {"btype": "tf32"}, "`btype` must be 'f16' or 'bf16' for kind f16"),
        (dense, {"atype": "bf16", "ctype": "f16"}, "`ctype` must be 'f32' for bf16"),
        (dense, {"m": 256}, "`m` must be 64 or 128 with cta_group=1"),
        (dense, {"n": 24, "cta_group": 2}, "in steps of 16"),
        (dense, {"n": 40, "atype": "s8"}, "`n` must be 8 or 16 or 24 or 32 or 48"),
        (dense, {"n": 24, "atype": "e4m3", "transpose_b": True}, "steps of 16 for transposed e4m3"),
        (dense, {"n": 32, "ws": True}, "64 or 128 or 256 with ws=True"),
        (dense, {"ws": True, "cta_group": 2}, "runs on one CTA"),
        (dense, {"max_shift": 8}, "needs ws=True"),
        (dense, {"saturate": True}, "only integers"),
        (dense, {"atype": "s8", "negate_b": True}, "cannot be negated"),
        (dense, {"negate_a": 2}, "`negate_a` must be False or True"),
        (scaled, {"transpose_a": True}, "e2m1 cannot be transposed"),
        (scaled, {"atype": "e4m3"}, "`atype` must be 'e2m1' for kind mxf4nvf4"),
        (scaled, {"kind": "mxf4", "stype": "ue4m3"}, "mxf4 has ue8m0"),
        (
            scaled,
            {"stype": "ue8m0", "block": 16, "scale_id_a": 2},
            "must be 0 for mxf4nvf4 with blocks of 16",
        ),
        (scaled, {"kind": "mxf4", "block": 16}, "`block` must be 32 for mxf4"),
        (scaled, {"m": 256}, "needs cta_group=2"),
        (scaled, {"kind": "mxf4", "scale_id_b": 1}, "`scale_id_b` must be 0 or 2"),
    ],
)
def test_a_bad_field_is_explained(build, fields, message):
    with pytest.raises(ArgumentError, match=message):
        build(**fields)
