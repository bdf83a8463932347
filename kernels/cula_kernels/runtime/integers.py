"""The integers that a chunked kernel takes: the fields of a `Problem`, flattened, with addresses and strides."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

import torch

from cula_kernels.chunked.backward import BackwardProblem
from cula_kernels.chunked.problem import NO_PROBLEM, States, Table, Tokens, flatten
from cula_kernels.runtime.launch import Convert, Tensors, copied


def _places_of(fields: Any, prefix: str = "", place: int = 0) -> dict[str, int]:
    places = {}
    for name, field in zip(fields._fields, fields, strict=True):
        places[prefix + name] = place
        if isinstance(field, tuple):
            places |= _places_of(field, f"{prefix}{name}.", place)
        place += len(flatten([field]))
    return places


PLACES: Final = _places_of(NO_PROBLEM) | _places_of(BackwardProblem(), "backward.")
"""Where each field starts, by a name such as `pool.indices`. A backward problem begins with a forward one."""


class Integers:
    """Those of a prepared launch. `filled` adds what follows the sizes, and `complete` the addresses."""

    def __init__(self, blank: Sequence[int], settings: Mapping[str, int]) -> None:
        self.values = list(blank)
        for field, number in settings.items():
            self.values[PLACES[field]] = number
        self.addresses: list[tuple[int, str]] = []
        """Where each goes, and its tensor's role. It is added to the offset that is there."""
        self._conversions: list[tuple[str, Convert]] = []
        """The tensors that the kernel cannot reach as they are, and what makes one that it can."""
        self._strided: list[tuple[int, str, int]] = []
        """Where the strides of a tensor of tokens go, its role, and the bytes of an element."""
        self._dense: list[int] = []
        """The same place, for a contiguous one."""

    def refer(self, field: str, role: str, numbers: Sequence[int] = (0,)) -> None:
        """`field` is the address of the tensor with that role, or a tuple of `numbers` that begins with it."""
        place = PLACES[field]
        self.values[place : place + len(numbers)] = numbers
        self.addresses.append((place, role))

    def tokens(self, field: str, role: str, tensor: torch.Tensor, convert: Convert = copied) -> None:
        """The kernel reaches channels 16 bytes at a time, and steps from token to token in 32 bits."""
        size = tensor.element_size()
        batch, token, head, *channel = (size * each for each in tensor.stride())
        is_aligned = not channel or (
            channel == [size] and not (tensor.data_ptr() | batch | token | head) & 15
        )
        if is_aligned and token < 1 << 32:
            self.refer(field, role)
            self._strided.append((PLACES[f"{field}.batch"], role, size))
        else:
            self.converted_tokens(field, role, tensor.shape, size, convert)

    def converted_tokens(
        self, field: str, role: str, shape: Sequence[int], size: int, convert: Convert
    ) -> None:
        """The kernel gets what `convert` makes of the tensor, which is as `dense_tokens` says."""
        self._conversions.append((role, convert))
        self.dense_tokens(field, role, shape, size)

    def dense_tokens(self, field: str, role: str, shape: Sequence[int], size: int) -> None:
        """A contiguous tensor with `size` bytes an element."""
        head = size * shape[3] if len(shape) == 4 else size
        self.refer(field, role, Tokens(token=head * shape[2], head=head))
        self._dense.append(PLACES[f"{field}.batch"])

    def states(self, fields: Sequence[str], role: str, tensor: torch.Tensor, v_first: bool) -> None:
        """The kernel needs each state contiguous and aligned, as it stands or transposed."""
        size, (sequence, head, row, column), shape = tensor.element_size(), tensor.stride(), tensor.shape
        is_aligned = not (tensor.data_ptr() | sequence * size | head * size) & 15
        if is_aligned and (row, column) in ((1, shape[2]), (shape[3], 1)):
            states = States(0, sequence * size, head * size, int(v_first != (row == 1)), int(size == 2))
        else:
            self._conversions.append((role, copied))
            states = dense_states(shape, v_first, size)
        for field in fields:
            self.refer(field, role, states)

    def table(self, field: str, role: str, tensor: torch.Tensor) -> None:
        size, strides = tensor.element_size(), (*tensor.stride(), 0)
        self.refer(field, role, Table(0, strides[0] * size, strides[1] * size, size))

    def parameter(self, role: str, tensor: torch.Tensor) -> None:
        if tensor.dtype != torch.float32 or not tensor.is_contiguous():
            self._conversions.append((role, _contiguous_single))
        self.refer(role, role)

    def filled(self, tensors: Tensors, numbers: Mapping[str, int]) -> list[int]:
        """With the strides of these tensors, and these fields, of which `length` is one."""
        values = self.values.copy()
        for field, number in numbers.items():
            values[PLACES[field]] = number
        for place, role, size in self._strided:
            strides = tensors[role].stride()
            values[place : place + 3] = strides[0] * size, strides[1] * size, strides[2] * size
        for place in self._dense:
            values[place] = values[place + 1] * numbers["length"]
        return values

    def complete(self, filled: list[int], tensors: Tensors) -> list[int]:
        """For one launch. What had to be converted is replaced in `tensors`, which keeps it alive."""
        for role, convert in self._conversions:
            tensors[role] = convert(tensors[role])
        values = filled.copy()
        for place, role in self.addresses:
            values[place] += tensors[role].data_ptr()
        return values


def dense_states(shape: Sequence[int], v_first: bool, size: int = 4) -> States:
    head = size * shape[2] * shape[3]
    return States(0, head * shape[1], head, int(v_first), int(size == 2))


def _contiguous_single(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float().contiguous()
