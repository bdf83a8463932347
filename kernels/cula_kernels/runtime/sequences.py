"""A call of the sequence kernel, which serves the `fused_recurrent` functions."""

from functools import partial
from typing import Final

import torch

from cula_kernels.recurrent.sequence import Ends, SequenceKernel
from cula_kernels.recurrent.step import TokenRule
from cula_kernels.runtime.arguments import Arguments
from cula_kernels.runtime.launch import OutputAndState, Tensors, copied, new_output, states_shape
from cula_kernels.runtime.operators import FINAL_STATE, OUTPUT, Interface
from cula_kernels.runtime.prepared import InOrder, Run
from cula_kernels.runtime.recurrent import (
    PARAMETERS,
    TOKENS,
    is_packed,
    misaligned,
    picker,
    variant_of,
)

SEQUENCES: Final = Interface((OUTPUT, FINAL_STATE), written=("out",), autocasts=True)


class SequenceCall:
    """What the kernel could not read in quads is copied. `constant` is a number for the rule."""

    def __init__(self, arguments: Arguments, rule: TokenRule, constant: float = 0.0) -> None:
        arguments.measure_sequences()
        v_first, given, tensors = arguments.orient_states(), arguments.given, arguments.tensors
        arguments.check_shapes()
        has_initial, has_final = "initial_state" in tensors, bool(given["output_final_state"])
        self._ends = Ends(has_initial, has_final, v_first, bool(given.get("reverse")))
        self._numbers = arguments.scale(), constant
        self._launch = arguments.card("q").launcher(
            SequenceKernel, variant_of(arguments, rule, True), self._ends
        )
        copies = misaligned(tensors)
        if has_initial and not is_packed(tensors["initial_state"]):
            copies.append("initial_state")
        roles = (*TOKENS, *PARAMETERS, "cu_seqlens", "initial_state", "out")
        self._pick = picker(tensors, roles, dict.fromkeys(copies, copied))

    def fill(self, tensors: Tensors) -> Run:
        shape = states_shape(tensors, self._ends.v_first)
        return partial(self._run, shape, shape[0] == 0 or tensors["v"].numel() == 0)

    def _run(self, shape: tuple[int, ...], is_empty: bool, tensors: InOrder) -> OutputAndState:
        *inputs, bounds, initial, out = self._pick((*tensors, None))
        o = new_output(inputs[2]) if out is None else out
        final = o.new_empty(*shape, dtype=torch.float32) if self._ends.final else None
        if is_empty:
            o.detach().zero_()
            if final is not None:
                final = final.zero_() if initial is None else final.copy_(initial.detach())
        else:
            states = (initial, final) if self._ends.v_first else (_by_rows(initial), _by_rows(final))
            self._launch(*inputs, bounds, *states, o, *self._numbers)
        return o, final


def _by_rows(states: torch.Tensor | None) -> torch.Tensor | None:
    return None if states is None else states.mT
