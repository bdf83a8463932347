"""The entry of a chunked function that has a convolution, or that saves for its backward pass. It may have a norm.

The forward pass is one call, which also returns what lies between its parts. Autograd records each part as if it had
been called alone.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final, NamedTuple

import torch

from cula_kernels.chunked.kernel import PrefillKernel
from cula_kernels.runtime.arguments import Arguments, Parameters
from cula_kernels.runtime.autograd import DifferentiableEntry, RecordedEntry
from cula_kernels.runtime.chunked import ChunkedCall, saved_bytes
from cula_kernels.runtime.convolution import QKV_CONVOLUTION, new_excess
from cula_kernels.runtime.launch import Tensors, new_output
from cula_kernels.runtime.norm import OUTPUT_NORM
from cula_kernels.runtime.operators import FINAL_STATE, OUTPUT, Given, Result, Values
from cula_kernels.runtime.prepared import InOrder, Run
from cula_kernels.runtime.whole_layer import FilledLayer, WholeLayer


def _new_like(name: str, given: Given) -> torch.Tensor:
    return new_output(given[name])


def _new_saved(chunks: int, given: Given) -> torch.Tensor:
    saved: torch.Tensor = given["v"].new_empty(sum(saved_bytes(given, chunks)), dtype=torch.uint8)
    return saved


_RESULTS: Final = (
    Result(OUTPUT.new, needs=("output_gate", "norm_weight")),
    OUTPUT,
    FINAL_STATE,
    *(Result(partial(_new_like, name), needs=("conv_weight",)) for name in "qkv"),
)
"""The norm's output, the recurrence's two results, and the convolution's three. Any excess or `saved` follows."""


class Saver(NamedTuple):
    """What serves `disable_recompute`."""

    kernel: type[PrefillKernel]
    entry: DifferentiableEntry[Any]
    """The recurrence's, with `saved` as one more parameter."""


class LayerEntry(RecordedEntry[Any]):
    """Its `parameters` are those of the `recurrence` but for any `excess`, and then the layer's six."""

    def __init__(
        self,
        recurrence: DifferentiableEntry[Any],
        parameters: Parameters,
        prepare: Callable[[Arguments], ChunkedCall[Any]],
        saving: Saver | None,
    ) -> None:
        results: tuple[Result, ...] = _RESULTS
        if "excess" in recurrence.names:
            results += (Result(new_excess, needs=("conv_weight",)),)
        if saving:
            results += (
                Result(partial(_new_saved, saving.kernel.saved_chunks), needs=("disable_recompute",)),
            )
        super().__init__(
            (recurrence.name, parameters),
            recurrence.interface._replace(results=results),
            lambda arguments: _LayerCall(arguments, prepare(arguments), saving),
            suffix="_layer",
        )
        self._recurrence, self._saving = recurrence, saving

    def record(self, values: Values, places: Sequence[int], run: Run, tensors: Sequence[Any]) -> Any:
        with torch.no_grad():
            y, o, final, q, k, v, *kept = run(tuple(tensors))
        (weight, bias, *of_norm), own = values[-6:], values[:-6]
        if weight is not None:
            bounds = values[self.names.index("cu_seqlens")]
            given = *own[:3], weight, bias, None, False, bounds, False
            q, k, v, *_ = QKV_CONVOLUTION.adopt(given, (q, k, v, None, None))
            own = q, k, v, *own[3:]
        if self._saving and values[self.names.index("disable_recompute")]:
            o, final = self._saving.entry.adopt((*own, *kept), (o, final))
        else:
            o, final = self._recurrence.adopt(own if self._saving else (*own, *kept), (o, final))
        if of_norm[0] is not None or of_norm[1] is not None:
            y = OUTPUT_NORM.adopt((o, *of_norm), y)
        return y, o, final, q, k, v, *kept


class _LayerCall:
    def __init__(self, arguments: Arguments, call: ChunkedCall[Any], saving: Saver | None) -> None:
        kernel = saving.kernel if saving and arguments.given["disable_recompute"] else PrefillKernel
        self._roles, self._layer = tuple(arguments.tensors), WholeLayer(arguments, call, kernel)
        self._saved_chunks = kernel.saved_chunks
        convolved = "qkv" if "conv_weight" in arguments.tensors else ("",) * 3
        self._results = (
            "out",
            "final",
            *convolved,
            *["beta"] * call.rule.takes_excess,
            *["saved"] * bool(saving),
        )
        if self._saved_chunks:
            if len(call.slices) > 1:
                arguments.refuse("disable_recompute needs a V of at most 128 here")
            for field in ("saved_vectors", "saved_states"):
                self._layer.sweeps.integers.refer(field, "saved")

    def fill(self, tensors: Tensors) -> Run:
        vectors, states = saved_bytes(tensors, self._saved_chunks) if self._saved_chunks else (0, 0)
        return partial(self._run, self._layer.fill(tensors, {"saved_states": vectors}), vectors + states)

    def _run(self, filled: FilledLayer, size: int, given: InOrder) -> tuple[Any, ...]:
        tensors = dict(zip(self._roles, given))  # noqa: B905 (`strict` is slow)
        if size:
            tensors["saved"] = tensors["v"].new_empty(size, dtype=torch.uint8)
        y = self._layer.launch(filled, given, tensors, in_place=False)
        return y, *map(tensors.get, self._results)
