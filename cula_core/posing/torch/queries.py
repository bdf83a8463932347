"""`torch.cuda`: the card's properties, and streams on which every launch ends before it returns."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch
from uuid import UUID

import torch

from cula_core.posing import graphs
from cula_core.posing.card import MEMORY, PROPERTIES, posed
from cula_core.posing.driver import HANDLE
from cula_core.posing.patches import Patches
from cula_core.posing.torch.devices import POSED, torch_asks


class _Finished:
    """A stream or an event."""

    cuda_stream, cuda_event, device = 0, HANDLE, POSED

    def wait(self, *_: Any, **__: Any) -> None:
        pass

    record = synchronize = wait_event = wait_stream = wait

    def record_event(self, event: Any = None) -> Any:
        return event or self

    def query(self) -> bool:
        return True

    def elapsed_time(self, _end: Any) -> float:
        return math.nan


_STREAM = _Finished()
_ANSWERS: dict[str, Callable[[], Any]] = {
    "is_available": lambda: True,
    "is_bf16_supported": lambda: True,
    "is_current_stream_capturing": lambda: bool(graphs.capturing),
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "current_stream": lambda: _STREAM,
    "default_stream": lambda: _STREAM,
    "get_device_properties": lambda: _properties(),
    "get_device_capability": lambda: posed[-1].capability,
    "get_device_name": lambda: posed[-1].name,
    "mem_get_info": lambda: (MEMORY, MEMORY),
    "stream": nullcontext,
    **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), lambda: None),
    **dict.fromkeys(("init", "synchronize", "set_device", "set_stream"), lambda: None),
}


def pose(patches: Patches) -> None:
    for name, answer in _ANSWERS.items():
        patches.replace(torch.cuda, name, _outside_torch(answer, getattr(torch.cuda, name)))
    for kind in (torch.cuda.ExternalStream, torch.cuda.Stream, torch.cuda.Event):
        patches.replace(kind, "__new__", lambda *_, **__: _Finished())
    for name in ("__init__", "__enter__", "__exit__"):
        patches.replace(torch.cuda.device, name, lambda *_, **__: None)
    patches.wrap(torch.profiler.profile, "__init__", _profiling_the_cpu)
    patches.replace(torch.Tensor, "record_stream", lambda *_: None)
    patches.enter_context(patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, create=True))


def _properties() -> SimpleNamespace:
    attributes = posed[-1].attributes
    numbers = {field: attributes[name] for name, field, _ in PROPERTIES}
    numbers |= {name.lower(): attributes[name] for name in ("CLOCK_RATE", "MEMORY_CLOCK_RATE")}
    names = {"name": posed[-1].name, "gcnArchName": posed[-1].name, "uuid": UUID(int=0)}
    return SimpleNamespace(total_memory=MEMORY, **names, **numbers)


def _outside_torch(answer: Callable[[], Any], real: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(real, updated=())
    def query(*args: Any, **kwargs: Any) -> Any:
        return answer() if posed and not torch_asks() else real(*args, **kwargs)

    return query


def _profiling_the_cpu(start: Callable[..., None]) -> Callable[..., None]:
    """torch refuses to profile only a card that it does not have."""
    return lambda self, **options: start(
        self, **options | {"activities": [torch.profiler.ProfilerActivity.CPU]}
    )
