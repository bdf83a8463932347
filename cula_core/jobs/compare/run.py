"""Run one target under one policy, on the GPU if it is the target's and otherwise on the simulator."""

import ctypes
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from cula_core.binary.artifact import compile
from cula_core.binary.failure import describe
from cula_core.dispatch.scope import use
from cula_core.dsl.signature import is_constexpr
from cula_core.errors import CulaError
from cula_core.jobs.compare.measurement import Job
from cula_core.jobs.compare.values import Outcome, Tensor
from cula_core.jobs.subject.arguments import tensors_in
from cula_core.jobs.subject.load import find
from cula_core.jobs.subject.stage import empty_caches
from cula_core.simulator import ledger
from cula_core.simulator.session import simulate
from cula_core.spec import targets

_CONTRACT = (
    "--run needs a target that launches on tensors: one that returns the tensors that it computes, or "
    "(jit_function, *arguments) with arguments made from torch tensors."
)


def run(job: Job) -> Outcome:
    try:
        import torch
    except ImportError:
        return Outcome(error="--run needs torch. Install it, and for another build add `--with torch`.")
    subject = find(job.target, job.words, job.arch, job.tree)
    on_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() == targets.capability(
        subject.arch
    )
    device = torch.cuda.get_device_name() if on_gpu else "simulator"
    try:
        with ExitStack() as stack:
            notes = stack.enter_context(ledger.opened())
            if not on_gpu:
                stack.enter_context(simulate(subject.arch))
            stack.enter_context(empty_caches())
            stack.enter_context(use(job.policy))
            torch.manual_seed(0)
            tensors = _tensors_of(subject.load(), subject.arch, job.options)
            if faults := notes.faults():  # the target caught it, or met it in a thread
                return Outcome(device, error=describe(faults[0].error))
            return Outcome(device, [_plain(each) for each in tensors])
    except (Exception, SystemExit) as error:
        return Outcome(device, error=describe(error))


def _tensors_of(function: Any, arch: str, options: str) -> list[Any]:
    with _noting_exports() as exported:
        result = function()
    launches = isinstance(result, tuple | list) and result and callable(result[0])
    by_identity = {id(each): each for each in tensors_in((exported, result) if launches else result)}
    if not (tensors := list(by_identity.values())):
        raise CulaError(_CONTRACT)
    if launches:
        fn, *arguments = result
        annotations = [each.annotation for each in inspect.signature(fn).parameters.values()]
        constant = {index for index, each in enumerate(annotations) if is_constexpr(each)}
        artifact = compile(fn, *arguments, arch=arch, options=options)
        artifact(*(each for index, each in enumerate(arguments) if index not in constant))
    return tensors


@contextmanager
def _noting_exports() -> Iterator[list[Any]]:
    """Gives the tensors whose memory is handed out in this block."""
    import torch

    exported: list[Any] = []

    def noting(method: Any) -> Any:
        def export(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            exported.append(tensor)
            return method(tensor, *args, **kwargs)

        return export

    with patch.multiple(
        torch.Tensor, **{name: noting(getattr(torch.Tensor, name)) for name in ("data_ptr", "__dlpack__")}
    ):
        yield exported


def _plain(tensor: Any) -> Tensor:
    """Floats of under 16 bits count as their bytes."""
    import torch

    flat = tensor.detach().cpu().flatten().contiguous()
    raw, rounds = flat.view(torch.uint8), flat.is_floating_point() and flat.element_size() > 1
    numbers = (flat if flat.element_size() > 1 else raw).double()
    name = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    bits, doubles = (ctypes.string_at(each.data_ptr(), each.nbytes) for each in (raw, numbers))
    return Tensor.of(name, bits, doubles, torch.finfo(flat.dtype).eps if rounds else 0)
