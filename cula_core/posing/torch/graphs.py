"""`torch.cuda.CUDAGraph`, for launches and the driver's copies. torch's operators would run on the CPU at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cula_core.errors import NotModelledError
from cula_core.posing import graphs
from cula_core.posing.patches import Patches


def pose(patches: Patches) -> None:
    patches.replace(torch.cuda, "CUDAGraph", _Graph)
    patches.replace(torch.cuda, "graph", _capturing)
    patches.replace(torch.cuda, "graph_pool_handle", lambda: (0, 0))


class _OnlyViews(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or (func.namespace == "aten" and "empty" in func.name())):
            raise NotModelledError(
                f"The simulator does not model torch's operators in CUDA graphs, and {func} is one. "
                "Launch directly, or run this on a GPU."
            )
        return func(*args, **kwargs or {})


class _Graph:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._work: list[graphs.Work] = []
        self._guard = _OnlyViews()

    def capture_begin(self, *_: Any, **__: Any) -> None:
        graphs.capturing.append(self._work)
        self._guard.__enter__()

    def capture_end(self) -> None:
        self._guard.__exit__(None, None, None)
        graphs.capturing.pop()

    def replay(self) -> None:
        for work in self._work:
            graphs.enqueue(work)

    def reset(self) -> None:
        self._work.clear()

    def pool(self) -> tuple[int, int]:
        return 0, 0


@contextmanager
def _capturing(cuda_graph: _Graph, *_: Any, **__: Any) -> Iterator[None]:
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()
