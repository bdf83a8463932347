"""The call of each recurrence's `verify_states` function, which stores a state for each draft token."""

from functools import partial
from typing import Final

import torch

from cula_kernels.recurrent.step import TokenRule
from cula_kernels.runtime.arguments import ANY_SIZE, Arguments
from cula_kernels.runtime.launch import Tensors, new_output
from cula_kernels.runtime.layer import norm_form
from cula_kernels.runtime.norm import OutputNorm
from cula_kernels.runtime.operators import OUTPUT, Interface
from cula_kernels.runtime.prepared import InOrder, Run
from cula_kernels.runtime.recurrent import (
    PARAMETERS,
    TOKENS,
    aligning,
    misaligned,
    numeric_of,
    picker,
    stored_form,
    variant_of,
)
from cula_kernels.runtime.speculative import measure_drafts
from cula_kernels.speculative.states import Tables, VerifyStatesKernel

VERIFY_STATES: Final = Interface((OUTPUT,), written=("out", "state", "token_states"))

_TABLES: Final = ("cu_seqlens", "accepted", "token_indices", "parents")


class VerifyStatesCall:
    """`constant` is a number for the rule."""

    def __init__(self, arguments: Arguments, rule: TokenRule, constant: float = 0.0) -> None:
        tensors, kept = arguments.tensors, arguments.tensors.get("token_states")
        if kept is None:
            if tensors.keys() & {"token_indices", "parents"}:
                arguments.refuse("token_indices and parents need token_states; pass that too")
            arguments.expect("indices", "N, T")
        elif "token_indices" not in tensors or "accepted" in tensors:
            arguments.refuse("token_states needs token_indices, and excludes accepted")
        name, axes = ("indices", "N, T") if kept is None else ("token_states", "rows, T, HV, V, K")
        if len(shape := tensors[name].shape) != axes.count(",") + 1:
            arguments.refuse(f"{name} has shape {list(shape)}; pass [{axes}]")
        measure_drafts(arguments, shape[1], f"the sizes of {name}")
        arguments.sizes["rows"], arguments.free["rows"] = shape[0], ANY_SIZE
        arguments.in_vectors.add("token_states")
        norm = norm_form(arguments)
        arguments.check_shapes()
        if norm and "out" in tensors and aligning(arguments, ["out"]):
            arguments.refuse("the norm needs the rows of out contiguous and 16-byte aligned")
        self._norm = norm and OutputNorm(arguments, norm.activation, tensors["v"].dtype)
        self._numbers = arguments.scale(), constant, arguments.integer("null_slot")
        self._launch = arguments.card("state").launcher(
            VerifyStatesKernel,
            variant_of(arguments, rule, not misaligned(tensors)),
            Tables(*(numeric_of(tensors.get(role)) for role in _TABLES)),
            None if kept is None else stored_form(kept),
        )
        self._pick = picker(
            tensors, (*TOKENS, *PARAMETERS, "state", "indices", "token_states", *_TABLES, "out")
        )

    def fill(self, tensors: Tensors) -> Run:
        return partial(self._run, not tensors["indices"].shape[0] or not tensors["v"].numel())

    def _run(self, is_empty: bool, tensors: InOrder) -> torch.Tensor:
        *inputs, out = self._pick((*tensors, None))
        o = new_output(inputs[2]) if out is None else out
        if is_empty:
            o.detach().zero_()
        else:
            self._launch(*inputs, o, *self._numbers)
            if self._norm:
                self._norm.start(self._norm.arguments(tensors, o, o))
        return o
