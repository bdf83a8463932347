"""The conformance kit: it runs any backend against any op, with cases derived from the specs."""

from cula_core.dsl.build import import_cutlass

import_cutlass()

# ruff: noqa: E402
from cula_core.testing.kit import Result, conform

__all__ = ["Result", "conform"]
