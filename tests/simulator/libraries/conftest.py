"""Other people's kernels against float64, on a GPU or simulated. docs/simulator.md says how to run them.

The libraries remember the first card that they see, so one run of pytest serves one architecture.
"""

import pytest


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.gpu)
    item.add_marker(pytest.mark.filterwarnings("ignore"))


@pytest.fixture(autouse=True)
def seeded_and_uncached(monkeypatch):
    import torch

    torch.manual_seed(0)
    monkeypatch.setenv("QUACK_CACHE_ENABLED", "0")
