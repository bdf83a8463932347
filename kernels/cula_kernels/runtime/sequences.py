"""From torch tensors to a launch of the sequence kernel, which serves the `fused_recurrent` functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, ParamSpec

import torch

from cula_kernels.recurrent.sequence import Ends, SequenceKernel
from cula_kernels.runtime.launch import (
    Launch,
    OutputAndState,
    card_of,
    copied,
    mark_written,
    new_output,
    new_states,
    without_keywords,
)
from cula_kernels.runtime.operators import compilable
from cula_kernels.runtime.recurrent import Given, TokenCall, is_aligned, is_packed
from cula_kernels.runtime.shortcuts import function_of

P = ParamSpec("P")


def given_to_sequences(
    function: str, qkv: tuple[Any, ...], initial_state: Any, cu_seqlens: Any, scale: Any
) -> Given:
    optional = {"initial_state": initial_state, "cu_seqlens": cu_seqlens}
    return Given(function, dict(zip("qkv", qkv, strict=True)), optional, {"scale": scale})


class _Shortcut(NamedTuple):
    """A launch that serves any call like an earlier one. Models that generate make one for each layer and token."""

    launch: Launch
    picks: Callable[[Sequence[Any]], tuple[Any, ...]]
    """The kernel's inputs, the initial state and `out`, from a call's tensors followed by None."""
    numbers: tuple[float, float]
    final: tuple[int, ...] | None
    v_first: bool

    def run(self, tensors: Sequence[torch.Tensor], pointers: list[int]) -> OutputAndState:
        launch, picks, numbers, shape, v_first = self
        *inputs, initial, out = picks((*tensors, None))
        o = new_output(inputs[2]) if out is None else out
        final = None if shape is None else o.new_empty(*shape, dtype=torch.float32)
        launch(*inputs, _by_rows(initial, v_first), _by_rows(final, v_first), o, *numbers)
        if out is not None:
            mark_written(out)
        return o, final


@dataclass(frozen=True)
class SequenceCall:
    call: TokenCall
    output_final_state: bool
    v_first: bool
    reverse: bool = False

    def record(self, arguments: Sequence[torch.Tensor]) -> tuple[OutputAndState, _Shortcut | None]:
        """Run the call. Unless it read a tensor that is not among `arguments`, also give a way to run its like."""
        call, v_first, tensors = self.call, bool(self.v_first), self.call.arguments.tensors
        call.arguments.check_sequences(v_first)
        o, bounds, initial = call.output(), call.bounds(), tensors.get("initial_state")
        final = new_states(tensors["q"], o, bounds, v_first) if self.output_final_state else None
        if o.numel() == 0 or (bounds is not None and len(bounds) == 1):
            if final is not None:
                final = final.zero_() if initial is None else final.copy_(initial.detach())
            return (o.zero_(), final), None

        for name in call.in_quads():
            if not is_aligned(tensors[name]):
                tensors[name] = copied(tensors[name])
        if initial is not None and not is_packed(initial):
            initial = copied(initial)
        ends = Ends(initial is not None, final is not None, v_first, bool(self.reverse))
        launch = card_of(o).launcher(SequenceKernel, call.variant(), ends)
        inputs, out = (*call.tokens(), *call.parameters(), bounds), tensors.get("out")
        launch(*inputs, _by_rows(initial, v_first), _by_rows(final, v_first), o, *call.numbers())
        mark_written(out)

        places = {id(each): index for index, each in enumerate((*arguments, None))}
        sources = [places.get(id(each)) for each in (*inputs, initial, out)]
        # One tensor given twice would not say which of the two arguments an input stands for.
        if len(places) <= len(arguments) or None in sources:
            return (o, final), None
        shape = None if final is None else tuple(final.shape)
        return (o, final), _Shortcut(
            without_keywords(launch), itemgetter(*sources), call.numbers(), shape, v_first
        )


def sequence_function(
    name: str, plan: Callable[P, SequenceCall], *, detaches: bool = True
) -> Callable[P, OutputAndState]:
    """The public function that describes a call with `plan` and runs it."""
    return compilable("out", "final_state", detaches=detaches)(function_of(name, plan))


def _by_rows(states: torch.Tensor | None, v_first: bool) -> torch.Tensor | None:
    return states if v_first or states is None else states.mT
