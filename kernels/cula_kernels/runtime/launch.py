"""The card that a call's tensors are on, the compiled kernels for it, and the tensors that a call returns."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from cutlass.cute.runtime import make_fake_stream

import cula_core
from cula_core.plugin import targets
from cula_kernels.device.jit import JitFunction

Launch = Callable[..., None]
"""A compiled jit function. It runs on its tensors' device, on torch's current stream there."""

Tensors = dict[str, torch.Tensor]
"""A call's tensors by their roles, which but for a few are the names of the arguments."""

Convert = Callable[[torch.Tensor], torch.Tensor]

OutputAndState = tuple[torch.Tensor, torch.Tensor | None]
"""The output, and the final state if it was asked for."""


@cula_core.cached
def compiled(kernel: Callable[..., JitFunction], *settings: Hashable) -> tuple[object, ...]:
    """The `Launch` of `kernel(*settings)`."""
    function = kernel(*settings)
    return function, *function.fake_arguments(), make_fake_stream(use_tvm_ffi_env_stream=True)


class Card(NamedTuple):
    arch: str
    processors: int
    """0 for the card that `precompile` stands in for."""

    def launcher(self, kernel: Callable[..., JitFunction], *settings: Any) -> Launch:
        if not self.processors:
            compiled.precompile(kernel, *settings, arch=self.arch)
            return lambda *_: None
        launch: Launch = compiled(kernel, *settings, arch=self.arch)
        # CuTeDSL puts Python around a TVM-FFI function that it has just compiled, to take keywords.
        unwrap = getattr(launch, "__tvm_ffi_object__", None)
        return launch if unwrap is None else unwrap()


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


def card_of(tensor: torch.Tensor) -> Card | None:
    """None for a tensor that is neither on a GPU nor being precompiled for."""
    if not tensor.is_cuda:
        return _absent.get() if tensor.is_meta else None
    properties = torch.cuda.get_device_properties(tensor.get_device())
    return Card(cula_core.arch_of(properties.major, properties.minor), properties.multi_processor_count)


def copied(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous copy, which is aligned too."""
    return tensor.clone(memory_format=torch.contiguous_format)


def new_output(v: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor like `v`. torch parses a keyword slowly, so it is given only where it matters."""
    if v.is_contiguous():
        return torch.empty_like(v)
    return torch.empty_like(v, memory_format=torch.contiguous_format)


def states_shape(tensors: Tensors, v_first: bool) -> tuple[int, int, int, int]:
    """Of a state for each sequence."""
    (batch, _, heads, values), keys, bounds = (
        tensors["v"].shape,
        tensors["q"].shape[3],
        tensors.get("cu_seqlens"),
    )
    sequences = batch if bounds is None else bounds.shape[0] - 1
    return (sequences, heads, values, keys) if v_first else (sequences, heads, keys, values)
