"""The `cula` command. Each subcommand is one module, and imports CuTeDSL only once it runs."""

import io
import os
import sys
from contextlib import suppress

from cula_core.binary import child
from cula_core.cli.app import app, refusal_of_the_system

__all__ = ["main"]


def main() -> None:
    """Run `cula` on the process's arguments."""
    child.end_with_this_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="cula")
    except OSError as error:  # from --help or --version, or while an error was being reported
        with suppress(OSError):
            print(f"cula: {refusal_of_the_system(error)}", file=sys.stderr)
        sys.exit(1)
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits, and complain
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
