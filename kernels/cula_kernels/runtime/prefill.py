"""The chunked calls that serving needs: on a pool of states, or keeping states from within the sequences."""

from functools import partial
from typing import Any, Final

import torch

from cula_kernels.chunked.kernel import PoolKernel
from cula_kernels.chunked.problem import CHUNK, LARGEST, Table
from cula_kernels.runtime.arguments import INTEGERS, MAX_TOKENS, Arguments, Expected
from cula_kernels.runtime.chunked import Batch, ChunkedCall, Sweeps
from cula_kernels.runtime.flush import FlushCall
from cula_kernels.runtime.integers import dense_states
from cula_kernels.runtime.launch import Tensors, new_output, states_shape
from cula_kernels.runtime.layer import check_with_layer
from cula_kernels.runtime.operators import OUTPUT, Interface
from cula_kernels.runtime.prepared import InOrder, Run
from cula_kernels.runtime.whole_layer import FilledLayer, WholeLayer

PREFILL: Final = Interface((OUTPUT,), written=("out", "state", "journal", "conv_state", "checkpoint_states"))
HOST_BOUNDS: Final = {"cu_seqlens_cpu": Expected("N + 1", INTEGERS)}

_TABLES: Final = {
    "indices": "pool.indices",
    "has_state": "pool.has_state",
    "checkpoint_offsets": "pool.offsets",
    "checkpoint_indices": "pool.kept_indices",
}


def check_prefill(arguments: Arguments) -> None:
    """The shapes of a call on a pool."""
    arguments.measure_sequences("1, T")
    arguments.measure_pool()
    arguments.measure_checkpoints()
    if (kept := arguments.tensors.get("checkpoint_states")) is not None:
        if "checkpoint_indices" not in arguments.tensors:
            arguments.refuse("checkpoint_states needs checkpoint_offsets and checkpoint_indices")
        if {kept.dtype, arguments.tensors["state"].dtype} == {torch.bfloat16, torch.float16}:
            arguments.refuse(f"checkpoint_states is {kept.dtype}; pass fp32, or the dtype of state")
    check_with_layer(arguments)
    arguments.integer("null_slot")


class PrefillCall:
    """One that takes its states from a pool, and leaves them there. What is out of reach goes through a copy."""

    def __init__(self, arguments: Arguments, call: ChunkedCall[Any]) -> None:
        tensors, null_slot = arguments.tensors, arguments.integer("null_slot")
        self._roles, self._columns = tuple(tensors), arguments.sizes.get("checkpoints", 0)
        self._null_slot = null_slot if null_slot is not None and 0 <= null_slot < LARGEST else -1
        self._flush = FlushCall(arguments) if "journal" in tensors else None
        self._kept = "checkpoint_states" if "checkpoint_states" in tensors else "state"
        self._layer = WholeLayer(arguments, call, PoolKernel)
        for role in {"state": None, self._kept: None}:
            fields = ["initial", "final"] * (role == "state") + ["pool.kept"] * (role == self._kept)
            self._layer.sweeps.integers.states(fields, role, tensors[role], v_first=True)
        for role, field in _TABLES.items():
            if role in tensors:
                self._layer.sweeps.integers.table(field, role, tensors[role])

    def fill(self, tensors: Tensors) -> Run:
        numbers = {
            "pool.slots": min(tensors["state"].shape[0], LARGEST),
            "pool.null_slot": self._null_slot,
            "pool.kept_slots": min(tensors[self._kept].shape[0], LARGEST),
            "pool.kept_null_slot": self._null_slot if self._kept == "state" else -1,
            "pool.columns": self._columns,
        }
        filled = self._layer.fill(tensors, numbers, has_spares=self._columns > 0)
        return partial(self._run, filled, self._flush.fill(tensors) if self._flush else None)

    def _run(self, filled: FilledLayer, flush: Run | None, given: InOrder) -> torch.Tensor:
        if flush:
            flush(given)
        tensors = dict(zip(self._roles, given))  # noqa: B905 (`strict` is slow)
        if self._layer.is_rounded and "out" not in tensors:
            tensors["out"] = new_output(tensors["v"])
        out, pool, kept = tensors.get("out"), tensors["state"], tensors[self._kept]
        self._layer.launch(filled, given, tensors, in_place=True)
        o = tensors["out"]
        if tensors["state"] is not pool:
            pool.detach().copy_(tensors["state"].detach())
        if kept is not pool and tensors[self._kept] is not kept:
            kept.detach().copy_(tensors[self._kept].detach())
        if out is not None and o is not out:
            out.detach().copy_(o)
        return o if out is None else out


class KeepingCall:
    """One with fla's `return_intermediate_states`: the state before each run of tokens is a third result."""

    def __init__(self, arguments: Arguments, call: ChunkedCall[Any]) -> None:
        interval, tensors = arguments.given["chunk_size"], arguments.tensors
        if not (isinstance(interval, int) and 0 < interval <= MAX_TOKENS and interval % CHUNK == 0):
            arguments.refuse(
                f"chunk_size is {interval!r}, but states can be kept only at multiples of {CHUNK}"
            )
        self._roles, self._interval = tuple(tensors), interval
        self._is_static = bool(arguments.given["use_graph"])
        """Whether packed sequences get room for as many runs as any lengths could have."""
        self._shape = states_shape(tensors, call.v_first)
        self._dtype = torch.bfloat16 if tensors["v"].dtype == torch.bfloat16 else torch.float32
        self._sweeps = Sweeps(call, PoolKernel, tensors)
        self._sweeps.integers.refer(
            "pool.kept", "kept", dense_states(self._shape, call.v_first, self._dtype.itemsize)
        )
        self._sweeps.integers.refer("pool.kept_indices", "firsts", Table(row=8, size=8))

    def fill(self, tensors: Tensors) -> Run:
        """The number of runs may follow the values in `cu_seqlens`, so each run fills in its own sizes."""
        return self._run

    def _run(self, given: InOrder) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
        tensors = dict(zip(self._roles, given, strict=True))
        v = tensors["v"]
        count, tensors["firsts"] = self._runs(tensors)
        allocate = v.new_zeros if self._is_static else v.new_empty
        kept = tensors["kept"] = allocate((len(v), count, *self._shape[1:]), dtype=self._dtype)
        filled = self._sweeps.fill(
            tensors, {"pool.kept_slots": len(v) * count, "pool.interval": self._interval}
        )
        return *self._sweeps.launch(filled, tensors), kept.to(v.dtype)

    def _runs(self, tensors: Tensors) -> tuple[int, torch.Tensor]:
        """How many a row of the batch has room for, and the first of each sequence."""
        rows, length, _, sequences, is_packed = Batch.of(tensors)
        whole = -(-length // self._interval)
        if not is_packed:
            return whole, torch.arange(rows, device=tensors["v"].device) * whole

        def runs(bounds: torch.Tensor) -> torch.Tensor:
            return -(-bounds.long().clamp(0, length).cummax(0).values.diff() // self._interval)

        each = runs(tensors["cu_seqlens"])
        if self._is_static or each.is_meta:
            count = max(whole + sequences - 1, 0)
        else:
            count = int((runs(tensors["cu_seqlens_cpu"]) if "cu_seqlens_cpu" in tensors else each).sum())
        return count, each.cumsum(0) - each
