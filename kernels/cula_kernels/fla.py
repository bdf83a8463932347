"""Serve the models that call flash-linear-attention. `integrations.fla` has the code."""

from cula_kernels.integrations.fla import Calls, FallbackWarning, calls, enable

__all__ = ["Calls", "FallbackWarning", "calls", "enable"]
