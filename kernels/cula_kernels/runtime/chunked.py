"""A call that goes in chunks, and the launches of its forward pass."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import add
from typing import Any, Final, Generic, NamedTuple, TypeVar, cast

import torch
from cutlass import BFloat16, Float16

from cula_kernels.chunked import plan
from cula_kernels.chunked.checkpoints import count_checkpoints
from cula_kernels.chunked.kernel import PrefillKernel
from cula_kernels.chunked.problem import CHUNK, NO_PROBLEM, Shape, flatten
from cula_kernels.chunked.rule import ChunkRule
from cula_kernels.chunked.workspace import Workspace
from cula_kernels.runtime.arguments import Arguments
from cula_kernels.runtime.integers import PLACES, Integers, dense_states
from cula_kernels.runtime.launch import Card, Launch, OutputAndState, Tensors, new_output, states_shape
from cula_kernels.runtime.prepared import InOrder, Run

R = TypeVar("R", bound=ChunkRule)

BLANK_PROBLEM: Final = flatten(NO_PROBLEM)


class Batch(NamedTuple):
    rows: int
    length: int
    """The tokens of a row."""
    heads: int
    sequences: int
    is_packed: bool

    @classmethod
    def of(cls, tensors: Tensors) -> "Batch":
        (rows, length, heads, _), bounds = tensors["v"].shape, tensors.get("cu_seqlens")
        return cls(rows, length, heads, rows if bounds is None else bounds.shape[0] - 1, bounds is not None)


def checkpoint_bytes(tensors: Tensors, chunks: int, edge: str) -> int:
    """Of one after every so many chunks. `edge` is the role of the states that the recurrence may start from."""
    rows, length, heads, sequences, _ = Batch.of(tensors)
    count = count_checkpoints(rows * length, chunks, 0 if tensors.get(edge) is None else sequences)
    size: int = 2 * count * heads * tensors["q"].shape[3] * tensors["v"].shape[3]
    return size


def saved_bytes(tensors: Tensors, chunks: int) -> tuple[int, int]:
    """Those of the vectors and of the checkpoints that a forward pass saves. They lie in one tensor, in that order."""
    return 2 * tensors["v"].numel(), checkpoint_bytes(tensors, chunks, "initial_state")


@dataclass(frozen=True, eq=False)
class ChunkedCall(Generic[R]):
    """What a call over whole sequences is, whichever of its passes is launched and however its tensors lie."""

    rule: R
    card: Card
    scale: float
    constant: float
    """A number for the rule."""
    settings: Mapping[str, int]
    """Fields of `Problem`."""
    v_first: bool
    output_final_state: bool
    batch_invariant: bool
    _launchers: dict[Any, Launch] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls, arguments: Arguments, rule: R, constant: float, settings: Mapping[str, int], v_first: bool
    ) -> "ChunkedCall[R]":
        """From arguments whose shapes have been checked."""
        scale, given = arguments.scale(), arguments.given
        card = arguments.card("q", anywhere=["cu_seqlens_cpu"])
        flags = bool(given.get("output_final_state")), bool(given["batch_invariant"])
        return cls(rule, card, scale, constant, settings, v_first, *flags)

    def launcher(self, kernel: Any) -> Launch:
        if kernel not in self._launchers:
            self._launchers[kernel] = self.card.launcher(kernel, self.rule)
        return self._launchers[kernel]

    def narrowed(self, rows: slice, whole_size: int = 0) -> "ChunkedCall[R]":
        """The call on some rows of the `[V, K]` state."""
        shape = replace(self.rule.shape, value_size=rows.stop - rows.start, whole_size=whole_size)
        return replace(self, rule=replace(cast(Any, self.rule), shape=shape))

    @property
    def rows(self) -> list[slice]:
        """Of the `[V, K]` state, for each launch."""
        shape = self.rule.shape
        is_whole = shape.value_size == 192 and shape.key_size <= self.rule.costs.keys_for_192
        return [slice(0, 192)] if is_whole and self.card.arch == "sm_90a" else shape.slices()

    @cached_property
    def slices(self) -> "list[tuple[int, ChunkedCall[R]]]":
        """The calls that share out a state's rows in place, each with its first row."""
        shape = self.rule.shape
        if len(slices := self.rows) == 1:
            return [(0, self)]
        return [(rows.start, self.narrowed(rows, shape.value_size)) for rows in slices]

    def integers(self, blank: tuple[int, ...], tensors: Tensors, made: Collection[str] = ()) -> Integers:
        """Those of a problem but for its output, final states and pool. Its memory has the role `scratch`.

        Each launch gets a new, contiguous tensor for the roles that are `made`.
        """
        heads = tensors["v"].shape[2]
        integers = Integers(blank, {"heads": heads, "group": heads // tensors["q"].shape[2], **self.settings})
        for role, tensor in tensors.items():
            if role in ("q", "k", "v") and tensor.dtype == torch.float32:
                integers.converted_tokens(role, role, tensor.shape, 2, _rounded)
            elif role in made:
                integers.dense_tokens(role, role, tensor.shape, 2)
            elif role in ("q", "k", "v", "g", "beta"):
                integers.tokens(role, role, tensor)
            elif role in ("rates", "dt_bias"):
                integers.parameter(role, tensor)
            elif role == "cu_seqlens":
                integers.table("bounds", role, tensor)
            elif role == "initial_state":
                integers.states(["initial"], role, tensor, self.v_first)
        integers.refer("plan", "scratch")
        integers.refer("workspace", "scratch")
        return integers

    def room(
        self, batch: Batch, directions: int = 1, has_spares: bool = False, may_cut: bool = True
    ) -> tuple[dict[str, int], int]:
        """What the host can tell of the plan of a launch that shares the card among that many recurrences.

        Returns fields of the problem, and the bytes of a workspace. The scratch memory holds the plan's tables, and
        then a workspace for each direction. The blocks are an even number, since they may go in pairs.
        """
        rows, length, heads, sequences, _ = batch
        blocks = 2 * min(self.card.processors // (2 * directions) or 1, plan.THREADS // 2 - 1)
        summaries = chains = 0
        # Packed sequences may all be empty but one.
        if (
            may_cut
            and not self.batch_invariant
            and length > plan.UNCUT_CHUNKS * CHUNK
            and rows * heads < blocks
            and not (sequences == rows and self._prefers_pairs(rows * heads / blocks))
        ):
            waves = 1 if 8 * heads <= blocks else 2  # few heads fill one wave well
            summaries = min(waves * blocks, rows * heads * (length // (4 * CHUNK)))
            chains = min(blocks, sequences * heads)
        blocks = min(blocks, 2 * (sequences * heads + summaries))
        fields = {"sequences": sequences, "length": length, "blocks": blocks, "summaries": summaries}
        fields["workspace"] = plan.plan_bytes(sequences)
        return fields, Workspace(self.rule, 0, blocks, summaries, has_spares).initial(chains)

    def _prefers_pairs(self, share: float) -> bool:
        """Whether the plan is sure to, for whole rows whose heads are that share of the blocks."""
        costs, has_pairs = self.rule.costs, self.card.arch == "sm_90a" and self.rule.shape.suits_pairs
        return has_pairs and 0 < costs.pair * max(2 * share, 1) <= costs.cut(share)


def shape_of(arguments: Arguments) -> Shape:
    """Vectors in fp32 are rounded to bf16 before the launch, as its matrix products would round them."""
    halves = {role for role, tensor in arguments.tensors.items() if tensor.dtype == torch.float16}
    dtype, narrow_dtype = (
        Float16 if roles & halves else BFloat16 for roles in ({"q"}, {"state", "checkpoint_states"})
    )
    return Shape(arguments.sizes["K"], arguments.sizes["V"], dtype, narrow_dtype=narrow_dtype)


def _rounded(tensor: torch.Tensor) -> torch.Tensor:
    return _room_for_rounded(tensor).copy_(tensor.detach())


def _room_for_rounded(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.shape, dtype=torch.bfloat16)


FilledSweeps = tuple[list[int], int, tuple[int, ...] | None]
"""The integers, the bytes of scratch memory, and the shape of the final states if they are wanted."""


class Sweeps:
    """The prepared launches of a forward kernel: one for each slice of the values."""

    def __init__(
        self,
        call: ChunkedCall[Any],
        kernel: type[PrefillKernel],
        tensors: Tensors,
        made: Collection[str] = (),
    ) -> None:
        self._call, self._kernel, self._numbers = call, kernel, (call.scale, call.constant)
        self.integers = call.integers(BLANK_PROBLEM[: kernel.width], tensors, made)
        if tensors["v"].dtype == torch.float32:
            self.integers.converted_tokens("o", "out", tensors["v"].shape, 2, _room_for_rounded)
        elif "out" in tensors:
            self.integers.tokens("o", "out", tensors["out"], convert=new_output)
        else:
            self.integers.dense_tokens("o", "out", tensors["v"].shape, 2)
        self._state = states_shape(tensors, call.v_first)[1:] if call.output_final_state else None
        if self._state:
            self.integers.refer("final", "final", dense_states((0, *self._state), call.v_first))

    def fill(
        self, tensors: Tensors, numbers: Mapping[str, int], has_spares: bool = False, may_cut: bool = True
    ) -> FilledSweeps:
        """`numbers` are more fields of the problem."""
        fields, workspace = self._call.room(batch := Batch.of(tensors), 1, has_spares, may_cut)
        fields |= numbers
        final = self._state and (batch.sequences, *self._state)
        return self.integers.filled(tensors, fields), fields["workspace"] + workspace, final

    def launch(self, filled: FilledSweeps, tensors: Tensors) -> OutputAndState:
        self.start(self.allocate(filled, tensors), tensors)
        return tensors["out"], tensors.get("final")

    def allocate(self, filled: FilledSweeps, tensors: Tensors) -> list[int]:
        """Add the results and the scratch memory to `tensors`. Returns the kernel's integers."""
        (integers, size, final), v = filled, tensors["v"]
        if "out" not in tensors:
            tensors["out"] = new_output(v)
        if final:
            tensors["final"] = v.new_empty(*final, dtype=torch.float32)
        tensors["scratch"] = v.new_empty(size, dtype=torch.uint8)
        return self.integers.complete(integers, tensors)

    def start(self, whole: list[int], tensors: Tensors) -> None:
        if whole[PLACES["sequences"]]:
            for launch, offsets in self._launches:
                launch(
                    tensors["scratch"], list(map(add, whole, offsets)) if offsets else whole, *self._numbers
                )
        else:
            tensors["out"].detach().zero_()

    @cached_property
    def _launches(self) -> list[tuple[Launch, list[int]]]:
        return [
            (each.launcher(self._kernel), self._offsets(row) if row else [])
            for row, each in self._call.slices
        ]

    def _offsets(self, row: int) -> list[int]:
        """What to add to each integer, to start from that row of the `[V, K]` state."""
        values, present = self.integers.values, dict(self.integers.addresses)
        offsets = [0] * len(values)
        offsets[PLACES["v"]] = offsets[PLACES["o"]] = 2 * row
        for name in ("initial", "final", "pool.kept"):
            if PLACES[name] in present:
                size = 2 if values[PLACES[f"{name}.is_narrow"]] else 4
                entries = self._call.rule.shape.key_size if values[PLACES[f"{name}.v_first"]] else 1
                offsets[PLACES[name]] = row * entries * size
        return offsets


class ForwardCall:
    """A prepared call that returns a new output and new states."""

    def __init__(self, call: ChunkedCall[Any], tensors: Tensors) -> None:
        self.call, self._roles, self._sweeps = call, tuple(tensors), Sweeps(call, PrefillKernel, tensors)

    def fill(self, tensors: Tensors) -> Run:
        return partial(self._run, self._sweeps.fill(tensors, {}))

    def _run(self, filled: FilledSweeps, tensors: InOrder) -> OutputAndState:
        return self._sweeps.launch(filled, dict(zip(self._roles, tensors)))  # noqa: B905 (`strict` is slow)
