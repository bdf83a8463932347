"""Runs compiled kernels on the CPU, from their PTX, and looks for their hazards. See docs/simulator.md."""

from cula_core.simulator.errors import Hazard, HazardError, NotModelledError, SimulationError

__all__ = ["Hazard", "HazardError", "NotModelledError", "SimulationError"]
