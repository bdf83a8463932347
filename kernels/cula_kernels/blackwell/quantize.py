"""`nvfp4_quantize`: the inputs of the NVFP4 GEMM, made with torch on any device."""

from numbers import Real

import torch

from cula_core.errors import ArgumentError

_BLOCK = 16
_MAX_E2M1, _MAX_E4M3 = 6.0, 448.0
_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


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
    *batch, row_tiles, k_tiles, _, _, _ = scales_shape(*x.shape)
    tiles = scales.reshape(*batch, row_tiles, 4, 32, k_tiles, 4).transpose(-4, -2)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous(), tiles.contiguous(), factor


def scales_shape(*shape: int) -> tuple[int, ...]:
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
