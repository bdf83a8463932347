"""The translators, a module for each family of instructions. Importing a module registers them."""

from cula_core.simulator.instructions import (  # noqa: F401
    arithmetic,
    async_copy,
    barriers,
    control,
    conversion,
    logic,
    memory,
    tensor_memory,
    warp,
    warp_matrix,
    wgmma,
)
