"""SGLang's plugin. It adds `cula` to the choices of `--linear-attn-backend`, and of the flags for each phase.

SGLang has no registry for kernels. So where a flag names us, SGLang is told to build its Triton kernels, and `hooks`
then puts ours in their place: `delta` for KDA and Gated DeltaNet, and `lightning`.
"""

from collections.abc import Callable
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, Final

from cula_core.errors import UnsupportedError
from cula_kernels.integrations.engine import Engine

SGLANG: Final = Engine("SGLang", "1.0.1")
LINEAR: Final = "sglang.srt.layers.attention.linear"

_NAME: Final = "cula"


def register_in_sglang() -> None:
    """The entry point. If it fails, SGLang logs that and goes on, but then refuses our name as an unknown choice."""
    hook(f"{LINEAR}.selection", "select_linear_attn_backends", _select)
    import_module("sglang.srt.arg_groups.choices").add_linear_attn_kernel_backend_choices([_NAME])


def hook(owner: str, name: str, around: Callable[..., Any]) -> None:
    """Have `around(original, ...)` take the calls of a function. SGLang would only log a failure to do so."""
    registry, holder = import_module("sglang.srt.plugins.hook_registry"), resolve_name(owner)
    before = getattr(holder, name, None)
    registry.HookRegistry.register(f"{owner}.{name}", around, registry.HookType.AROUND)
    registry.HookRegistry.apply_hooks()
    if getattr(holder, name, None) is before:
        raise UnsupportedError(
            f"cula cannot hook {owner}.{name}. Install SGLang {SGLANG.release} unchanged, or choose another backend."
        )


def phases_of(launch: Any) -> frozenset[str]:
    """Those for which the flags name us. Unless it has a flag of its own, verify goes with decode."""
    prefill, decode = launch.prefill_backend or launch.backend, launch.decode_backend or launch.backend
    chosen = {"prefill": prefill, "decode": decode, "verify": launch.verify_backend or decode}
    return frozenset(phase for phase, name in chosen.items() if name == _NAME)


def _select(original: Callable[..., Any], *, launch: Any, **facts: Any) -> Any:
    if not (ours := phases_of(launch)):
        return original(launch=launch, **facts)
    is_known = SGLANG.knows(import_module("sglang").__version__)
    if is_known:
        import_module(f"{__name__}.hooks").hook_backends()
    changes = {f"{phase}_backend": "triton" if is_known else None for phase in ours}
    changes["backend"] = "triton" if launch.backend == _NAME else launch.backend
    return original(launch=import_module("msgspec.structs").replace(launch, **changes), **facts)
