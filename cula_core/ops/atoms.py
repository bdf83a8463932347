"""From CuTe's atoms to the operands that ops take."""

from typing import Any

from cutlass import Uint8

from cula_core.dsl import raw, trace
from cula_core.errors import ArgumentError

__all__ = ["tensor_map_address"]


def tensor_map_address(atom: Any) -> Any:
    """A generic `cute.Pointer` to the 128-byte tensor map of a TMA atom that was passed to the kernel.

    It serves as the `tensor_map` of the TMA ops. The map is a kernel parameter: it is read-only and needs no
    `fence_tensormap`.
    """
    trace.require_kernel("ops.tensor_map_address")
    with trace.emitting_at(trace.caller_location()):
        if (address := raw.tensor_map_of(atom)) is None:
            raise ArgumentError(
                "ops.tensor_map_address: it takes the atom that cpasync.make_tiled_tma_atom returns, "
                f"not this {type(atom).__name__}."
            )
        return raw.cute_pointer(address, "generic", Uint8, 64)
