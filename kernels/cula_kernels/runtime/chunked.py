"""From checked torch tensors to a launch of a chunked kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch

from cula_kernels.chunked import plan
from cula_kernels.chunked.kernel import PoolKernel, PrefillKernel
from cula_kernels.chunked.problem import CHUNK, NO_POOL, Pool, Problem, Shape, States, Table, Tokens, flatten
from cula_kernels.chunked.rule import ChunkRule
from cula_kernels.chunked.workspace import Workspace
from cula_kernels.runtime.arguments import MAX_TOKENS, NUMERIC, Arguments
from cula_kernels.runtime.launch import (
    Launch,
    OutputAndState,
    card_of,
    copied,
    new_output,
    new_states,
    without_keywords,
)

R = TypeVar("R", bound=ChunkRule)

Gradients = dict[str, torch.Tensor | None]
"""By the name of the argument."""

_OLDEST_CARD = (8, 0)


def checked_shape(arguments: Arguments, state_v_first: bool) -> Shape:
    """The shape of kernel that serves this call, or an `ArgumentError` for the first thing wrong with it."""
    arguments.check_sequences(state_v_first)
    q, v = arguments.tensors["q"], arguments.tensors["v"]
    if (card := card_of(q)).capability < _OLDEST_CARD:
        arguments.refuse(f"q is on an {card.arch} card, but the kernel needs sm_80 or later; use fla's")
    return Shape(q.shape[3], v.shape[3], NUMERIC[q.dtype])


class Address(int):
    """An address that knows its tensor. It keeps that alive until the launch, and tells a `Shortcut` what to renew."""

    tensor: torch.Tensor
    offset: int


def address_of(tensor: torch.Tensor | None, offset: int = 0) -> int:
    if tensor is None:
        return 0
    found = Address(tensor.data_ptr() + offset)
    found.tensor, found.offset = tensor, offset
    return found


def tokens_of(tensor: torch.Tensor) -> Tokens:
    size, strides = tensor.element_size(), tensor.stride()
    return Tokens(address_of(tensor), strides[0] * size, strides[1] * size, strides[2] * size)


def table_of(tensor: torch.Tensor | None) -> Table:
    if tensor is None:
        return Table()
    size, strides = tensor.element_size(), (*tensor.stride(), 0)
    return Table(address_of(tensor), strides[0] * size, strides[1] * size, size)


def states_of(tensor: torch.Tensor | None, v_first: bool) -> States:
    """Those of `tensor`, or of a copy unless it has `whole_states`."""
    if tensor is None:
        return States()
    tensor = tensor if whole_states(tensor) else copied(tensor)
    size, (sequence, head, row, _) = tensor.element_size(), tensor.stride()
    return States(
        address_of(tensor), size * sequence, size * head, int(bool(v_first) != (row == 1)), int(size == 2)
    )


def whole_states(tensor: torch.Tensor) -> bool:
    """Whether each state is contiguous and aligned, as it stands or transposed."""
    size, (sequence, head, *inner) = tensor.element_size(), tensor.stride()
    is_aligned = not (tensor.data_ptr() // size | sequence | head) % (16 // size)
    return is_aligned and inner in ([1, tensor.shape[2]], [tensor.shape[3], 1])


class Room(NamedTuple):
    """What the host can tell of a call's plan without its lengths, and so how much scratch memory it needs."""

    blocks: int
    """An even number, since they may go in pairs."""
    summaries: int
    tables: int
    """The bytes of the plan."""
    workspace: int
    """The bytes of each direction's `Problem.workspace`. Those follow the plan."""


class Launched(NamedTuple):
    launch: Launch
    room: Room
    scratch: torch.Tensor
    integers: tuple[int, ...]
    numbers: tuple[float, float]


class Shortcut(NamedTuple):
    """A launch that serves any call whose arguments are like an earlier one's but for their addresses."""

    launch: Launch
    constants: tuple[int, ...]
    """The first call's integers."""
    integers: Callable[[Sequence[int]], tuple[int, ...]]
    """Picks a call's integers from those, followed by the addresses that `run` lists."""
    numbers: tuple[float, float]
    output: int
    """Which of the arguments it is, or else that it is like."""
    makes_output: Callable[[torch.Tensor], torch.Tensor] | None
    final: Sequence[int] | None
    room: Room
    written: list[int]
    """The arguments that are changed in place. A call that has any returns only the output."""

    @classmethod
    def of(
        cls,
        launched: Launched,
        arguments: Sequence[torch.Tensor],
        v: torch.Tensor,
        o: torch.Tensor,
        final: torch.Tensor | None,
        written: Sequence[torch.Tensor] = (),
    ) -> "Shortcut | None":
        """None if the launch reached a tensor that is neither among `arguments` nor a result."""
        given = {id(each): index for index, each in enumerate(arguments)}
        scratch, count = launched.scratch, len(launched.integers)
        places = [(each, 0) for each in (o, final, scratch)] + [(scratch, launched.room.tables)]
        known = {(id(each), offset): count + len(arguments) + i for i, (each, offset) in enumerate(places)}
        known |= {(each, 0): count + index for each, index in given.items()}
        sources = [
            known.get((id(each.tensor), each.offset)) if isinstance(each, Address) else place
            for place, each in enumerate(launched.integers)
        ]
        # One tensor given twice would not say which of the two arguments an address stands for.
        if not given or len(given) < len(arguments) or None in sources:
            return None
        return cls(
            without_keywords(launched.launch),
            tuple(map(int, launched.integers)),
            itemgetter(*sources),
            launched.numbers,
            given.get(id(o), given[id(v)]),
            None if id(o) in given else torch.empty_like if v.is_contiguous() else new_output,
            None if final is None else tuple(final.shape),
            launched.room,
            [given[id(each)] for each in written],
        )

    def run(self, tensors: Sequence[torch.Tensor], pointers: list[int]) -> Any:
        """`tensors` are those among the arguments, and `pointers` their addresses."""
        launch, constants, integers, numbers, output, make, shape, (_, _, tables, workspace), written = self
        o = tensors[output] if make is None else make(tensors[output])
        scratch = o.new_empty(tables + workspace, dtype=torch.uint8)
        final = None if shape is None else o.new_empty(*shape, dtype=torch.float32)
        plan = scratch.data_ptr()
        results = o.data_ptr(), 0 if final is None else final.data_ptr(), plan, plan + tables
        launch(scratch, integers((*constants, *pointers, *results)), *numbers)
        if not written:
            return o, final
        torch.autograd.graph.increment_version([tensors[each] for each in written])
        return o


@dataclass(frozen=True)
class ChunkedCall(Generic[R]):
    """A call that has been checked. The keys of `inputs`, `parameters` and `settings` are fields of `Problem`."""

    rule: R
    inputs: dict[str, torch.Tensor]
    initial_state: torch.Tensor | None
    output_final_state: bool
    state_v_first: bool
    cu_seqlens: torch.Tensor | None
    scale: float | None
    constant: float
    """A number for the rule."""
    parameters: dict[str, torch.Tensor | None]
    batch_invariant: bool
    settings: dict[str, int] = field(default_factory=dict)
    kept_interval: int = 0
    """If not 0, the state before each run of so many tokens is a third result."""
    host_bounds: torch.Tensor | None = None
    """A copy of `cu_seqlens` on the CPU, from which that result takes its shape."""

    @property
    def sequences(self) -> int:
        return len(self.inputs["v"]) if self.cu_seqlens is None else len(self.cu_seqlens) - 1

    @property
    def output_scale(self) -> float:
        return self.rule.shape.key_size**-0.5 if self.scale is None else float(self.scale)

    def keeping(
        self, arguments: Arguments, interval: int, host_bounds: torch.Tensor | None
    ) -> "ChunkedCall[R]":
        """This call with fla's `return_intermediate_states`."""
        if not (isinstance(interval, int) and 0 < interval <= MAX_TOKENS and interval % CHUNK == 0):
            arguments.refuse(
                f"chunk_size is {interval!r}, but states can be kept only at multiples of {CHUNK}"
            )
        return replace(self, kept_interval=interval, host_bounds=host_bounds)

    def run(self) -> OutputAndState:
        result: OutputAndState = self.record([])[0]
        return result

    def record(self, arguments: Sequence[torch.Tensor]) -> tuple[Any, Shortcut | None]:
        """Run the call. Unless it read a tensor that is not among `arguments`, also give a way to run its like."""
        o, final = new_output(self.inputs["v"]), self.new_states() if self.output_final_state else None
        states = states_of(self.initial_state, self.state_v_first), states_of(final, self.state_v_first)
        if self.kept_interval:
            kept, pool = self._kept_states()
            self.launch(PoolKernel, o, *states, pool)
            return (o, final, kept.to(o.dtype)), None
        launched = self.launch(PrefillKernel, o, *states)
        return (o, final), launched and Shortcut.of(launched, arguments, self.inputs["v"], o, final)

    def launch(
        self,
        kernel: type[PrefillKernel],
        o: torch.Tensor,
        initial: States,
        final: States,
        pool: Pool = NO_POOL,
    ) -> Launched | None:
        if self.sequences == 0:
            o.detach().zero_()
            return None
        if len(slices := (shape := self.rule.shape).slices()) > 1:
            for rows in slices:
                first, last, kept = (
                    _from_row(each, shape, rows.start) for each in (initial, final, pool.kept)
                )
                self.sliced(rows, shape.value_size).launch(
                    kernel, o[..., rows], first, last, pool._replace(kept=kept)
                )
            return None
        room = self.room(has_spares=pool.columns > 0)
        scratch = o.new_empty(room.tables + room.workspace, dtype=torch.uint8)
        problem = self.problem(room, scratch, o)
        integers = flatten(problem._replace(initial=initial, final=final, pool=pool))
        launched = Launched(
            self.launcher(kernel),
            room,
            scratch,
            integers[: kernel.width],
            (self.output_scale, float(self.constant)),
        )
        launched.launch(scratch, list(map(int, launched.integers)), *launched.numbers)
        return launched

    def sliced(self, rows: slice, whole_size: int = 0) -> "ChunkedCall[R]":
        """The call on some rows of the `[V, K]` state."""
        v, rule = self.inputs["v"][..., rows], cast(Any, self.rule)
        shape = replace(rule.shape, value_size=v.shape[3], whole_size=whole_size)
        return replace(
            self,
            rule=replace(rule, shape=shape),
            inputs=self.inputs | {"v": v},
            initial_state=self.state_rows(self.initial_state, rows),
        )

    def state_rows(self, states: torch.Tensor | None, rows: slice) -> torch.Tensor | None:
        return None if states is None else states[:, :, rows] if self.state_v_first else states[..., rows]

    def _kept_states(self) -> tuple[torch.Tensor, Pool]:
        """Room for them, `[B, runs, HV, ...]`, which for packed sequences needs the lengths on the host."""
        v, (keys, values) = self.inputs["v"], (self.rule.shape.key_size, self.rule.shape.value_size)
        batch, length, heads, _ = v.shape

        def runs(bounds: torch.Tensor) -> torch.Tensor:
            return -(-bounds.long().clamp(0, length).cummax(0).values.diff() // self.kept_interval)

        if self.cu_seqlens is None:
            count = -(-length // self.kept_interval)
            firsts = torch.arange(batch, device=v.device) * count
        else:
            each = runs(self.cu_seqlens)
            count = (
                length
                if v.is_meta
                else int((each if self.host_bounds is None else runs(self.host_bounds)).sum())
            )
            firsts = each.cumsum(0) - each
        sizes = (values, keys) if self.state_v_first else (keys, values)
        dtype = v.dtype if v.dtype == torch.bfloat16 else torch.float32
        kept = v.new_empty((batch, count, heads, *sizes), dtype=dtype)
        states = states_of(kept.flatten(0, 1), self.state_v_first)
        return kept, Pool(
            slots=batch * count, kept=states, kept_indices=table_of(firsts), interval=self.kept_interval
        )

    def new_states(self) -> torch.Tensor:
        return new_states(self.inputs["q"], self.inputs["v"], self.cu_seqlens, self.state_v_first)

    def room(self, directions: int = 1, has_spares: bool = False) -> Room:
        """For a launch that shares the card among that many recurrences."""
        v = self.inputs["v"]
        (batch, length, heads, _), streams = v.shape, self.sequences * v.shape[2]
        blocks = 2 * min(max(card_of(v).processors // (2 * directions), 1), plan.THREADS // 2 - 1)
        # Packed sequences may all be empty but one.
        may_cut = not self.batch_invariant and length > plan.UNCUT_CHUNKS * CHUNK and batch * heads < blocks
        summaries = min(2 * blocks, batch * heads * (length // (4 * CHUNK))) if may_cut else 0
        blocks = min(blocks, 2 * (streams + summaries))
        chains = min(blocks, streams) if may_cut else 0
        workspace = Workspace(self.rule, 0, blocks, summaries, has_spares).initial(chains)
        return Room(blocks, summaries, plan.plan_bytes(self.sequences), workspace)

    def problem(self, room: Room, scratch: torch.Tensor, o: torch.Tensor) -> Problem:
        """With no states."""
        _, length, heads, _ = o.shape
        integers: dict[str, Any] = {"g": Tokens(), "beta": Tokens(), **self.settings}
        integers |= {name: tokens_of(reachable(each)) for name, each in self.inputs.items()}
        for name, each in self.parameters.items():
            integers[name] = 0 if each is None else address_of(each.float().contiguous())
        return Problem(
            o=tokens_of(o),
            initial=States(),
            final=States(),
            sequences=self.sequences,
            length=length,
            heads=heads,
            group=heads // self.inputs["q"].shape[2],
            bounds=table_of(self.cu_seqlens),
            blocks=room.blocks,
            summaries=room.summaries,
            plan=address_of(scratch),
            workspace=address_of(scratch, room.tables),
            **integers,
        )

    def launcher(self, kernel: Any) -> Launch:
        return card_of(self.inputs["v"]).launcher(kernel, self.rule)


def _from_row(states: States, shape: Shape, row: int) -> States:
    offset = row * (2 if states.in_bf16 else 4) * (shape.key_size if states.v_first else 1)
    return states._replace(address=states.address and states.address + offset)


def reachable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_reachable(tensor) else copied(tensor)


def is_reachable(tensor: torch.Tensor) -> bool:
    """Whether the kernel can reach the channels of `tensor` 16 bytes at a time."""
    *outer, inner = tensor.stride()
    size = tensor.element_size()
    return tensor.stride(1) * size < 1 << 32 and (
        tensor.ndim == 3
        or (inner == 1 and not (tensor.data_ptr() // size | outer[0] | outer[1] | outer[2]) % (16 // size))
    )
