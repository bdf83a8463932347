"""The card's work is done at once, unless a CUDA graph is capturing it."""

from collections.abc import Callable

Work = Callable[[], object]

capturing: list[list[Work]] = []
"""The work of the graph that is being captured, if there is one. All streams count as captured."""


def enqueue(work: Work) -> None:
    if capturing:
        capturing[-1].append(work)
    else:
        work()
