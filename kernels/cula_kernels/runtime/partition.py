"""Which tokens of a packed batch each rank has, under context parallelism.

The tokens are cut into *parts* of equal length. With the `contiguous` layout, rank r has part r. With `zigzag`, there
are twice as many parts as ranks, and rank r has part r and then the r-th from the end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Final, NamedTuple

import torch
from torch import distributed

from cula_core.errors import ArgumentError

LAYOUTS: Final = ("contiguous", "zigzag")


class Part(NamedTuple):
    sequences: range
    """Its sequences, or what it has of them, counted within the rank."""
    continues: bool
    """Whether its first sequence began in an earlier part."""
    goes_on: bool
    """Whether its last sequence ends in a later part."""


def parts_of(rank: int, ranks: int, layout: str) -> tuple[int, ...]:
    """The numbers of a rank's parts, in the order in which it holds them."""
    return (rank,) if layout == "contiguous" else (rank, 2 * ranks - 1 - rank)


@dataclass(frozen=True, eq=False)
class CPContext:
    """One rank's share of a packed batch. `build_cp_context` makes it."""

    group: distributed.ProcessGroup
    layout: str
    bounds: tuple[int, ...]
    """Of this rank's sequences, within its own tokens."""
    parts: tuple[Part, ...]
    _on_devices: dict[torch.device, torch.Tensor] = field(default_factory=dict, repr=False)

    def shard(self, tensor: torch.Tensor, dim: int = 1) -> torch.Tensor:
        """This rank's tokens of a tensor that has the whole batch's along `dim`."""
        rank, ranks = self.group.rank(), self.group.size()
        if tensor.shape[dim] != (total := ranks * self.bounds[-1]):
            raise ArgumentError(
                f"shard: axis {dim} has {tensor.shape[dim]} tokens, but the batch has {total}"
            )
        parts = tensor.chunk(ranks * len(self.parts), dim)
        return torch.cat([parts[each] for each in parts_of(rank, ranks, self.layout)], dim)

    def cu_seqlens(self, device: torch.device) -> torch.Tensor:
        """`bounds` as a tensor."""
        if device not in self._on_devices:
            self._on_devices[device] = torch.tensor(self.bounds, device=device)
        return self._on_devices[device]


def build_cp_context(
    cu_seqlens: torch.Tensor | Sequence[int],
    group: distributed.ProcessGroup | None = None,
    *,
    layout: str = "contiguous",
) -> CPContext:
    """The `cp_context` of this rank, from the bounds of the whole batch's sequences. It communicates nothing.

    `group` defaults to all processes. The tokens must divide evenly among the ranks, or with `zigzag` among twice as
    many parts.
    """
    if not distributed.is_initialized():
        raise ArgumentError("build_cp_context: call torch.distributed.init_process_group first")
    if not isinstance(layout, str) or (layout := layout.strip().lower()) not in LAYOUTS:
        raise ArgumentError(f"build_cp_context: layout is {layout!r}, but must be 'contiguous' or 'zigzag'")
    group = distributed.group.WORLD if group is None else group
    if not isinstance(group, distributed.ProcessGroup):
        raise ArgumentError("build_cp_context: this process is not a member of group")
    given = torch.as_tensor(cu_seqlens)
    edges = given.tolist() if given.ndim == 1 and not given.is_floating_point() else []
    if len(edges) < 2 or edges[0] != 0 or any(a > b for a, b in pairwise(edges)):
        raise ArgumentError("build_cp_context: cu_seqlens must be integers that start at 0 and never fall")
    own = parts_of(group.rank(), group.size(), layout)
    length, left = divmod(edges[-1], count := group.size() * len(own))
    if left or not length:
        raise ArgumentError(
            f"build_cp_context: {edges[-1]} tokens do not divide into {count} equal parts; pad the batch"
        )
    bounds, parts, distinct = [0], [], sorted(set(edges))
    for start, stop in ((each * length, (each + 1) * length) for each in own):
        first, offset = len(bounds) - 1, bounds[-1] - start
        bounds += [each + offset for each in distinct if start < each < stop] + [stop + offset]
        parts.append(Part(range(first, len(bounds) - 1), start not in distinct, stop not in distinct))
    return CPContext(group, layout, tuple(bounds), tuple(parts))


def context_of(name: str, given: Any) -> CPContext:
    """`given` if it is one of ours, or what fla's `build_cp_context` says."""
    if isinstance(given, CPContext):
        return given
    if not isinstance(getattr(given, "group", None), distributed.ProcessGroup) or given.cu_seqlens is None:
        raise ArgumentError(
            f"{name}: cp_context must come from build_cp_context, ours or fla's, with a group"
        )
    if getattr(given, "pre_num_ranks_dev", None) is not None:
        raise ArgumentError(f"{name}: cp_context is made for graph replay, which only fla's kernels have")
    bounds = tuple((given.cu_seqlens if given.cu_seqlens_cpu is None else given.cu_seqlens_cpu).tolist())
    layout, sequences = getattr(given, "layout", "contiguous"), range(len(bounds) - 1)
    if layout == "contiguous":
        parts = [Part(sequences, not given.is_first_rank, not given.is_last_rank)]
    else:
        halves = sequences[: given.front_num_seqs], sequences[given.front_num_seqs :]
        ends = zip(halves, given.is_first_by_part, given.is_last_by_part, strict=True)
        parts = [Part(each, not first, not last) for each, first, last in ends]
    return CPContext(given.group, layout, bounds, tuple(parts), {given.cu_seqlens.device: given.cu_seqlens})
