"""Sets of targets. Newer does not mean more capable: sm_120a has no tensor memory.

sm_107 is in no set: its matrix descriptors and memory limits are not those of the rest of its family.
"""

from collections.abc import Iterable


def _family(*numbers: int, suffixes: Iterable[str] = ("", "a", "f")) -> frozenset[str]:
    return frozenset(f"sm_{number}{suffix}" for number in numbers for suffix in suffixes)


def specific(*numbers: int) -> frozenset[str]:
    """The `a` and `f` targets of these Blackwell and later chips."""
    return _family(*numbers, suffixes=("a", "f")) & SM100_UP


SM100_UP = _family(100, 103, 110, 120, 121)
SM90_UP = SM100_UP | {"sm_90", "sm_90a"}
SM89_UP = SM90_UP | {"sm_89"}
ALL = SM89_UP | {"sm_80", "sm_86", "sm_87"}

TCGEN05 = specific(100, 103, 110)
SM120_SPECIFIC = specific(120, 121)
BLACKWELL_SPECIFIC = TCGEN05 | SM120_SPECIFIC
SM90A_UP_SPECIFIC = BLACKWELL_SPECIFIC | {"sm_90a"}

# The targets that the conformance kit covers.
TESTED = ("sm_80", "sm_90a", "sm_100a", "sm_100f", "sm_103a", "sm_110a", "sm_120a", "sm_121a")


def ordered(archs: Iterable[str]) -> list[str]:
    """`archs` from oldest to newest."""
    return sorted(archs, key=lambda arch: (capability(arch), arch))


def capability(arch: str) -> tuple[int, int]:
    """The major and minor compute capability in a canonical name."""
    return divmod(int(arch.removeprefix("sm_").rstrip("af")), 10)
