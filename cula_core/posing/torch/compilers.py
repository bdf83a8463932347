"""TorchScript and Dynamo know torch's functions by their identities, so they are shown the real ones."""

import inspect
from typing import Any

from torch.jit import _builtins

from cula_core.posing.patches import Patches
from cula_core.posing.torch.devices import is_ours


def pose(patches: Patches) -> None:
    """This comes before the functions are replaced."""
    _builtins._get_builtin_table()
    patches.wrap(_builtins, "_find_builtin", lambda find: lambda function: find(_real(function)))
    patches.once_imported("torch._dynamo.trace_rules", lambda: _pose_to_dynamo(patches))


def _pose_to_dynamo(patches: Patches) -> None:
    from torch._dynamo import trace_rules

    patches.wrap(trace_rules, "load_object", lambda load: lambda name: _real(load(name)))


def _real(function: Any) -> Any:
    while inspect.isfunction(function) and is_ours(function.__globals__) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function
