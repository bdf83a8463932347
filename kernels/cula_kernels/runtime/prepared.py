"""A call that has been prepared, and how another is found to be like it and filled in."""

from collections.abc import Callable, Sequence
from math import gcd
from operator import itemgetter
from typing import Any, Final, NoReturn, Protocol

import torch
from torch._C._dynamo.guards import TensorGuards

from cula_core.errors import ArgumentError
from cula_kernels.runtime.arguments import Arguments
from cula_kernels.runtime.launch import Tensors
from cula_kernels.runtime.memory import extent_of, is_freed, overlaps_itself, share_memory

InOrder = tuple[torch.Tensor, ...]
"""A call's tensors, in the order of `Arguments.tensors`."""
Run = Callable[[InOrder], Any]
"""Allocates a call's results, launches its kernels, and returns what its function does."""
Pattern = list[int | None]
"""Sizes or strides, with None for one that may change."""

address_of: Final = torch.Tensor.data_ptr
_POOLS: Final = ("state", "conv_state", "journal", "checkpoint_states", "token_states")
_WIDEST: Final = 8
"""The most elements that a kernel moves at once."""
_MOST_ADDRESSES: Final = 256
_LOWEST_ADDRESS: Final = 1 << 36
"""A tensor whose storage has been freed has its offset for an address. Few that have memory lie so low."""


class KernelCall(Protocol):
    """All that is known of a call without its lengths, its batch size and its addresses. It holds no tensor."""

    def fill(self, tensors: Tensors) -> Run:
        """For any tensors with the shapes and strides of these."""


class Filled:
    """A prepared call at one set of sizes."""

    __slots__ = ("addresses", "extents", "matches", "run")

    def __init__(self, run: Run, tensors: InOrder, extents: Sequence[int]) -> None:
        self.run, self.extents = run, extents
        self.matches = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self.addresses: set[tuple[int, ...]] = set()
        """Those that have been found to be aligned as they were, and not to overlap."""


class PreparedCall:
    """A `KernelCall`, and what the tensors of another must have in common with those that it was prepared for.

    That is all but their addresses, their free sizes and the strides that follow those. torch's compiler has a guard
    that compares tensors in C, in a quarter of Python's time. It sees their classes and dispatch keys too.
    """

    def __init__(self, arguments: Arguments, call: KernelCall) -> None:
        self.function, self.call, self.roles = arguments.function, call, tuple(arguments.tensors)
        self.writes = sum(role in arguments.written for role in self.roles)
        """How many of the tensors, from the first on, the call changes in place."""
        self._names = [arguments.names[role] for role in self.roles]
        self.places = [list(arguments.given).index(name) for name in self._names]
        """Of the tensors among the arguments."""
        self.pick = itemgetter(*self.places)
        self._limits = arguments.free
        self._free_sizes: list[tuple[int, int, str, int]] = []
        """A tensor, one of its axes, the size that this follows, and by how much it is longer."""
        self._free_strides: list[tuple[int, int, int]] = []
        """A tensor that is read in vectors, one of its axes, and how many elements divide that stride."""
        self._masks: list[int] = []
        """The bits of each address that decide how it is read."""
        tensors = tuple(arguments.tensors.values())
        self.wants_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        sizes, strides = zip(*(self._add(arguments, role) for role in self.roles), strict=True)
        self.matches = TensorGuards(
            *tensors, dynamic_dims_sizes=[*sizes], dynamic_dims_strides=[*strides]
        ).check
        self._alignments = self._alignments_of(tuple(map(address_of, tensors)))
        self.latest = self._filled(tensors)
        """A model's layers repeat one another's sizes, so only the first fills them in."""

    def admit(self, tensors: InOrder) -> "Admitted | None":
        """For tensors that match. None if they need other kernels or are wrong, which preparing would find."""
        filled, addresses = self.latest, tuple(map(address_of, tensors))
        if self._alignments_of(addresses) != self._alignments:
            return None
        if not filled.matches(*tensors):
            if not self._fits(tensors):
                return None
            filled = self.latest = self._filled(tensors)
        if min(addresses) < _LOWEST_ADDRESS:
            self._refuse_freed(tensors)
        if self.writes and (spoilt := self._overwritten(tensors, addresses, filled.extents)):
            raise Overwritten([self.places[index] for index in spoilt])
        if len(filled.addresses) >= _MOST_ADDRESSES:
            filled.addresses.clear()
        filled.addresses.add(addresses)
        return self, filled.run, tensors

    def _add(self, arguments: Arguments, role: str) -> tuple[Pattern, Pattern]:
        """Note what is free in the next tensor. Returns the sizes and the strides that must stay."""
        index, tensor = len(self._masks), arguments.tensors[role]
        sizes, strides, free = list(tensor.shape), list(tensor.stride()), []
        for axis, name in enumerate(arguments.axes.get(role, ())):
            size, more = arguments.linked.get(name, (name, 0))
            if size in arguments.free:
                self._free_sizes.append((index, axis, size, more))
                free.append(axis)
        in_vectors = tensor.ndim == 4 or role in arguments.in_vectors or not free
        self._masks.append(15 if in_vectors else 0)
        steps: Pattern = list(strides)
        for axis, stride in enumerate(strides):
            # It follows the length of a later axis, or of an earlier one that lies within it in memory.
            if any(other > axis or 0 < strides[other] < stride for other in free if other > 0):
                steps[axis] = None
                if in_vectors and strides[-1] == 1:
                    self._free_strides.append((index, axis, gcd(stride, _WIDEST)))
        # The stride of a lone element may have been ignored, and would count beside a second.
        lone = [axis for axis in free if in_vectors and sizes[axis] == 1 and strides[axis] % _WIDEST]
        return [None if axis in free and axis not in lone else size for axis, size in enumerate(sizes)], steps

    def _alignments_of(self, addresses: tuple[int, ...]) -> list[int] | None:
        """None if all are whole."""
        if gcd(16, *addresses) == 16:
            return None
        found = [address & mask for address, mask in zip(addresses, self._masks, strict=True)]
        return found if any(found) else None

    def _fits(self, tensors: InOrder) -> bool:
        """Whether the free sizes agree and keep their limits, and the free strides are as aligned as they were."""
        shapes = [each.shape for each in tensors]
        found: dict[str, int] = {}
        for index, axis, name, more in self._free_sizes:
            size = shapes[index][axis] - more
            if name in found:
                if found[name] != size:
                    return False
            elif size in self._limits[name]:
                found[name] = size
            else:
                return False
        for index, axis, multiple in self._free_strides:
            if gcd(tensors[index].stride()[axis], _WIDEST) != multiple:
                return False
        return True

    def _filled(self, tensors: InOrder) -> Filled:
        for index in range(self.writes):
            if overlaps_itself(tensors[index]):
                self._refuse(index, "is expanded, so its entries share memory; pass one that can be written")
        run = self.call.fill(dict(zip(self.roles, tensors)))  # noqa: B905 (`strict` is slow)
        return Filled(run, tensors, list(map(extent_of, tensors)) if self.writes else ())

    def _overwritten(self, tensors: InOrder, addresses: Sequence[int], extents: Sequence[int]) -> list[int]:
        """The inputs that a result would overwrite. A pool may overlap nothing, and no result another."""
        found = []
        for written in range(0 if tensors[0].is_meta else self.writes):
            start = addresses[written]
            stop = start + extents[written]
            for other in range(written + 1, len(tensors)):
                is_near = start - extents[other] < addresses[other] < stop
                if is_near and share_memory(tensors[written], tensors[other]):
                    if other < self.writes or self.roles[written] in _POOLS or self.roles[other] in _POOLS:
                        self._refuse(written, f"overlaps {self._names[other]}; give it memory of its own")
                    found.append(other)
        return found

    def _refuse_freed(self, tensors: InOrder) -> None:
        for index, tensor in enumerate(tensors):
            if is_freed(tensor):
                self._refuse(index, "has had its storage freed; gather or allocate it before the call")

    def _refuse(self, index: int, reason: str) -> NoReturn:
        raise ArgumentError(f"{self.function}: {self._names[index]} {reason}")


Admitted = tuple[PreparedCall, Run, InOrder]
"""A call that is ready: what it is like, what runs it, and the tensors to give that."""


class Overwritten(Exception):
    """The arguments in these places must be copied, or the call would write over them as it reads them."""

    def __init__(self, places: list[int]) -> None:
        self.places = places
