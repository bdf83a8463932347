"""`torch._scaled_mm` with a scale for each block, which only CUDA has. It is the reference of many tests."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from cula_core.posing.patches import Patches

_BLOCKS = {"torch.float8_e4m3fn": 16, "torch.float8_e8m0fnu": 32}
"""By the type of a scale, the number of elements that share it."""
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def pose(patches: Patches) -> None:
    patches.wrap(torch, "_scaled_mm", _with_blocks)


def _with_blocks(real: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(real)
    def scaled_mm(
        a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any = None, *rest: Any, **named: Any
    ) -> Any:
        if str(scale_a.dtype) not in _BLOCKS or rest or not named.keys() <= {"out_dtype", "use_fast_accum"}:
            return real(a, b, scale_a, scale_b, bias, *rest, **named)
        product = _scaled(a, scale_a) @ _scaled(b.T, scale_b).T
        return (product if bias is None else product + bias).to(named.get("out_dtype") or a.dtype)

    return scaled_mm


def _scaled(matrix: Any, scales: Any) -> Any:
    """The scales lie in tiles of 128 rows by 4 blocks, in which row r starts at byte r % 32 * 16 + r // 32 * 4."""
    values, block = _unpacked(matrix), _BLOCKS[str(scales.dtype)]
    rows, depth = values.shape
    down, across = -(-rows // 128), -(-depth // (4 * block))
    tiles = scales.float().reshape(down, across, 32, 4, 4)
    factors = tiles.permute(0, 3, 2, 1, 4).reshape(128 * down, 4 * across)
    return values * factors.repeat_interleave(block, dim=1)[:rows, :depth]


def _unpacked(matrix: Any) -> Any:
    if "float4" not in str(matrix.dtype):
        return matrix.float()
    pairs = matrix.view(torch.uint8).long()
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
    return torch.tensor([*_E2M1, *(-each for each in _E2M1)])[codes]
