"""vLLM's plugin. With `CULA_VLLM=1`, each linear-attention layer that vLLM builds gets one of our classes mixed in.

`layer` has what those share. `delta` takes a step of KDA or Gated DeltaNet, `models` fits that to each of vLLM's
classes, and `lightning` serves the third recurrence.
"""

import os
from importlib import import_module


def register_in_vllm() -> None:
    """The entry point, which vLLM calls in every process of every user who has cula-core installed."""
    if os.environ.get("CULA_VLLM", "0") != "0":
        import_module("cula_kernels.integrations.vllm.hooks").hook_layers()
