import gc
from types import SimpleNamespace

import pytest
from filelock import FileLock

import cula_core


@pytest.fixture
def compiles(monkeypatch):
    """The kernels that are compiled during the test, starting with none in memory."""
    from cula_core.binary import cache
    from cula_kernels.runtime import launch
    from cula_kernels.runtime.decode import shortcuts
    from cula_kernels.runtime.shortcuts import known

    kernels, compile = [], cache.compile

    def recording(kernel, *arguments, **settings):
        kernels.append(kernel)
        return compile(kernel, *arguments, **settings)

    monkeypatch.setattr(launch, "compiled", cula_core.cached(launch.compiled.__wrapped__))
    monkeypatch.setattr(cache, "compile", recording)
    shortcuts.clear()
    known.clear()
    return kernels


@pytest.fixture
def launches(monkeypatch):
    """The class and the settings of each kernel that is looked up during the test. Shortcuts do not count."""
    from cula_kernels.runtime.launch import Card
    from cula_kernels.runtime.shortcuts import known

    known.clear()
    keys, launcher = [], Card.launcher
    monkeypatch.setattr(Card, "launcher", lambda card, *key: keys.append(key) or launcher(card, *key))
    return keys


@pytest.fixture
def card(monkeypatch):
    """Chunked calls plan for `card.processors` multiprocessors. `card.plans()` reads the plans since it last did."""
    import torch

    from cula_kernels.chunked.plan import THREADS
    from cula_kernels.runtime import chunked, shortcuts

    launched, problem, card_of = [], chunked.ChunkedCall.problem, chunked.card_of

    def recording(call, room, scratch, *others):
        launched.append((room, scratch))
        return problem(call, room, scratch, *others)

    def plans():
        tables = [
            (room, scratch[: 16 + 8 * THREADS].view(torch.int32).tolist()) for room, scratch in launched
        ]
        launched.clear()
        shortcuts.known.clear()
        return [
            SimpleNamespace(
                summarised=words[0],
                is_paired=bool(words[2]),
                handovers=sum(map(bool, words[5::2][: room.blocks])),
            )
            for room, words in tables
        ]

    found = SimpleNamespace(processors=132, plans=plans)
    monkeypatch.setattr(chunked, "card_of", lambda each: card_of(each)._replace(processors=found.processors))
    monkeypatch.setattr(chunked.ChunkedCall, "problem", recording)
    monkeypatch.setattr(shortcuts, "known", {})
    return found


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
