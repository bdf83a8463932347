"""What new tensors are like on the simulator: aligned as a GPU's are, and NaN until they are written."""

import ctypes
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from cula_core.posing.patches import Patches
from cula_core.posing.torch.tensors import FACTORIES, METHODS, storage_of
from cula_core.simulator import native


def allocate_as_a_card(patches: Patches) -> None:
    for owner, names in ((torch, FACTORIES), (torch.Tensor, METHODS)):
        for name in (each for each in names if "empty" in each):
            patches.wrap(owner, name, _poisoning)
    library = ctypes.c_void_p(ctypes.CDLL("libc10.so")._handle)
    native.runtime().sim_align_allocations(library, True)
    patches.callback(native.runtime().sim_align_allocations, library, False)


def _poisoning(function: Callable[..., Any]) -> Callable[..., Any]:
    """New floats are NaN, so that an output that the kernel skips cannot pass."""

    @wraps(function)
    def poisoning(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if (
            not torch.compiler.is_compiling()
            and storage_of(result) is not None
            and result.is_floating_point()
        ):
            ctypes.memset(result.untyped_storage().data_ptr(), 255, result.untyped_storage().nbytes())
        return result

    return poisoning
