"""A GPU that is not there: what code that asks about it is told."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

from cutlass.utils import HardwareInfo

from cula_core.dsl.target import defaulting_to
from cula_core.spec import targets

# Of the usual card with each compute capability. Any other has an H100's.
_PROCESSORS = {(8, 0): 108, (8, 6): 84, (8, 9): 128, (10, 0): 148, (10, 3): 148, (12, 0): 188, (12, 1): 48}


@dataclass(frozen=True)
class Card:
    arch: str
    processors: int

    @classmethod
    def typical(cls, arch: str) -> "Card":
        return cls(arch, _PROCESSORS.get(targets.capability(arch), 132))

    @property
    def capability(self) -> tuple[int, int]:
        return targets.capability(self.arch)

    @property
    def shared_capacity(self) -> int:
        """The bytes of shared memory that a block may have."""
        major, minor = self.capability
        return (227 if major in (9, 10, 11) else 163 if (major, minor) in ((8, 0), (8, 7)) else 99) << 10

    @property
    def l2_cache(self) -> int:
        """In bytes."""
        return 50 << 20


@contextmanager
def describing(card: Card) -> Iterator[None]:
    """In this block `card` is the default target, and the one that CuTeDSL's `HardwareInfo` tells of."""
    answers = patch.multiple(
        HardwareInfo,
        __init__=lambda *_args, **_kwargs: None,
        get_device_multiprocessor_count=lambda _: card.processors,
        get_l2_cache_size_in_bytes=lambda _: card.l2_cache,
        get_max_active_clusters=lambda _, cluster_size, stream=None: max(card.processors // cluster_size, 1),
    )
    with defaulting_to(card.arch), answers:
        yield
