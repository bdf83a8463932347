"""`python -m cula_core.cli`."""

from cula_core.cli import main

main()
