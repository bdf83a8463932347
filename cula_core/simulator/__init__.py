"""Runs compiled kernels on the CPU, from their PTX, and looks for their hazards. See docs/simulator.md."""

from cula_core.errors import NotModelledError
from cula_core.simulator.errors import Hazard, HazardError, SimulationError
from cula_core.simulator.ledger import dismiss

__all__ = ["Hazard", "HazardError", "NotModelledError", "SimulationError", "dismiss"]
