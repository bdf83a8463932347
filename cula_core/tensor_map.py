"""`TensorMap`: the descriptor that `ops.tma_load` and `ops.tma_store` take, checked with no driver."""

import ctypes
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from math import prod
from numbers import Integral
from typing import Any

from cuda.bindings import driver

from cula_core.dsl.target import has_gpu
from cula_core.errors import ArgumentError, UnsupportedError

_BITS = {
    name: bits
    for bits, names in {
        4: ("16u4_align8b", "16u4_align16b"),
        6: ("16u6_align16b",),
        8: ("uint8",),
        16: ("uint16", "float16", "bfloat16"),
        32: ("uint32", "int32", "float32", "float32_ftz", "tfloat32", "tfloat32_ftz"),
        64: ("uint64", "int64", "float64"),
    }.items()
    for name in names
}
_SWIZZLE_BYTES = {"32B": 32, "64B": 64, "128B": 128, "128B_ATOM_32B": 128}
_MAX_BOX_BYTES = 227 << 10
"""The most shared memory that a block has on any target."""


@dataclass(frozen=True)
class TensorMap:
    """A tensor in global memory, and the box of it that one copy moves. Axes are listed innermost first.

    `extents` and `box` count elements. `strides` are in bytes, for every axis but the innermost, which is
    contiguous; the default is a packed tensor. Making a map checks it, and raises `ArgumentError` naming the field.
    """

    dtype: str
    address: int
    _: KW_ONLY
    extents: Sequence[int]
    box: Sequence[int]
    strides: Sequence[int] | None = None
    swizzle: str | None = None
    l2_promotion: str | None = None
    fill: str = "zero"

    def __post_init__(self) -> None:
        self._choose("dtype", _BITS)
        self._choose("swizzle", (None, *_SWIZZLE_BYTES))
        self._choose("l2_promotion", (None, "64B", "128B", "256B"))
        self._choose("fill", ("zero", "nan") if "float" in self.dtype else ("zero",))
        extents = self._count("extents", range(1, 6), range(1, (1 << 32) + 1))
        self._count("box", [len(extents)], range(1, 257))
        if self.strides is None:
            packed = [self._bytes(prod(extents[:axis])) for axis in range(1, len(extents))]
            object.__setattr__(self, "strides", packed)
        self._check_memory(self._count("strides", [len(extents) - 1], range(1, 1 << 40)))
        self._check_box()

    @classmethod
    def fp4(
        cls, address: int, *, k: int, major: int, batch: int = 1, dtype: str = "uint8", **fields: Any
    ) -> "TensorMap":
        """The payload of `batch` K-major FP4 matrices, as (K, major, batch), in boxes of 128 by 128 values.

        As `uint8`, which Hopper has, an element is two values, in coordinates and a `box` too. `16u4_align8b`
        counts values, and so does `16u4_align16b`, which gives each 16 of them 16 bytes of shared memory.
        """
        dtype = _one_of("dtype", dtype, ("uint8", "16u4_align8b", "16u4_align16b"))
        _require(isinstance(k, Integral) and k > 0 and k % 2 == 0, f"k is {k}; it must be positive and even")
        values = _BITS[dtype] // 4
        fields.setdefault("box", (128 // values, 128, 1))
        return cls(dtype, address, extents=(k // values, major, batch), **fields)

    @classmethod
    def scales(
        cls,
        address: int,
        *,
        k: int,
        major: int,
        batch: int = 1,
        block: int = 16,
        tiles: int = 2,
        **fields: Any,
    ) -> "TensorMap":
        """The scale factors of such matrices, one byte for `block` values, in 512-byte tiles of 128 rows by 4.

        The axes are the tile as 256 `uint16`, tiles along K, tiles along `major`, and the batch. A box holds
        `tiles` of them along K.
        """
        _require(block in (16, 32), f"block is {block}; it must be 16 or 32")
        for name, size, step in (("k", k, 4 * block), ("major", major, 128)):
            fits = isinstance(size, Integral) and size > 0 and size % step == 0
            _require(fits, f"{name} is {size}; it must be a positive multiple of {step}")
        extents = (256, k // (4 * block), major // 128, batch)
        return cls("uint16", address, extents=extents, box=(256, tiles, 1, 1), **fields)

    @property
    def box_bytes(self) -> int:
        """What a load counts off on its mbarrier."""
        return self._bytes(prod(self.box))

    @property
    def shared_bytes(self) -> int:
        """What a box takes in shared memory, where a swizzle widens each row to its own size."""
        return prod(self.box[1:]) * _SWIZZLE_BYTES.get(self.swizzle or "", self._shared_row)

    def encode(self) -> bytes:
        """The 128 bytes, from the driver. Put them in global memory, aligned to 64 bytes."""
        if not has_gpu():
            raise UnsupportedError("Cannot encode a tensor map: that needs the CUDA driver and a device.")
        fill = "NAN_REQUEST_ZERO_FMA" if self.fill == "nan" else "NONE"
        promotion = f"L2_{self.l2_promotion}" if self.l2_promotion else "NONE"
        status, encoded = driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{self.dtype.upper()}"),
            len(self.extents),
            self.address,
            [driver.cuuint64_t(each) for each in self.extents],
            [driver.cuuint64_t(each) for each in self.strides or [0]],  # it refuses an empty list
            [driver.cuuint32_t(each) for each in self.box],
            [driver.cuuint32_t(1) for _ in self.box],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{self.swizzle or 'NONE'}"),
            getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_{promotion}"),
            getattr(driver.CUtensorMapFloatOOBfill, f"CU_TENSOR_MAP_FLOAT_OOB_FILL_{fill}"),
        )
        if status != driver.CUresult.CUDA_SUCCESS:
            raise UnsupportedError(
                f"The driver refuses {self} with {status.name}. Tensor maps need this thread to have a CUDA "
                "context on sm_90 or later; the 4- and 6-bit types and 128B_ATOM_32B need Blackwell."
            )
        return ctypes.string_at(encoded.getPtr(), 128)

    @property
    def _is_padded(self) -> bool:
        return self.dtype.endswith("align16b")

    @property
    def _shared_row(self) -> int:
        return self.box[0] if self._is_padded else self._bytes(self.box[0])

    def _bytes(self, elements: int) -> int:
        return elements * _BITS[self.dtype] // 8

    def _choose(self, field: str, choices: Collection[str | None]) -> None:
        object.__setattr__(self, field, _one_of(field, getattr(self, field), choices))

    def _count(self, field: str, lengths: Sequence[int], allowed: range) -> tuple[int, ...]:
        values = getattr(self, field)
        wanted = " to ".join(map(str, sorted({lengths[0], lengths[-1]})))
        _require(
            isinstance(values, Collection) and len(values) in lengths, f"{field} must list {wanted} numbers"
        )
        for axis, value in enumerate(values):
            fits = isinstance(value, Integral) and int(value) in allowed
            _require(fits, f"{field}[{axis}] is {value!r}; it must be an integer from 1 to {allowed[-1]}")
        object.__setattr__(self, field, values := tuple(map(int, values)))
        return values

    def _check_memory(self, strides: tuple[int, ...]) -> None:
        alignment, step = (32, 128) if self._is_padded else (16, 2 if _BITS[self.dtype] == 4 else 1)
        fits = isinstance(self.address, Integral) and 0 < self.address < 1 << 64
        _require(
            fits and self.address % alignment == 0,
            f"address is {self.address!r}; it must be a device address, aligned to {alignment} bytes",
        )
        _require(self.extents[0] % step == 0, f"extents[0] must be a multiple of {step} for {self.dtype}")
        span = self._bytes(self.extents[0])
        for stride, axis in sorted((stride, axis) for axis, stride in enumerate(strides)):
            _require(
                stride % alignment == 0,
                f"strides[{axis}] is {stride} bytes; it must be a multiple of {alignment}",
            )
            if (extent := self.extents[axis + 1]) > 1:
                _require(
                    stride >= span,
                    f"strides[{axis}] is {stride} bytes, and overlaps the {span} bytes inside it",
                )
                span += (extent - 1) * stride

    def _check_box(self) -> None:
        if self._is_padded:
            _require(self.box[0] == 128, f"box[0] is {self.box[0]}; it must be 128 for {self.dtype}")
        bits, row = self.box[0] * _BITS[self.dtype], self._shared_row
        _require(bits % 128 == 0, f"box[0] makes rows of {bits / 8:g} bytes; they must be a multiple of 16")
        _require(
            row <= _SWIZZLE_BYTES.get(self.swizzle or "", row),
            f"box[0] makes rows of {row} bytes, wider than the swizzle {self.swizzle}",
        )
        _require(
            self.shared_bytes <= _MAX_BOX_BYTES,
            f"box takes {self.shared_bytes} bytes, and no block has more than {_MAX_BOX_BYTES} of shared memory",
        )


def _one_of(field: str, value: object, choices: Collection[str | None]) -> Any:
    by_key = {str(choice).lower(): choice for choice in choices}
    key = str(value).strip().lower().removeprefix("torch.")
    _require(key in by_key, f"{field} is {value!r}; choose from {', '.join(map(str, choices))}")
    return by_key[key]


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ArgumentError(f"TensorMap: {problem}.")
