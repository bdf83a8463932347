"""The card that a call's tensors are on, the compiled kernels for it, and the tensors that a call returns."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

import torch
from cutlass.cute.runtime import make_fake_stream

import cula_core
from cula_core.plugin import targets
from cula_kernels.device.jit import JitFunction

Launch = Callable[..., None]
"""A compiled jit function. It runs on its tensors' device, on torch's current stream there."""

OutputAndState = tuple[torch.Tensor, torch.Tensor | None]
"""The output, and the final state if it was asked for."""


@cula_core.cached
def compiled(kernel: Callable[..., JitFunction], *settings: Hashable) -> tuple[object, ...]:
    """The `Launch` of `kernel(*settings)`."""
    function = kernel(*settings)
    return function, *function.fake_arguments(), make_fake_stream(use_tvm_ffi_env_stream=True)


def without_keywords(launch: Launch) -> Launch:
    """The TVM-FFI function itself, where CuTeDSL has put Python around it to take keywords."""
    unwrap = getattr(launch, "__tvm_ffi_object__", None)
    return launch if unwrap is None else unwrap()


class Card(NamedTuple):
    arch: str
    processors: int
    """0 for the card that `precompile` stands in for."""

    @property
    def capability(self) -> tuple[int, int]:
        major, minor = divmod(int(self.arch.removeprefix("sm_").rstrip("af")), 10)
        return major, minor

    def launcher(self, kernel: Callable[..., JitFunction], *settings: Hashable) -> Launch:
        if not self.processors:
            compiled.precompile(kernel, *settings, arch=self.arch)
            return lambda *_: None
        launch: Launch = compiled(kernel, *settings, arch=self.arch)
        return launch


_absent: ContextVar[Card | None] = ContextVar("cula_absent_card", default=None)


@contextmanager
def precompile(arch: str) -> Iterator[None]:
    """In this block, a call on tensors of torch's `meta` device compiles its kernel for `arch` into the disk cache.

    It needs no GPU, launches nothing and returns `meta` tensors. A plain `sm_90` means `sm_90a`, which is what
    such a card will look for.
    """
    token = _absent.set(Card(cula_core.arch_of(*targets.capability(cula_core.current_arch(arch))), 0))
    try:
        yield
    finally:
        _absent.reset(token)


def is_precompiled(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_meta) and _absent.get() is not None


def card_of(tensor: torch.Tensor) -> Card:
    return (tensor.is_meta and _absent.get()) or card_at(tensor.get_device())


@cache
def card_at(index: int) -> Card:
    properties = torch.cuda.get_device_properties(index)
    return Card(cula_core.arch_of(properties.major, properties.minor), properties.multi_processor_count)


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous copy, which is aligned too."""
    return tensor.clone(memory_format=torch.contiguous_format)


def new_output(v: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor like `v`. torch parses a keyword slowly, so it is given only where it matters."""
    return (
        torch.empty_like(v)
        if v.is_contiguous()
        else torch.empty_like(v, memory_format=torch.contiguous_format)
    )


def new_states(
    q: torch.Tensor, v: torch.Tensor, cu_seqlens: torch.Tensor | None, v_first: bool
) -> torch.Tensor:
    sequences = v.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    sizes = (v.shape[3], q.shape[3]) if v_first else (q.shape[3], v.shape[3])
    return v.new_empty((sequences, v.shape[2], *sizes), dtype=torch.float32)


def new_drafts(q: torch.Tensor, v: torch.Tensor, batch: int, length: int) -> torch.Tensor:
    return v.new_empty((batch, length, v.shape[2], v.shape[3] + 2 * q.shape[3]), dtype=torch.float32)


def mark_written(*tensors: torch.Tensor | None) -> None:
    """Tell autograd of a launch that wrote these in place, as torch's own in-place functions do."""
    torch.autograd.graph.increment_version([each for each in tensors if each is not None])
