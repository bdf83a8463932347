"""A GPU that is not there: what code that asks about it is told."""

from dataclasses import dataclass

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
