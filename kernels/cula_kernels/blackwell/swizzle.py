"""Where TMA and the tensor cores keep the rows of a swizzled tile."""

from typing import Any


def swizzled(row: Any, piece: Any, width: int) -> Any:
    """The offset of a row's 16-byte `piece`, in a tile of rows of `width` bytes that starts on 1024 bytes."""
    start = row * width
    return start + (piece ^ (start >> 7 & width // 16 - 1)) * 16
