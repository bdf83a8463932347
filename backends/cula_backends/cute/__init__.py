"""Ops through CuTe's public atoms, `cute.arch` and `cute.math`, wherever they express the whole form."""

from cula_backends.cute import (  # noqa: F401
    arithmetic,
    async_copy,
    conversion,
    memory,
    scalar_arithmetic,
    synchronisation,
    tensor_memory,
    warp,
    warp_matrix,
    warpgroup_matrix,
)
from cula_backends.cute._common import backend

__all__ = ["backend"]
