"""The launches of a chunked call's backward pass. Its tensors are the forward's, with `do`, `d_final` and `saved`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, Final, NamedTuple, Protocol

import torch

from cula_core.errors import ArgumentError
from cula_kernels.chunked.backward import BackwardProblem, count_spans
from cula_kernels.chunked.problem import flatten
from cula_kernels.runtime.chunked import Batch, ChunkedCall, checkpoint_bytes, saved_bytes
from cula_kernels.runtime.integers import dense_states
from cula_kernels.runtime.launch import Tensors, states_shape
from cula_kernels.runtime.prepared import InOrder, Run

Differentiate = Callable[[Tensors], Tensors]
"""From the tensors of a backward pass to their gradients, in any floating dtype and any shape of the right size."""

_BLANK: Final = flatten(BackwardProblem())
_ALIGNMENT: Final = 256


class Gradients(Protocol):
    """What a recurrence gives its backward pass. It is made from the forward call of one launch."""

    def fill(self, tensors: Tensors) -> Differentiate: ...


class BackwardCall:
    """A prepared backward pass. It returns the gradients of the roles `wanted`, with None for one that is absent.

    Each slice of the values gives its own gradients of v and of the state, and a term of all the others.
    """

    def __init__(
        self,
        call: ChunkedCall[Any],
        gradients: Callable[[ChunkedCall[Any]], Gradients],
        wanted: Sequence[str],
    ) -> None:
        self._wanted, row = wanted, 2 if call.v_first else 3
        self._axes = {"v": 3, "do": 3, "initial_state": row, "d_final": row}
        self._slices = [(rows, gradients(call.narrowed(rows))) for rows in call.rows]

    def fill(self, tensors: Tensors) -> Run:
        parts = [(rows, each.fill(self._sliced(tensors, rows))) for rows, each in self._slices]
        return partial(self._run, tuple(tensors), parts)

    def _run(
        self, roles: Sequence[str], filled: list[tuple[slice, Differentiate]], given: InOrder
    ) -> tuple[torch.Tensor | None, ...]:
        tensors = dict(zip(roles, given, strict=True))
        parts = [differentiate(self._sliced(tensors, rows)) for rows, differentiate in filled]
        found = parts[0] if len(parts) == 1 else {role: self._joined(role, parts) for role in parts[0]}
        return tuple([shaped_like(found.get(role), tensors.get(role)) for role in self._wanted])

    def _sliced(self, tensors: Tensors, rows: slice) -> Tensors:
        if len(self._slices) == 1:
            return tensors.copy()
        axes, count = self._axes, rows.stop - rows.start
        return tensors | {
            role: x.narrow(axes[role], rows.start, count) for role, x in tensors.items() if role in axes
        }

    def _joined(self, role: str, parts: list[Tensors]) -> torch.Tensor:
        each = [part[role] for part in parts]
        return torch.cat(each, self._axes[role]) if role in self._axes else reduce(torch.Tensor.add_, each)


def shaped_like(gradient: torch.Tensor | None, tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None:
        return None
    if gradient is None:  # of a gate's parameter that the call does not read
        return tensor.new_zeros(tensor.shape)
    gradient = gradient if gradient.dtype == tensor.dtype else gradient.to(tensor.dtype)
    return gradient if gradient.shape == tensor.shape else gradient.view(tensor.shape)


class Spans(NamedTuple):
    """How the tokens are divided. See `BackwardProblem`."""

    state_chunks: int
    chunks: int
    blocks: int


class Buffer(NamedTuple):
    """A contiguous tensor that each launch gets anew."""

    shape: Sequence[int]
    dtype: torch.dtype
    is_zeroed: bool = False
    """For one that the kernels add to, or whose padding they leave alone."""


def spans_of(batch: Batch, chunks: int) -> int:
    return count_spans(
        batch.sequences, batch.rows * batch.length, batch.length, chunks, packed=batch.is_packed
    )


class BothWaysLaunches:
    """Those of `chunked.backward`. `results` are named as fields of `BackwardProblem`.

    All else that the kernels write lies in one allocation, since each costs the host a few microseconds.
    """

    def __init__(
        self,
        call: ChunkedCall[Any],
        kernels: Sequence[Any],
        tensors: Tensors,
        results: Mapping[str, Buffer],
        spans: Spans,
    ) -> None:
        batch, shape = Batch.of(tensors), states_shape(tensors, call.v_first)
        self._call, self._kernels = call, kernels if batch.sequences else ()
        self._integers = integers = call.integers(_BLANK, tensors)
        integers.tokens("backward.do", "do", tensors["do"])
        for name, each in results.items():
            if name == "gate_sums":
                integers.refer("backward.gate_sums", name)
            else:
                integers.dense_tokens(f"backward.{name}", name, each.shape, each.dtype.itemsize)
        self._results = dict(results)
        if "initial_state" in tensors:
            self._results["dinitial_state"] = Buffer(shape, torch.float32)
            integers.refer("backward.d_initial", "dinitial_state", dense_states(shape, call.v_first))
        if "d_final" in tensors:
            integers.states(["backward.d_final"], "d_final", tensors["d_final"], call.v_first)

        fields, workspace = call.room(batch, kernels[0].directions)
        vectors, states = saved_bytes(tensors, spans.state_chunks)
        sizes = {
            "backward.factors": 16 * batch.rows * batch.length * batch.heads,
            "backward.d_states": checkpoint_bytes(tensors, spans.chunks, "d_final"),
            "backward.workspace": workspace,
        }
        self._scratch, holder = fields["workspace"], "saved" if "saved" in tensors else "scratch"
        if "saved" in tensors:
            _check_saved(tensors["saved"], vectors + states)
            fields["backward.states"] = vectors
        else:
            sizes = {"workspace": workspace, **sizes, "o": vectors, "backward.states": states}
        for field, size in sizes.items():
            fields[field] = self._scratch
            self._scratch += -(-size // _ALIGNMENT) * _ALIGNMENT
        for field in ("backward.workspace", "backward.d_states"):
            integers.refer(field, "scratch")
        integers.refer("backward.states", holder)
        integers.dense_tokens("o", holder, tensors["v"].shape, 2)
        integers.dense_tokens("backward.factors", "scratch", tensors["v"].shape[:3], 16)
        fields["backward.spans"] = spans_of(batch, spans.chunks)
        fields |= {"backward.span_chunks": spans.chunks, "backward.span_blocks": spans.blocks}
        self._filled = integers.filled(tensors, fields)

    def launch(self, tensors: Tensors) -> Tensors:
        """Returns the gradients, by the roles of their tensors, and `gate_sums`."""
        v, call = tensors["v"], self._call
        for name, (shape, dtype, is_zeroed) in self._results.items():
            allocate = v.new_zeros if is_zeroed or not self._kernels else v.new_empty
            tensors[name] = allocate(*shape, dtype=dtype)
        scratch = tensors["scratch"] = v.new_empty(self._scratch, dtype=torch.uint8)
        values = self._integers.complete(self._filled, tensors)
        for kernel in self._kernels:
            call.launcher(kernel)(scratch, values, call.scale, call.constant)
        return {name.removeprefix("d"): tensors[name] for name in self._results}


def _check_saved(saved: torch.Tensor, size: int) -> None:
    if (saved.dtype, saved.shape, saved.stride()) != (
        torch.uint8,
        (size,),
        (1,),
    ) or saved.storage_offset() % 16:
        raise ArgumentError(f"saved is not the {size} bytes that the forward pass of this call returned")
