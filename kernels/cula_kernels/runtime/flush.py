"""The call that folds journals into their pool: `flush_journal`, and the first launch of a prefill."""

from typing import Final

import torch

from cula_kernels.recurrent.flush import FlushKernel, Prefill
from cula_kernels.runtime.arguments import NUMERIC, Arguments, pool_fault
from cula_kernels.runtime.entry import Entry
from cula_kernels.runtime.launch import Tensors
from cula_kernels.runtime.operators import Interface
from cula_kernels.runtime.prepared import InOrder, Run
from cula_kernels.runtime.recurrent import checkpoint_roles, numeric_of, picker, pool_form


def flush_journal(
    state: torch.Tensor, journal: torch.Tensor, indices: torch.Tensor, *, null_slot: int | None = None
) -> None:
    """Fold some slots' journals into their states, in place. Afterwards the pool alone holds those states.

    Args:
        state: The pool, `[slots, HV, V, K]`.
        journal: What `new_journal` made for it.
        indices: `[N]`: the slots, none twice. One that is negative or past the pool is padding.
        null_slot: One more index that means padding.

    Raises:
        ArgumentError: For a wrong type, dtype, shape or device. Nothing has been launched.
    """
    _FLUSH.call(state, journal, indices, null_slot)


class FlushCall:
    """A launch of the flush kernel, alone or ahead of a prefill. Its arguments' shapes have been checked."""

    def __init__(self, arguments: Arguments) -> None:
        tensors, self._null_slot = arguments.tensors, arguments.integer("null_slot")
        roles = "cu_seqlens", "has_state", *checkpoint_roles(tensors)
        prefill = Prefill(*(numeric_of(tensors.get(role)) for role in roles))
        self._launch = arguments.card("state").launcher(
            FlushKernel, pool_form(arguments), NUMERIC[tensors["indices"].dtype], prefill
        )
        self._pick = picker(tensors, ("state", "journal", "indices", *roles))

    def fill(self, tensors: Tensors) -> Run:
        tokens = tensors["v"].shape[1] if "v" in tensors else 0

        def run(given: InOrder) -> None:
            self._launch(*self._pick((*given, None)), tokens, self._null_slot)

        return run if tensors["indices"].shape[0] else lambda _: None


def _prepare_flush(arguments: Arguments) -> FlushCall:
    arguments.take({})
    state, indices = arguments.tensors["state"], arguments.tensors["indices"]
    if fault := pool_fault(state):
        arguments.refuse(fault)
    arguments.measure_state(*state.shape[1:])
    arguments.count_sequences(indices.numel())
    arguments.measure_pool()
    arguments.check_shapes()
    return FlushCall(arguments)


_FLUSH: Final = Entry(flush_journal, Interface((), written=("state", "journal")), _prepare_flush)
