"""The setting in which a target's code runs: a card of the chosen architecture, and empty caches.

A library asks torch and CuTeDSL about its GPU, and looks in caches of its own before it compiles. It is told the
same on every machine, it finds nothing to load, and what it stores is thrown away.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from cula_core.posing.card import Card
from cula_core.posing.pose import posing_as


@contextmanager
def staged(arch: str) -> Iterator[None]:
    """Run a target's code in this block."""
    with posing_as(Card.typical(arch), "staged"), empty_caches():
        yield


@contextmanager
def empty_caches() -> Iterator[None]:
    """Move the usual places for a cache, and any that a variable names, to a directory that is then removed."""
    with tempfile.TemporaryDirectory(prefix="cula-", ignore_cleanup_errors=True) as scratch:
        home = Path(scratch, "home")
        home.mkdir()
        with suppress(OSError, RuntimeError):  # there may be no home directory
            for entry in Path.home().iterdir():
                if entry.name != ".cache":
                    (home / entry.name).symlink_to(entry)
        named = [name for name in os.environ if name.endswith(("_CACHE_DIR", "_CACHE_HOME", "_CACHE_PATH"))]
        variables = {name: tempfile.mkdtemp(dir=scratch) for name in named}
        with (
            patch.dict(os.environ, variables, HOME=str(home), TMPDIR=scratch, CULA_CACHE="off"),
            patch.object(tempfile, "tempdir", scratch),
        ):
            yield
