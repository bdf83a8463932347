"""What migrated code needs and CuTeDSL has no public name for."""

from cula_core.compat import operations
from cula_core.compat.operations import *  # noqa: F403

__all__ = [*operations.__all__]
