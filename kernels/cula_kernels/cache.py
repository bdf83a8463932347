"""Where compiled kernels are kept on disk, and under which key."""

import hashlib
import os
import platform
from collections.abc import Callable, Hashable
from importlib.metadata import version

from cula_core.directories import cache_directory
from cula_core.dispatch.fingerprint import source_digest
from cula_core.settings import switch
from cula_kernels.store import Entry

_CODE_SETTINGS = ("COMPILER_OPT", "DEBUG", "ENABLE_ASSERTIONS", "ENABLE_PYIR", "LINEINFO")
"""The `CUTE_DSL_` variables that change the code."""

# Read on import, so that the key describes the code that this process runs even if an upgrade replaces it.
_CODE = (
    source_digest("cula_kernels"),
    source_digest("cula_core"),
    *(os.environ.get(f"CUTE_DSL_{name}") for name in _CODE_SETTINGS),
)


def entry_for(fingerprint: str, make: Callable[..., object], form: tuple[Hashable, ...]) -> Entry | None:
    """The place of the kernel `make(*form)`, or None if the cache is off."""
    if not switch("CULA_CACHE", default=True):
        return None
    parts = (fingerprint, _CODE, platform.machine(), version("apache-tvm-ffi"), make, form)
    digest = hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
    return Entry(cache_directory("kernels"), f"{make.__name__}-{digest}")
