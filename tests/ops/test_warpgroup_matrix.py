import numpy as np
import pytest
from cutlass import Int32, Int64, cute

import cula_core
from cula_core import ops
from cula_core.errors import ArgumentError
from tests.ops.test_warp_matrix import FORMATS, encode, fragments, read, write

N = 32


def pieces(matrix, element):
    """The words of a matrix without a swizzle: 8 rows of 16 bytes at a time, going across before going down."""
    data = np.ascontiguousarray(encode(matrix, element)).view(np.int32)
    words = data.reshape(len(data) // 8, 8, -1, 4).swapaxes(1, 2).flatten()
    return np.pad(words, (0, 512 - len(words)))


def by_thread(matrix, element, per_tile):
    return np.vstack([fragments(encode(rows, element), per_tile) for rows in np.split(matrix, 4)])


@pytest.mark.executes("wgmma_mma_async", "wgmma_fence", "wgmma_commit_group", "wgmma_wait_group")
@pytest.mark.parametrize(
    ("atype", "btype", "options"),
    [
        ("bf16", "bf16", {}),
        ("f16", "f16", {"trans_b": True}),
        ("bf16", "bf16", {"a_from": "smem", "trans_a": True}),
        ("tf32", "tf32", {"a_from": "smem"}),
        ("e4m3", "e5m2", {}),
    ],
)
def test_two_products_add_up(device, atype, btype, options):
    generator, per_word = np.random.default_rng(0), 32 // FORMATS[atype][0]
    a, b = (generator.integers(-7, 8, (rows, 8 * per_word)).astype(float) for rows in (64, N))
    flips = [options.get(name, False) for name in ("trans_a", "trans_b")]
    stored = [
        pieces(x.T if flip else x, kind) for x, flip, kind in zip((a, b), flips, (atype, btype), strict=True)
    ]

    def body(fragment, first, second, out):
        shared, descriptors = Int32(cute.arch.get_dyn_smem(Int32, alignment=128).toint()), []
        for index, (source, rows) in enumerate(((first, 64), (second, N))):
            ops.st_shared(shared + 2048 * index + 16 * cute.arch.thread_idx()[0], read(source, 4))
            along_k, along_rows = (16 * rows, 128) if flips[index] else (128, 256)
            offsets = {"leading_byte_offset": along_k, "stride_byte_offset": along_rows}
            descriptors.append(ops.wgmma_matrix_descriptor(shared + 2048 * index, **offsets))
        ops.fence_proxy("async")
        ops.barrier_sync(0)
        left, sums = descriptors[:1] if "a_from" in options else ops.reg_fence(read(fragment, 4)), None
        ops.wgmma_fence()
        for _ in range(2):
            sums = ops.wgmma_mma_async(left, descriptors[1], sums, n=N, atype=atype, btype=btype, **options)
        ops.wgmma_commit_group()
        ops.wgmma_wait_group(0)
        sums = ops.reg_fence(sums)
        for i in range(0, N // 2, 4):
            write(out + 128 * i, sums[i : i + 4])

    out = device.tensor(np.full((N // 8, 128, 4), -1, np.int32))
    device.launch(
        body, *map(device.tensor, (by_thread(a, atype, per_word), *stored)), out, threads=128, smem=4096
    )
    np.testing.assert_array_equal(np.hstack(out.cpu().numpy()), by_thread(2 * a @ b.T, "f32", 2))


def test_a_descriptor_has_hoppers_code_for_the_swizzle():
    built = ops.wgmma_matrix_descriptor(1024, leading_byte_offset=16, stride_byte_offset=1024, swizzle="128B")
    assert built == 0x4000_0040_0001_0040


@pytest.mark.parametrize(
    ("modifiers", "cause"),
    [
        ({"n": 12}, "multiple of 8"),
        ({"atype": "tf32", "trans_b": True}, "transposed"),
        ({"trans_a": True}, "smem"),
    ],
)
def test_a_wrong_form_names_its_cause(modifiers, cause):
    with pytest.raises(ArgumentError, match=cause):
        cula_core.explain(
            "wgmma_mma_async", (Int32,) * 4, Int64, arch="sm_90a", **{"n": 8, "atype": "f16"} | modifiers
        )
