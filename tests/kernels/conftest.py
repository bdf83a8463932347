import gc
from dataclasses import replace
from types import SimpleNamespace

import pytest
from filelock import FileLock

import cula_core


@pytest.fixture
def unprepared(monkeypatch):
    """The test starts with no call prepared, and leaves none that it prepares. Gives those."""
    from cula_kernels.runtime import entry

    monkeypatch.setattr(entry, "prepared_calls", calls := {})
    return calls


@pytest.fixture
def compiles(monkeypatch, unprepared):
    """The kernels that are compiled during the test, starting with none in memory."""
    from cula_core.binary import cache
    from cula_kernels.runtime import launch

    kernels, compile = [], cache.compile

    def recording(kernel, *arguments, **settings):
        kernels.append(kernel)
        return compile(kernel, *arguments, **settings)

    monkeypatch.setattr(launch, "compiled", cula_core.cached(launch.compiled.__wrapped__))
    monkeypatch.setattr(cache, "compile", recording)
    return kernels


@pytest.fixture
def launches(monkeypatch, unprepared):
    """The class and the settings of each kernel that is looked up during the test. A prepared call does so once."""
    from cula_kernels.runtime.launch import Card

    keys, launcher = [], Card.launcher
    monkeypatch.setattr(Card, "launcher", lambda card, *key: keys.append(key) or launcher(card, *key))
    return keys


@pytest.fixture
def card(monkeypatch, unprepared):
    """Chunked calls plan for `card.processors` multiprocessors. `card.plans()` reads the plans since it last did."""
    import torch

    from cula_kernels.chunked.plan import THREADS
    from cula_kernels.runtime.chunked import ChunkedCall
    from cula_kernels.runtime.integers import PLACES, Integers

    launched, complete, room = [], Integers.complete, ChunkedCall.room

    def recording(integers, filled, tensors):
        tensors["scratch"][: 16 + 8 * THREADS] = 0  # a direct call leaves them so
        launched.append((filled[PLACES["blocks"]], tensors["scratch"]))
        return complete(integers, filled, tensors)

    class Chosen:
        processors = 132

        def __setattr__(self, name, value):
            unprepared.clear()
            super().__setattr__(name, value)

        def plans(self):
            tables = [
                (blocks, scratch[: 16 + 8 * THREADS].view(torch.int32).tolist())
                for blocks, scratch in launched
            ]
            launched.clear()
            return [
                SimpleNamespace(
                    is_direct=not any(words),
                    summarised=words[0],
                    is_paired=bool(words[2]),
                    handovers=sum(map(bool, words[5::2][:blocks])),
                )
                for blocks, words in tables
            ]

    def chosen_room(call, *arguments, **options):
        return room(
            replace(call, card=call.card._replace(processors=chosen.processors)), *arguments, **options
        )

    chosen = Chosen()
    monkeypatch.setattr(ChunkedCall, "room", chosen_room)
    monkeypatch.setattr(Integers, "complete", recording)
    return chosen


@pytest.fixture
def needs_gib(tmp_path_factory):
    """Skips unless that much GPU memory is free. Such tests take turns, or two workers would count the same bytes."""
    import torch

    def check(gib):
        if torch.cuda.mem_get_info()[0] < gib << 30:
            pytest.skip(f"needs {gib} GiB of free GPU memory")

    with FileLock(tmp_path_factory.getbasetemp().parent / "gpu-memory.lock"):
        yield check
        gc.collect()
        torch.cuda.empty_cache()
