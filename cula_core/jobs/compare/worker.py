"""The child process in which `compare` and `check` compile, on the CuTeDSL build that they choose."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

from cula_core.binary.child import Child
from cula_core.jobs.matrix import builds, environment
from cula_core.jobs.matrix.builds import BuildName

INSTALLED = "installed"

# A target that walks a set then does the same in every run.
_REPEATABLE = {"PYTHONHASHSEED": "0"}


def select(words: Iterable[str]) -> list[BuildName | None]:
    """The builds that `words` name, in the order given. None is the installed one."""
    names = [name for word in words for name in word.lower().split(",") if name.strip()]
    groups = ([None] if name.strip() == INSTALLED else builds.select([name]) for name in names)
    return list(dict.fromkeys(build for group in groups for build in group))


@contextmanager
def on(build: BuildName | None, extra: Sequence[str] = ()) -> Iterator[Child]:
    """A child on the installed build, or on `build` with the `extra` requirements."""
    if build is None:
        with closing(Child(variables={**_REPEATABLE, **os.environ})) as child:
            yield child
    else:
        with (
            environment.environment(build, extra) as made,
            closing(Child(made.python, {**_REPEATABLE, **made.variables})) as child,
        ):
            yield child
