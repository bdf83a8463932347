"""A shortest diff. Listings repeat their lines, which makes difflib either miss most matches or take minutes."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from cula_core.binary import child
from cula_core.errors import CulaError


def unified(old: Sequence[str], new: Sequence[str], old_label: str, new_label: str) -> list[str]:
    """The lines of a unified diff with one line of context, or none if nothing differs."""
    if old == new:
        return []
    with TemporaryDirectory(prefix="cula-") as directory:
        for name, lines in (("old", old), ("new", new)):
            Path(directory, name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        try:
            done = child.run(["diff", "-d", "-U1", "old", "new"], cwd=directory)
        except OSError as error:
            raise CulaError(f"Cannot run `diff`: {error.strerror}. Install diffutils.") from None
    if done.returncode != 1:
        raise CulaError(f"`diff` failed: {done.stderr.strip()}")
    return [f"--- {old_label}", f"+++ {new_label}", *done.stdout.splitlines()[2:]]
