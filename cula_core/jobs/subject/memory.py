"""The memory that a target hands to its kernels, in terms that are the same in every run.

An address differs from run to run, so each stretch of memory gets a number, in the order in which calls mention it.
"""

import ctypes
import hashlib
import re
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from cutlass import cute

MAX_BYTES = 1 << 30
"""The largest tensor whose contents are read."""

UNINITIALISED = 3
"""What `torch.empty` holds here. It is not 0 or 1, so that it is told from a tensor that was filled."""

_LOWEST_ADDRESS = 1 << 32
_MAX_TABLE_BYTES = 1 << 19


class UnknownError(Exception):
    """What a value holds cannot be told. The message says what the value is."""


class Stretch(NamedTuple):
    """`owner` keeps the memory from being used again. A `table` may hold addresses, as a tensor map does."""

    start: int
    size: int
    owner: Any
    table: bool = False


class Memory:
    """With `contents`, memory is described by what it holds too."""

    def __init__(self, contents: bool) -> None:
        self.contents = contents
        self._mentioned: dict[tuple[int, int], Stretch] = {}
        self._handed_out: dict[int, Stretch] = {}
        self._sources: dict[int, tuple[Any, Any]] = {}
        self._reading: set[int] = set()

    def describe(self, stretch: Stretch) -> str:
        start, size = key = stretch[:2]
        if not (start and size):
            return "no memory"
        self._mentioned.setdefault(key, stretch)
        number = list(self._mentioned).index(key)
        overlaps = [
            f"{start - other:+} bytes from buffer {index}"
            for index, (other, length) in enumerate(self._mentioned)
            if index < number and other < start + size and start < other + length
        ]
        holds = [f"holding {self._digest(stretch)}"] if self.contents else []
        return ", ".join([f"buffer {number}", *overlaps, *holds])

    def at(self, number: int) -> str | None:
        """What `number` points to, or None if it is no address."""
        for each in self._handed_out.values():
            if each.start <= number <= each.start + each.size:
                return f"byte {number - each.start} of {self.describe(each)}"
        if number >= _LOWEST_ADDRESS and _is_readable(number, 1):
            raise UnknownError("an address of memory that is not a tensor's")
        return None

    def source_of(self, tensor: Any) -> Any:
        """What `from_dlpack` made `tensor` of, or None if it did not make it."""
        return self._sources.get(id(tensor), (None, None))[1]

    def hand_out(self, stretch: Stretch) -> None:
        """From now on a number within `stretch` is taken for an address."""
        self._handed_out[stretch.start] = stretch

    @contextmanager
    def watching_cutedsl(self) -> Iterator[None]:
        make = cute.runtime._Tensor.__init__

        def noting(made: Any, tensor: Any, *args: Any, **kwargs: Any) -> None:
            make(made, tensor, *args, **kwargs)
            self._sources[id(made)] = made, tensor
            if hasattr(tensor, "data_ptr"):
                tensor.data_ptr()  # the target may ask `made` for the address

        with patch.object(cute.runtime._Tensor, "__init__", noting):
            yield

    @contextmanager
    def watching_torch(self) -> Iterator[None]:
        """Note whose addresses are taken. With `contents`, also make each run's tensors hold the same."""
        torch = sys.modules["torch"]
        data_ptr = torch.Tensor.data_ptr

        def noting(tensor: Any) -> int:
            if address := int(data_ptr(tensor)):
                storage = tensor.untyped_storage()
                self.hand_out(Stretch(storage.data_ptr(), storage.nbytes(), storage, is_table(tensor.dtype)))
            return address

        with ExitStack() as stack:
            stack.enter_context(patch.object(torch.Tensor, "data_ptr", noting))
            if self.contents:
                torch.default_generator.manual_seed(0)
                factories = (torch, ("empty", "empty_like", "empty_strided"))
                for owner, names in (factories, (torch.Tensor, ("new_empty", "new_empty_strided"))):
                    for name in names:
                        stack.enter_context(patch.object(owner, name, _filling(getattr(owner, name))))
            yield

    def _digest(self, stretch: Stretch) -> str:
        start, size = stretch[:2]
        if size > MAX_BYTES:
            raise UnknownError(f"a tensor of more than {MAX_BYTES >> 30} GiB, which is not read")
        if not _is_readable(start, size):
            raise UnknownError("a tensor that is not in the CPU's memory")
        data: Any = (ctypes.c_char * size).from_address(start)
        if stretch.table and size <= _MAX_TABLE_BYTES:
            data = self._table(start, size)
        return hashlib.sha256(data).hexdigest()[:16]

    def _table(self, start: int, size: int) -> bytes:
        if start in self._reading:  # it points to itself
            return b""
        self._reading.add(start)
        try:
            numbers = list((ctypes.c_uint64 * (size // 8)).from_address(start))
            edges = _readable_edges()
            places = {each: self.at(each) for each in dict.fromkeys(numbers) if bisect_right(edges, each) % 2}
            rest = ctypes.string_at(start + size // 8 * 8, size % 8)
            return repr([places.get(each) or each for each in numbers]).encode() + rest
        finally:
            self._reading.remove(start)


def is_table(dtype: Any) -> bool:
    return str(dtype).endswith(("int64", "uint8"))


def _filling(allocate: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(allocate)
    def filled(*args: Any, **kwargs: Any) -> Any:
        tensor = allocate(*args, **kwargs)
        if type(tensor) is sys.modules["torch"].Tensor and not (tensor.is_meta or tensor.is_sparse):
            if (storage := tensor.untyped_storage()).nbytes() <= MAX_BYTES:
                storage.fill_(UNINITIALISED)
                with suppress(RuntimeError):  # some types cannot be filled, and keep those bytes
                    tensor.data.fill_(UNINITIALISED)
        return tensor

    return filled


def _is_readable(start: int, size: int) -> bool:
    """Whether this process has all of that memory."""
    edges = _readable_edges()
    index = bisect_right(edges, start)
    return index % 2 == 1 and start + size <= edges[index]


def _readable_edges() -> list[int]:
    """The starts and ends of this process's readable memory, in order."""
    edges: list[int] = []
    for extent in re.finditer(rb"^(\w+)-(\w+) r", Path("/proc/self/maps").read_bytes(), re.MULTILINE):
        low, high = int(extent[1], 16), int(extent[2], 16)
        if edges and edges[-1] == low:
            edges[-1] = high
        else:
            edges += [low, high]
    return edges
