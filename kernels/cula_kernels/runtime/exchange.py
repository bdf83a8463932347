"""What the ranks of a context-parallel call say to each other.

First each sends all others a short, fixed description of its call, so that a disagreement is an error on every rank
and no message of the wrong size is ever sent. Then the summaries of a sequence's parts are composed by a parallel
scan. In round i, a part takes in what the part 2^i before it holds, so a sequence over n parts needs log2(n) rounds.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import distributed

from cula_core.errors import ArgumentError, CulaError
from cula_kernels.runtime.partition import LAYOUTS, CPContext, parts_of


class Summary(NamedTuple):
    """Some tokens take a state `[HV, K, V]` to `transition @ state + added`. A transition `[HV, 1, 1]` is a number."""

    added: torch.Tensor
    transition: torch.Tensor

    def after(self, earlier: "Summary") -> "Summary":
        """In float64, which neither torch's TF32 setting nor autocast rounds."""
        product, factor = (
            torch.mul if self.transition.shape[-1] == 1 else torch.matmul,
            self.transition.double(),
        )
        return Summary(
            product(factor, earlier.added.double()) + self.added, product(factor, earlier.transition.double())
        )


class Description(NamedTuple):
    """What all ranks must agree on."""

    function: str
    is_backward: bool
    tokens: int
    value_heads: int
    key_size: int
    value_size: int


class Link(NamedTuple):
    """A part, seen in the direction in which the state or its gradient flows."""

    rank: int
    receives: bool
    sends: bool
    is_one_sequence: bool


_AGREED = ("the function", "the pass", "the number of tokens", "HV", "K", "V", "the layout")
_FLAGS = 6
"""Three for each of a rank's parts."""


class Exchange:
    """One pass of one call. Making it starts sending the description, or None from a rank that refuses the call."""

    def __init__(self, name: str, context: CPContext, device: torch.device, own: Description | None) -> None:
        self.name, self.context, self.own, self.group = name, context, own, context.group
        self.device = sending_device(self.group, device)
        words = [-1] * len(_AGREED)
        if own is not None:
            words = [zlib.crc32(own.function.encode()), *own[1:], LAYOUTS.index(context.layout)]
        for part in (context.parts * 2)[:2]:
            words += (part.continues, part.goes_on, len(part.sequences) == 1)
        mine = torch.tensor(words, dtype=torch.int64, device=self.device)
        self.heard = list(mine.new_empty(self.group.size(), len(mine)))
        with self._failing_clearly():
            self.hearing = distributed.all_gather(self.heard, mine, self.group, async_op=True)

    def descriptions(self) -> list[list[int]]:
        with self._failing_clearly():
            self.hearing.wait()
            rows: list[list[int]] = torch.stack(self.heard).tolist()
        return rows

    def entry_states(
        self, summaries: list[Summary | None], blank: Callable[[], Summary]
    ) -> list[torch.Tensor | None]:
        """The state that flows into each of this rank's parts, given what flows out of each from a state of zeros."""
        links, own = self._links()
        held = {place: each for place, each in zip(own, summaries, strict=True) if each is not None}
        behind = [0]
        for link in links[1:]:
            behind.append(behind[-1] + 1 if link.receives and link.sends and link.is_one_sequence else 0)
        for step in (1 << i for i in range(max(behind).bit_length())):
            pairs = [(place - step, place) for place, count in enumerate(behind) if count >= step]
            arrived = self._shift(links, pairs, held, blank, 2)
            held |= {place: held[place].after(Summary(*each)) for place, each in arrived.items()}
        pairs = [(place, place + 1) for place, link in enumerate(links) if link.sends]
        arrived = self._shift(links, pairs, held, blank, 1)
        return [arrived[place][0] if place in arrived else None for place in own]

    def _links(self) -> tuple[list[Link], list[int]]:
        """All parts in the order of the flow, and the places of this rank's among them."""
        assert self.own is not None
        rows, ranks, layout = self.descriptions(), self.group.size(), self.context.layout
        if refusing := [rank for rank, row in enumerate(rows) if row[0] < 0]:
            raise ArgumentError(
                f"{self.name}: rank {refusing[0]} refused its arguments; its own error says why"
            )
        for index, what in enumerate(_AGREED):
            if others := [rank for rank, row in enumerate(rows) if row[index] != rows[0][index]]:
                values = f" ({rows[0][index]} and {rows[others[0]][index]})" if 2 <= index < 6 else ""
                raise ArgumentError(f"{self.name}: ranks 0 and {others[0]} disagree about {what}{values}")
        found = {
            part: Link(rank, *map(bool, row[-_FLAGS:][3 * i : 3 * i + 3]))
            for rank, row in enumerate(rows)
            for i, part in enumerate(parts_of(rank, ranks, layout))
        }
        links, own = [found[part] for part in sorted(found)], list(parts_of(self.group.rank(), ranks, layout))
        for before, link in zip([links[-1], *links], links, strict=False):
            if before.sends != link.receives or links[0].receives:
                raise ArgumentError(
                    f"{self.name}: ranks {before.rank} and {link.rank} disagree about cu_seqlens, or their contexts "
                    "were made for other ranks"
                )
        if self.own.is_backward:
            links = [each._replace(receives=each.sends, sends=each.receives) for each in reversed(links)]
            own = [len(links) - 1 - place for place in own]
        return links, own

    def _shift(
        self,
        links: list[Link],
        pairs: list[tuple[int, int]],
        held: dict[int, Summary],
        blank: Callable[[], Summary],
        fields: int,
    ) -> dict[int, list[torch.Tensor]]:
        """Send the first `fields` of the summary of each pair's first part to its second. Returns what comes here."""
        rank, arrived, messages = self.group.rank(), {}, []
        for source, target in pairs:
            sender, receiver = links[source].rank, links[target].rank
            if sender == receiver == rank:
                arrived[target] = list(held[source][:fields])
            elif rank in (sender, receiver):
                tensors = [
                    each.to(self.device, torch.float32)
                    for each in (held[source] if rank == sender else blank())[:fields]
                ]
                verb, peer = (distributed.isend, receiver) if rank == sender else (distributed.irecv, sender)
                peer = distributed.get_global_rank(self.group, peer)
                messages += [
                    distributed.P2POp(verb, each, peer, self.group, 2 * source + i)
                    for i, each in enumerate(tensors)
                ]
                if rank == receiver:
                    arrived[target] = tensors
        with self._failing_clearly():
            for request in distributed.batch_isend_irecv(messages) if messages else ():
                request.wait()
        home = blank().added.device if arrived else None
        return {place: [each.to(home) for each in tensors] for place, tensors in arrived.items()}

    @contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise CulaError(
                f"{self.name}: rank {self.group.rank()} lost the others. One has died, or did not make this call "
                f"within the process group's timeout: {error}"
            ) from error


def sending_device(group: distributed.ProcessGroup, device: torch.device) -> torch.device:
    """Where a message must lie. A group has a backend for each kind of device, and gloo sends only from the host."""
    backends = dict(each.split(":") for each in distributed.get_backend_config(group).split(","))
    return torch.device("cpu") if "cpu" in backends and backends.get("cuda", "gloo") == "gloo" else device
