"""Ops through `cutlass.experimental.primitives`, which CuTeDSL has from 4.7 on."""

from cula_backends.primitives import (  # noqa: F401
    arithmetic,
    async_copy,
    conversion,
    memory,
    synchronisation,
    tensor_memory,
    warp,
    warp_matrix,
    warpgroup_matrix,
)
from cula_backends.primitives._common import backend

__all__ = ["backend"]
