"""Ops through the generated NVVM bindings, for libraries that compare against their old code before 4.7.

Nothing else depends on this package: it can be deleted along with its entry point.
"""

from cula_backends.nvvm import (  # noqa: F401
    arithmetic,
    async_copy,
    conversion,
    memory,
    tensor_memory,
    warp_matrix,
)
from cula_backends.nvvm._common import backend

__all__ = ["backend"]
