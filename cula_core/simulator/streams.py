"""Streams, events and benchmarks, where every launch ends before it returns and no time can be measured."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NoReturn
from unittest.mock import patch

import torch

from cula_core.simulator.errors import NotModelledError


class _Finished:
    """A stream or an event."""

    cuda_stream = 0

    def wait(self, *_: Any, **__: Any) -> None:
        pass

    record = synchronize = wait_event = wait_stream = wait

    def record_event(self, event: Any = None) -> Any:
        return event or self

    def query(self) -> bool:
        return True

    def elapsed_time(self, _end: Any) -> float:
        return math.nan


@contextmanager
def without_streams() -> Iterator[None]:
    with ExitStack() as stack:

        def replace(owner: Any, name: str, value: Any) -> None:
            stack.enter_context(patch.object(owner, name, value))

        for kind in (torch.cuda.Stream, torch.cuda.Event):
            replace(kind, "__new__", lambda *_, **__: _Finished())
        replace(torch.cuda.CUDAGraph, "__new__", _refuse_graph)
        replace(torch.cuda, "stream", lambda _: nullcontext())
        replace(torch.Tensor, "record_stream", lambda *_: None)
        for module in filter(find_spec, ("cutlass.cute.testing", "cutlass.testing")):
            if hasattr(import_module(module), "benchmark"):
                replace(import_module(module), "benchmark", _launch_once)
        yield


def _refuse_graph(*_: Any, **__: Any) -> NoReturn:
    raise NotModelledError("The simulator does not model CUDA graphs. Launch directly, or run this on a GPU.")


def _launch_once(
    callable: Callable[..., Any], *, kernel_arguments: Any = None, workspace_generator: Any = None, **_: Any
) -> float:
    arguments = workspace_generator() if workspace_generator else kernel_arguments
    callable(*arguments.args, **arguments.kwargs)
    return math.nan
