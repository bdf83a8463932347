"""What the simulator raises."""

from cula_core.errors import CulaError


class SimulationError(CulaError):
    """The kernel or its launch is at fault: a bad address, a deadlock, too much shared memory."""


class NotModelledError(CulaError):
    """The kernel may be right, but it uses something that the simulator lacks."""
