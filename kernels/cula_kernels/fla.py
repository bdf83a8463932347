"""Serve the models that call flash-linear-attention, through its own backend dispatch."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

from cula_core.errors import ArgumentError, UnsupportedError
from cula_kernels.kda.api import chunk_kda, plan_chunk_kda
from cula_kernels.lightning.api import chunk_lightning_attn, plan_chunk_lightning_attn

__all__ = ["enable"]


@cache
def enable() -> None:
    """Make fla's `chunk_kda` and `chunk_lightning_attn` run our kernels wherever those serve the call.

    Any other call, such as one with heads of 256, goes to fla's kernels, and fla logs why. `FLA_CULA=0`
    turns ours off again.
    """
    try:
        backends = import_module("fla.backends")
    except ImportError as error:
        raise UnsupportedError(f"fla.backends does not import ({error}). Install fla-core 0.6.2.") from error

    class Cula(backends.BaseBackend):  # type: ignore[name-defined]
        backend_type = "cula"
        env_var = "FLA_CULA"
        priority = 0

    # fla has no dispatch on the way to its chunked Lightning kernel, so that call gets one here.
    lightning = import_module("fla.ops.lightning_attn.chunk")
    lightning.chunk_simple_gla = backends.dispatch(lightning.chunk_simple_gla)  # type: ignore[attr-defined]
    entries = {
        import_module("fla.ops.kda").chunk_kda: (plan_chunk_kda, chunk_kda),
        lightning.chunk_simple_gla: tuple(
            map(_as_simple_gla, (plan_chunk_lightning_attn, chunk_lightning_attn))
        ),
    }
    for entry, (plan, function) in entries.items():
        backends.register(entry, backend=Cula, verifier=_verifier(plan))(_implementation(function))


def _as_simple_gla(function: Any) -> Callable[..., Any]:
    """fla's Lightning function has already turned the layer's place into `g_gamma`."""
    return partial(function, layer_idx=0, num_layers=1)


def _verifier(plan: Any) -> Callable[..., tuple[bool, str | None]]:
    def verify(*args: Any, **kwargs: Any) -> tuple[bool, str | None]:
        try:
            plan(*args, **kwargs)
        except (ArgumentError, TypeError) as error:
            return False, str(error)
        return True, None

    return verify


def _implementation(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)
