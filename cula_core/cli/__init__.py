"""The `cula` command. Each subcommand is one module, and imports CuTeDSL only once it runs."""

from cula_core.cli.app import app

__all__ = ["main"]


def main() -> None:
    """Run `cula` on the process's arguments."""
    app(prog_name="cula")
