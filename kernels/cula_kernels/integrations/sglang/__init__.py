"""SGLang's plugin. It adds `cula` to the choices of `--linear-attn-backend`, and of the flags for each phase.

SGLang has no registry for kernels, and its other settings follow the names of the backends. So wherever a flag names
us, SGLang is told of Triton: as it settles its arguments, and as it builds its kernels. `hooks` then puts ours in
their place: `delta` for KDA and Gated DeltaNet, and `lightning`.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, Final

from cula_core.errors import UnsupportedError
from cula_kernels.integrations.engine import Engine

SGLANG: Final = Engine("SGLang", "1.0.1")
LINEAR: Final = "sglang.srt.layers.attention.linear"

_NAME: Final = "cula"
_ARGUMENTS: Final = "sglang.srt.arg_groups"


def register_in_sglang() -> None:
    """The entry point. If it fails, SGLang logs that and goes on, but then refuses our name as an unknown choice."""
    hook(f"{_ARGUMENTS}.pipeline", "run_resolution_pipeline", _resolve)
    hook(f"{LINEAR}.selection", "select_linear_attn_backends", _select)
    import_module(f"{_ARGUMENTS}.choices").add_linear_attn_kernel_backend_choices([_NAME])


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


def phases_of(settings: Any, prefix: str = "") -> frozenset[str]:
    """Those for which the flags name us. Unless it has a flag of its own, verify goes with decode."""
    base, prefill, decode, verify = (
        getattr(settings, f"{prefix}{phase}backend") for phase in ("", "prefill_", "decode_", "verify_")
    )
    chosen = {"prefill": prefill or base, "decode": decode or base, "verify": verify or decode or base}
    return frozenset(phase for phase, name in chosen.items() if name == _NAME)


def _resolve(original: Callable[[Any], None], arguments: Any) -> None:
    """Afterwards the flag of each of our phases names us, and the flag for all phases does not."""
    overrides = import_module(f"{_ARGUMENTS}.overrides")
    given = overrides.resolving_view(arguments)
    declare = partial(overrides.declare_resolution, arguments, _NAME)
    flags = [f"linear_attn_{phase}_backend" for phase in phases_of(given, "linear_attn_")]
    if given.linear_attn_backend == _NAME:
        declare(linear_attn_backend="triton")
    if not flags:
        original(arguments)
    elif SGLANG.knows(import_module("sglang").__version__):
        declare(**dict.fromkeys(flags, "triton"))
        original(arguments)
        declare(**dict.fromkeys(flags, _NAME))
    else:
        declare(**dict.fromkeys(flags))
        original(arguments)


def _select(original: Callable[..., Any], *, launch: Any, **facts: Any) -> Any:
    if ours := phases_of(launch):
        import_module(f"{__name__}.hooks").hook_backends()
        launch = import_module("msgspec.structs").replace(
            launch, **{f"{each}_backend": "triton" for each in ours}
        )
    return original(launch=launch, **facts)
