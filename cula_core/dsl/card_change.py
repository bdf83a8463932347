"""Tells those who remember something about the GPU that another one has taken its place."""

from collections.abc import Callable
from inspect import ismethod
from weakref import WeakMethod

_listeners: list[Callable[[], Callable[[], object] | None]] = []


def on_card_change(forget: Callable[[], object]) -> None:
    """Have `forget()` called whenever a simulated card takes the place of another card, or the real one is back.

    Use it for whatever you keep by device index, such as a card's properties or a compiled kernel:
    `on_card_change(properties_of.cache_clear)`. Functions made by `cached` do so themselves.
    A method does not keep its object alive.
    """
    _listeners.append(WeakMethod(forget) if ismethod(forget) else lambda: forget)


def announce() -> None:
    for listener in list(_listeners):
        if (forget := listener()) is None:
            _listeners.remove(listener)
        else:
            forget()
