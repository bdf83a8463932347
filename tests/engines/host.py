"""What an engine's process needs around it: a card or a stand-in for one, and a view of which kernels ran."""

import importlib.abc
import importlib.machinery
import logging
import os
import sys
import types
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from unittest import mock

import torch

import cula_core

IS_SIMULATED = "TRITON_INTERPRET" in os.environ
DEVICE = "cpu" if IS_SIMULATED else "cuda"
DTYPE = torch.float16 if IS_SIMULATED else torch.bfloat16
"""Triton's interpreter has no arithmetic in bf16."""


def on_card(arch="sm_90a"):
    return cula_core.simulate(arch, processors=4) if IS_SIMULATED else nullcontext()


@contextmanager
def our_calls():
    """Gives the names of our functions that have run in the block."""
    from cula_kernels.runtime.entry import Entry

    names, run = set(), Entry.run

    def noting(entry, values):
        returned = run(entry, values)
        names.add(entry.name)
        return returned

    with mock.patch.object(Entry, "run", noting):
        yield names


@contextmanager
def log_of(engine):
    """Gives the plugin's lines in the block, each after its level, as if it had said nothing before."""
    from cula_kernels.integrations.engine import _log_once

    _log_once.cache_clear()
    lines, logger = [], logging.getLogger(f"{engine}.cula")
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
    with mock.patch.multiple(logger, handlers=[handler], propagate=False):
        logger.setLevel(logging.INFO)
        yield lines


def distance(a, b):
    """Relative to `b`. Anything that is not finite in it has to be the same in `a`."""
    a, b = a.double().cpu(), b.double().cpu()
    if not torch.equal(a.isfinite(), known := b.isfinite()):
        return float("inf")
    error = (a - b)[known].norm()
    return float(error and error / b[known].norm())


def replayed(run, caches):
    """The result of `run`. On a card that is one replay of a graph, whose capture leaves `caches` as they were."""
    if IS_SIMULATED:
        return run()
    before, graph = [each.clone() for each in caches], torch.cuda.CUDAGraph()
    run()
    with torch.cuda.graph(graph):
        result = run()
    for cache, kept in zip(caches, before, strict=True):
        cache.copy_(kept)
    graph.replay()
    return result


class _Hollow(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in self.packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def anything(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.MagicMock(name=f"{module.__name__}.{name}")

        vars(module).update(__getattr__=anything, __version__="0")


def hollow_out(*packages):
    """Let compiled packages that are missing be imported. The layers never call them."""
    from transformers.utils import import_utils

    (
        import_utils.is_torchvision_available(),
        import_utils.is_torchvision_v2_available(),
    )  # it remembers the truth
    sys.meta_path.append(_Hollow({name for name in packages if not find_spec(name)}))


def mend_the_interpreter(*packages):
    """Triton's interpreter takes less than its compiler does. The kernels in `packages` need the difference."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import autotuner, interpreter

    class Counter(int):
        def to(self, dtype):
            return tl.full([], int(self), dtype)

    def patch(owner, name):
        def install(replacement):
            original = getattr(owner, name)
            setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

        return install

    def as_mask(handle):
        return interpreter.TensorHandle(handle.data.astype(bool), tl.int1)

    def late(name):
        return lambda *args, **kwargs: getattr(tl, name)(*args, **kwargs)

    @patch(interpreter.InterpreterBuilder, "create_masked_load")
    def _(load, builder, pointers, mask, *rest):
        return load(builder, pointers, as_mask(mask), *rest)

    @patch(interpreter.InterpreterBuilder, "create_masked_store")
    def _(store, builder, pointers, values, mask, *rest):
        return store(builder, pointers, values, as_mask(mask), *rest)

    @patch(interpreter.InterpreterBuilder, "create_dot")
    def _(dot, builder, a, b, *rest):
        if a.dtype.scalar == tl.bfloat16:  # which it would multiply as integers
            a, b = (
                interpreter.TensorHandle((x.data.astype("u4") << 16).view("f4"), tl.float32) for x in (a, b)
            )
        return dot(builder, a, b, *rest)

    @patch(autotuner.Autotuner, "run")
    def _(run, tuner, /, *args, **kwargs):
        del tuner.configs[1:]
        return run(tuner, *args, **kwargs)

    @patch(interpreter.GridExecutor, "__call__")
    def _(launch, executor, /, *args, **kwargs):
        # The interpreter swaps the members of `tl`, and so misses a name that was bound to one at import.
        for names in [vars(module) for name, module in sys.modules.items() if name.startswith(packages)]:
            for name, each in names.items():
                if isinstance(each, types.FunctionType) and getattr(each, "__triton_builtin__", False):
                    names[name] = late(each.__name__) if hasattr(tl, each.__name__) else each
        if callable(grid := executor.grid):
            executor.grid = lambda arguments: grid(dict(arguments))
        with mock.patch.dict(executor.fn.__globals__, range=lambda *bounds: map(Counter, range(*bounds))):
            return launch(executor, *args, **kwargs)

    libdevice.exp = late("exp")


def posing_for_triton():
    """For an engine's function that refuses tensors which are not on a GPU."""
    return mock.patch.object(torch.Tensor, "is_cuda", True) if IS_SIMULATED else nullcontext()
