"""The torch functions: `nvfp4_gemm`, and `nvfp4_quantize`, which makes its inputs on any device."""

import struct
from functools import cached_property, partial
from numbers import Real
from typing import NoReturn

import torch

from cula_core import TensorMap
from cula_core.errors import ArgumentError
from cula_kernels.blackwell.nvfp4 import C_COLUMNS, MAP_WORDS, TILE, Maps, Nvfp4Kernel
from cula_kernels.runtime.arguments import Arguments
from cula_kernels.runtime.entry import Entry
from cula_kernels.runtime.launch import Launch, Tensors, copied
from cula_kernels.runtime.operators import Interface, Result
from cula_kernels.runtime.prepared import InOrder, Run

_LIMITS = {"the batch": 65535, "M": 1 << 30, "N": 65535 * TILE, "K": 1 << 30}
_DTYPES = {"a": torch.uint8, "b": torch.uint8, "alpha": torch.float32}
_DTYPES |= dict.fromkeys(("a_scales", "b_scales"), torch.float8_e4m3fn)
_BLOCK = 16
_MAX_E2M1, _MAX_E4M3 = 6.0, 448.0
_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def nvfp4_gemm(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    alpha: float | torch.Tensor = 1.0,
) -> torch.Tensor:
    """`alpha * A @ B.mT` in bf16, for matrices from `nvfp4_quantize`. It carries no gradient.

    Args:
        a: uint8 `[M, K / 2]` or `[batch, M, K / 2]`. M, N and K are multiples of 128.
        a_scales: Its float8_e4m3fn scales, in the tiles that `nvfp4_quantize` makes.
        b: `[N, K / 2]`, with the same batch.
        b_scales: Its scales.
        alpha: A number, or one fp32 element on the device: normally the product of the two tensors' factors.
    """
    if isinstance(alpha, Real) and isinstance(a, torch.Tensor):
        alpha = a.new_full((), float(alpha), dtype=torch.float32)
    return _GEMM.call(a, a_scales, b, b_scales, alpha)


class _GemmCall:
    def __init__(self, arguments: Arguments) -> None:
        for name, tensor in arguments.given.items():
            if getattr(tensor, "dtype", None) != _DTYPES[name]:
                _refuse(
                    f"{name} is {getattr(tensor, 'dtype', type(tensor).__name__)}; pass a tensor of {_DTYPES[name]}"
                )
            arguments.take_any_shape(name)
        self.card = arguments.card("a")

    @cached_property
    def _launch(self) -> Launch:
        return self.card.launcher(Nvfp4Kernel)

    def fill(self, tensors: Tensors) -> Run:
        return partial(self._run, _checked_sizes(**tensors))

    def _run(self, sizes: tuple[int, int, int, int], tensors: InOrder) -> torch.Tensor:
        a, a_scales, b, b_scales, alpha = tensors
        (batch, m, n, k), c = sizes, _new_product(a, b)
        if 0 in sizes:
            return c.zero_()
        launch = self._launch
        if a.is_meta:
            return c
        a, a_scales, b, b_scales = map(_packed, (a, a_scales, b, b_scales))
        maps = Maps(
            TensorMap.fp4(a.data_ptr(), k=k, major=m, batch=batch, swizzle="64B"),
            TensorMap.fp4(b.data_ptr(), k=k, major=n, batch=batch, swizzle="64B"),
            TensorMap.scales(a_scales.data_ptr(), k=k, major=m, batch=batch),
            TensorMap.scales(b_scales.data_ptr(), k=k, major=n, batch=batch),
            TensorMap(
                "bfloat16", c.data_ptr(), extents=(n, m, batch), box=(C_COLUMNS, TILE, 1), swizzle="128B"
            ),
        )
        with torch.cuda.device(a.get_device()):
            torch.cuda.set_device(a.get_device())  # gives a new thread the context that encoding needs
            words = struct.unpack(f"{MAP_WORDS}q", b"".join(each.encode() for each in maps))
        launch(words, a.new_empty(MAP_WORDS, dtype=torch.int64), alpha.detach().view(1), *sizes)
        return c


def _new_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-2]), dtype=torch.bfloat16)


_GEMM = Entry(nvfp4_gemm, Interface((Result(lambda given: _new_product(given["a"], given["b"])),)), _GemmCall)


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    fits = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if fits else copied(tensor)


def _checked_sizes(
    a: torch.Tensor, a_scales: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, alpha: torch.Tensor
) -> tuple[int, int, int, int]:
    if a.ndim not in (2, 3) or b.ndim != a.ndim or (a.shape[:-2], a.shape[-1]) != (b.shape[:-2], b.shape[-1]):
        _refuse(
            f"a is {list(a.shape)} and b {list(b.shape)}; pass [M, K / 2] and [N, K / 2], or a batch of each"
        )
    sizes = (len(a) if a.ndim == 3 else 1, a.shape[-2], b.shape[-2], 2 * a.shape[-1])
    for (name, limit), size, step in zip(_LIMITS.items(), sizes, (1, TILE, TILE, TILE), strict=True):
        if size % step:
            _refuse(f"{name} is {size}, which is no multiple of {step}; pad the matrices with zeros")
        if size > limit:
            _refuse(f"{name} is {size}, and the limit is {limit}; split the product")
    for name, matrix, scales in (("a", a, a_scales), ("b", b, b_scales)):
        if scales.shape != (shape := _scales_shape(*matrix.shape[:-1], sizes[3])):
            _refuse(
                f"{name}_scales has shape {list(scales.shape)}; pass {list(shape)}, as nvfp4_quantize gives"
            )
    if alpha.numel() != 1:
        _refuse(f"alpha has shape {list(alpha.shape)}; pass one element")
    return sizes


def _refuse(reason: str) -> NoReturn:
    raise ArgumentError(f"nvfp4_gemm: {reason}")


def nvfp4_quantize(
    x: torch.Tensor, factor: float | torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Round `x`, `[..., rows, K]`, to `factor * scale * e2m1`. Both sizes are multiples of 128.

    Returns the e2m1 values as uint8 `[..., rows, K / 2]`, with the first of a pair in the low bits; a
    float8_e4m3fn scale for each 16 of them, as `[..., rows / 128, K / 64, 32, 4, 4]`; and the fp32 `factor`.
    By default that lets the largest scale be 448. A block that holds an infinity or NaN gets the scale NaN.
    """
    if not isinstance(x, torch.Tensor) or not x.is_floating_point():
        raise ArgumentError(
            f"nvfp4_quantize: x is {getattr(x, 'dtype', type(x).__name__)}; pass a float tensor"
        )
    if x.ndim < 2 or x.shape[-2] % 128 or x.shape[-1] % 128:
        raise ArgumentError(
            f"nvfp4_quantize: x has shape {list(x.shape)}; pad its last two axes with zeros to multiples of 128"
        )
    blocks = x.detach().float().unflatten(-1, (x.shape[-1] // _BLOCK, _BLOCK))
    peaks = blocks.abs().amax(-1)
    factor = _factor(peaks, factor)
    scales = (peaks / factor / _MAX_E2M1).clamp(max=_MAX_E4M3).where(peaks.isfinite(), torch.nan)
    scales = scales.to(torch.float8_e4m3fn)
    steps = scales.float().unsqueeze(-1)
    codes = _to_e2m1((blocks / factor / steps).where(steps > 0, 0)).flatten(-2)
    *batch, row_tiles, k_tiles, _, _, _ = _scales_shape(*x.shape)
    tiles = scales.reshape(*batch, row_tiles, 4, 32, k_tiles, 4).transpose(-4, -2)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous(), tiles.contiguous(), factor


def _scales_shape(*shape: int) -> tuple[int, ...]:
    """For a matrix of `shape`. Within a tile the axes are the row modulo 32, its quotient, and the block."""
    return (*shape[:-2], shape[-2] // 128, shape[-1] // (4 * _BLOCK), 32, 4, 4)


def _factor(peaks: torch.Tensor, given: float | torch.Tensor | None) -> torch.Tensor:
    if given is None:
        peak = peaks.nan_to_num(0, 0).amax() if peaks.numel() else peaks.new_zeros(())
        return (peak / (_MAX_E2M1 * _MAX_E4M3)).clamp(min=torch.finfo(torch.float32).tiny)
    if isinstance(given, torch.Tensor) and given.numel() == 1:
        return given.detach().to(peaks).view(())
    if isinstance(given, Real) and 0 < float(given) < torch.inf:
        return peaks.new_full((), float(given))
    raise ArgumentError("nvfp4_quantize: factor must be a positive number, a tensor of one, or None")


def _to_e2m1(values: torch.Tensor) -> torch.Tensor:
    """A tie goes to the even code."""
    magnitudes, codes = values.abs(), values.signbit().to(torch.uint8) << 3
    for below, point in enumerate(_MIDPOINTS):
        codes += magnitudes >= point if below % 2 else magnitudes > point
    return codes
