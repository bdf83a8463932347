"""`TensorMap`: what it refuses with no driver, and what loads through it bring."""

import numpy as np
import pytest
from cutlass import cute

from cula_core import TensorMap, ops
from cula_core.dsl.target import has_gpu
from cula_core.errors import ArgumentError, UnsupportedError
from cula_kernels.device.flow import when
from tests.ops.async_copy_support import barrier, deliver, poisoned, shared_words

GOOD = {"dtype": "float16", "address": 4096, "extents": (64, 32, 2), "box": (64, 8, 1)}
GUARD = 1024


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"extents": (64, 0, 2)}, r"extents\[1\] is 0"),
        ({"extents": (64, 32, -1)}, r"extents\[2\] is -1"),
        ({"extents": (64.0, 32, 2)}, r"extents\[0\] is 64.0"),
        ({"extents": (64,) * 6}, "extents must list 1 to 5"),
        ({"box": (64, 257, 1)}, r"box\[1\] is 257"),
        ({"box": (64, 8)}, "box must list 3"),
        ({"box": (4, 8, 1)}, r"box\[0\] makes rows of 8 bytes"),
        ({"box": (256, 256, 2)}, "box takes 262144 bytes"),
        ({"swizzle": "64B"}, r"box\[0\] .* wider than the swizzle 64B"),
        ({"strides": (136, 8192)}, r"strides\[0\] is 136 bytes; it must be a multiple of 16"),
        ({"strides": (112, 8192)}, r"strides\[0\] is 112 bytes, and overlaps"),
        ({"strides": (128, 4080)}, r"strides\[1\] is 4080 bytes, and overlaps the 4096"),
        ({"strides": (128, 0)}, r"strides\[1\] is 0"),
        ({"strides": (128, 1 << 40)}, r"strides\[1\]"),
        ({"extents": (60, 32, 2)}, r"strides\[0\] is 120"),
        ({"address": 4104}, "address is 4104"),
        ({"address": 0}, "address is 0"),
        ({"dtype": "fp4"}, "dtype is 'fp4'"),
        ({"dtype": "int32", "fill": "nan"}, "fill is 'nan'"),
        ({"dtype": "16u4_align16b"}, r"extents\[0\] must be a multiple of 128"),
        ({"dtype": "16u4_align16b", "extents": (128, 32, 2)}, r"box\[0\] is 64; it must be 128"),
        ({"dtype": "16u4_align16b", "address": 4112}, "aligned to 32"),
    ],
)
def test_a_refusal_names_the_field(changes, message):
    with pytest.raises(ArgumentError, match=message):
        TensorMap(**GOOD | changes)


def test_axes_may_lie_in_any_order_and_names_in_any_case():
    made = TensorMap(**GOOD | {"strides": [256, 128], "dtype": " torch.Float16", "swizzle": "128b"})
    assert (made.dtype, made.swizzle, made.strides, made.box_bytes) == ("float16", "128B", (256, 128), 1024)


def test_the_fp4_maps():
    sizes = {"k": 512, "major": 384, "batch": 3}
    packed, padded = (TensorMap.fp4(4096, **sizes, dtype=dtype) for dtype in ("uint8", "16U4_ALIGN16B"))
    assert (packed.extents, packed.box, packed.shared_bytes) == ((256, 384, 3), (64, 128, 1), 8192)
    assert (padded.extents, padded.box, padded.shared_bytes) == ((512, 384, 3), (128, 128, 1), 16384)
    assert (packed.strides, packed.box_bytes) == (padded.strides, padded.box_bytes) == ((256, 98304), 8192)
    scales = TensorMap.scales(4096, **sizes)
    assert (scales.extents, scales.strides, scales.box_bytes) == ((256, 8, 3, 3), (512, 4096, 12288), 1024)
    with pytest.raises(ArgumentError, match="k is 63"):
        TensorMap.fp4(4096, k=63, major=8)
    with pytest.raises(ArgumentError, match="major is 100"):
        TensorMap.scales(4096, k=64, major=100)


def test_encoding_needs_a_driver(monkeypatch):
    monkeypatch.setattr("cula_core.tensor_map.has_gpu", lambda: False)
    with pytest.raises(UnsupportedError, match="needs the CUDA driver"):
        TensorMap(**GOOD).encode()


LOADS = {
    "rank 2": (lambda at: TensorMap("bfloat16", at, extents=(96, 40), box=(64, 16), swizzle="128B"), (24, 5)),
    "rank 2, 32B": (
        lambda at: TensorMap("float32", at, extents=(32, 40), box=(8, 16), swizzle="32B"),
        (4, 3),
    ),
    "payload": (lambda at: TensorMap.fp4(at, k=384, major=256, batch=2, swizzle="64B"), (64, 100, 1)),
    "scales": (lambda at: TensorMap.scales(at, k=256, major=256, batch=2, l2_promotion="128B"), (0, 2, 1, 1)),
}


@pytest.mark.executes("tma_load")
@pytest.mark.parametrize("case", LOADS)
def test_a_load_is_swizzled_and_leaves_its_surroundings(device, case):
    make, corner = LOADS[case]
    plan = make(4096)
    size, count = plan.box_bytes // np.prod(plan.box), (plan.box_bytes + 2 * GUARD) // 4
    values = np.random.default_rng(0).integers(255, size=(*plan.extents[::-1], size), dtype=np.uint8)
    source, out = device.tensor(values), device.tensor(poisoned(count))
    encoded = make(source.data_ptr()).encode() if has_gpu() else bytes(128)

    def body(descriptor, out):
        def load():
            words, mbar = shared_words(count), barrier(plan.box_bytes)
            ops.fence_tensormap("acquire", descriptor, scope="sys")
            policy = ops.createpolicy("L2::evict_first")
            ops.tma_load(words + GUARD // 4, descriptor, corner, mbar, space="shared", cache_policy=policy)
            deliver(out, words, count, mbar)

        cute.arch.sync_warp()
        when(ops.elect_sync(), load)

    device.launch(body, device.tensor(np.frombuffer(encoded, np.int32).copy()), out)
    box = values[
        tuple(slice(start, start + extent) for start, extent in zip(corner, plan.box, strict=True))[::-1]
    ]
    lines = box.reshape(-1, 8, 16)  # of 128 bytes, in each of which the 16-byte pieces are exchanged
    line, piece = np.ogrid[: len(lines), :8]
    period = {None: 1, "32B": 2, "64B": 4, "128B": 8}[plan.swizzle]
    expected = np.pad(lines[line, piece ^ line % period].ravel(), GUARD, constant_values=255)
    np.testing.assert_array_equal(out.cpu().numpy().view(np.uint8), expected)
