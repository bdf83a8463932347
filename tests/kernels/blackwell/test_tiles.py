"""SM100's tile GEMMs: their code, their descriptors against CuTe's, and their values where a card can run them."""

import cutlass
import pytest
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import tcgen05

import cula_core
from cula_core import ops
from cula_core.binary import sass
from cula_core.dsl import raw
from cula_core.dsl.target import target
from cula_kernels.blackwell import tiles
from cula_kernels.device.shared import swizzled
from tests.support import inputs_of

TARGETS = [tiles.masked_smem, tiles.masked_tmem, tiles.stationary_tf32, tiles.stationary_f16]
ELEMENTS = {"tf32": cutlass.TFloat32, "f16": cutlass.Float16}


@pytest.mark.parametrize("arch", ["sm_100a", "sm_103a"])
@pytest.mark.parametrize("example", TARGETS)
def test_each_backend_compiles_the_whole_protocol(example, arch, cula_backend):
    artifact = cula_core.compile(*example(), arch=arch)
    assert [kernel.stack for kernel in artifact.kernels] == [0]
    assert any(each.backend == cula_backend for each in artifact.decisions if each.op.startswith("tcgen05"))
    used = {each.op.removeprefix("tcgen05_") for each in artifact.decisions}
    assert {"alloc", "dealloc", "commit", "wait", "ld"} <= used
    assert ("cp" in used, "mma_ws" in used) == (
        example is tiles.masked_tmem,
        "stationary" in example.__name__,
    )
    opcodes = sass.opcodes(sass.disassemble(artifact.cubin))
    assert sum(count for name, count in opcodes.items() if name.startswith("UTCHMMA")) == (
        8 if "mma_ws" in used else 4
    )
    assert {name[-4:] for name in opcodes if name.startswith("STG")} == {".256"}


def cute_slab(address, rows, element):
    """A slab as CuTe lays it out, in its steps along K."""
    atom = tcgen05.make_smem_layout_atom(tcgen05.SmemLayoutAtomKind.K_SW128, element)
    pointer = cute.recast_ptr(raw.cute_pointer(Int32(address), "shared", element, 1024), atom.inner)
    depth = 256 // element.width
    layout = cute.make_layout(((rows, depth), 1, tiles.STEPS), stride=((tiles.STEPS * depth, 1), 0, depth))
    return cute.make_tensor(pointer, layout)


def cute_mma(kind):
    major = (getattr(cute.nvgpu, "OperandMajorMode", None) or tcgen05.OperandMajorMode).K
    settings = (tcgen05.CtaGroup.ONE, tcgen05.OperandSource.SMEM, major, major)
    if kind == "tf32":
        return cute.make_tiled_mma(tcgen05.MmaTF32Op((128, 64, 8), *settings))
    return cute.make_tiled_mma(tcgen05.MmaF16BF16Op(ELEMENTS[kind], Float32, (128, 64, 16), *settings))


@pytest.mark.parametrize("kind", ELEMENTS)
def test_mma_descriptors_are_those_of_cute(kind):
    def body(taddr):
        mma = cute_mma(kind)
        layout = mma.make_fragment_C(mma.partition_shape_C((128, 64))).layout
        d = cute.make_tensor(raw.cute_pointer(taddr, "tmem", Float32, 16), layout)
        a = mma.make_fragment_A(cute_slab(0x400, 128, ELEMENTS[kind]))
        b = mma.make_fragment_B(cute_slab(0x8000, 64, ELEMENTS[kind]))
        for step in range(tiles.STEPS):
            cute.gemm(mma, d, a[None, None, step], b[None, None, step], d)

    idesc = ops.tcgen05_instruction_descriptor(m=tiles.ROWS, n=tiles.COLUMNS, atype=kind)
    ours = zip(tiles.slab_descriptors(0x400), tiles.slab_descriptors(0x8000), [idesc] * 4, strict=True)
    assert [inputs[1:4] for inputs in inputs_of(f"kind::{kind}", body)] == list(ours)


def test_copy_descriptors_are_those_of_cute():
    def body(taddr):
        layout = cute.make_layout(((128, 8), 1, 1), stride=((65536, 1), 0, 0))
        a = cute.make_tensor(raw.cute_pointer(taddr, "tmem", Float32, 16), layout)
        copy = tcgen05.make_s2t_copy(
            cute.make_copy_atom(tcgen05.Cp128x256bOp(tcgen05.CtaGroup.ONE), Float32), a
        )
        part = copy.get_slice(0)
        slab = tcgen05.get_s2t_smem_desc_tensor(copy, part.partition_S(cute_slab(0x400, 128, Float32)))
        for step in range(tiles.STEPS):
            cute.copy(copy, slab[None, None, None, step], part.partition_D(a)[None, None, None, 0])

    assert [inputs[1] for inputs in inputs_of("128x256b", body)] == tiles.slab_descriptors(0x400)


@pytest.mark.parametrize("width", [64, 128])
def test_the_swizzle_is_that_of_cute(width):
    places, theirs = [(row, piece) for row in range(8) for piece in range(width // 16)], []

    def body(_):
        atom = tcgen05.make_smem_layout_atom(tcgen05.SmemLayoutAtomKind[f"K_SW{width}"], cutlass.Uint8)
        theirs.extend(atom((row, 16 * piece)) for row, piece in places)

    inputs_of("", body)
    assert theirs == [swizzled(*place, width) for place in places]


@pytest.mark.gpu
@pytest.mark.parametrize("example", TARGETS)
@pytest.mark.simulated("sm_100a", cula_backend="asm")
def test_values(example, cula_backend):
    """Small integers make every sum exact."""
    import torch

    if not cula_core.supports("tcgen05_alloc"):
        pytest.skip(f"{target()} has no tensor memory")
    product, (m, n, k) = example()[0].product, (512, 128, 192)
    dtype = torch.float16 if product.kind == "f16" else torch.float32
    a, b = (torch.randint(-8, 9, (rows, k), device="cuda").to(dtype) for rows in (m, n))
    d = torch.randint(-99, 100, (m, n), device="cuda").float()
    mask = (1, 0, -0x7FFFFFF0, 0xF0F0)
    kept = torch.tensor([mask[row % 128 // 32] >> row % 32 & 1 for row in range(m)], device="cuda")
    kept = kept * isinstance(product, tiles.Masked)
    expected = d + (1 - kept[:, None]) * (a.double() @ b.double().T)

    addresses = (Int64(each.data_ptr()) for each in (a, b, d))
    cula_core.compile(*example())(*addresses, m, n, k, tuple(map(Int32, mask)), CUstream(0))
    assert torch.equal(d.double(), expected)
