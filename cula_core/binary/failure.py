"""Say in a few lines why someone else's code failed, with no traceback and no IR."""

import re
import sysconfig
import traceback
from pathlib import Path

from rich.text import Text

from cula_core.errors import CulaError, PluginError

_LIBRARIES = ("<", str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_MAX_LINES, _MAX_WIDTH = 4, 300
# The IR and the numbered source lines that CuTeDSL's errors quote.
_QUOTED = re.compile(r'^-->|^>?\s*\d*\s*\||%\w+ = |"\w+\.\w+"\(|\^bb\d|see current operation')


def describe(error: BaseException) -> str:
    """The message of `error`, and the innermost line of the user's own code that led to it."""
    if isinstance(error, CulaError):
        message = str(error)
    else:
        lines = [line.strip() for line in Text.from_ansi(str(error)).plain.splitlines()]
        kept = [line[:_MAX_WIDTH] for line in lines if re.search(r"\w", line) and not _QUOTED.search(line)]
        message = f"{type(error).__name__}: " + "\n".join(kept[:_MAX_LINES])
    cause = error.__cause__ if isinstance(error, PluginError) and error.__cause__ else error
    frames = [f for f in traceback.extract_tb(cause.__traceback__) if not f.filename.startswith(_LIBRARIES)]
    return message + (f" (at {Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else "")
