"""Serve the models that call flash-linear-attention, through its own backend dispatch.

Each `_Route` has one of fla's functions try our kernel first. Those that fla does not dispatch get a dispatch here,
inside their module, so that names imported before `enable` are served too.
"""

import inspect
import re
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from typing import Any, Final, NamedTuple

import torch

from cula_core import require_tested_build
from cula_core.errors import ArgumentError, BuildError, CompileError, UnsupportedError
from cula_kernels.gdn.api import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from cula_kernels.kda.api import chunk_kda, fused_recurrent_kda, kda_decode
from cula_kernels.lightning.api import chunk_lightning_attn, fused_recurrent_lightning_attn
from cula_kernels.runtime.chunked_entry import LAYER_KEYWORDS
from cula_kernels.runtime.convolution import causal_conv1d
from cula_kernels.runtime.launch import OutputAndState
from cula_kernels.runtime.norm import rms_norm_gated

_VERSION: Final = (0, 6, 2)
"""The release of fla-core whose insides this module knows."""


class FallbackWarning(UserWarning):
    """A call went to fla's kernels after `enable`. The message says why."""


class Calls(NamedTuple):
    """How many calls of one of fla's functions ran on whose kernels."""

    ours: int
    fla: int


_counts: Counter[tuple[str, bool]] = Counter()
_warned: set[tuple[str, str]] = set()
_declining: ContextVar[bool] = ContextVar("cula_declining", default=False)


def calls(*, reset: bool = False) -> dict[str, Calls]:
    """For each of fla's functions that was called since `enable`, or since the last `reset`, where the calls went."""
    found = {name: Calls(_counts[name, True], _counts[name, False]) for name, _ in sorted(_counts)}
    if reset:
        _counts.clear()
    return found


@cache
def enable() -> None:
    """Make fla's KDA, Gated DeltaNet, Lightning, convolution and gated RMSNorm run our kernels where those serve.

    Any other call, such as one with keys of 256, goes to fla's kernels, with one `FallbackWarning` for each reason.
    `FLA_CULA=0` turns ours off again.

    Raises:
        UnsupportedError: If fla-core is missing, or older than 0.6.2.
    """
    is_known = _check_version()
    backends = import_module("fla.backends")

    class Cula(backends.BaseBackend):  # type: ignore[name-defined]
        backend_type = "cula"
        env_var = "FLA_CULA"
        priority = 0

    def route(name: str, entry: Callable[..., Any], serve: Callable[..., Any]) -> None:
        backends.register(entry, backend=Cula, verifier=_verify)(_Route(name, entry, serve))

    def chunked(function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(_without_strays, function, _keywords(function)) if is_known else function

    kda, gdn, gla = (
        import_module(f"fla.ops.{name}.fused_recurrent") for name in ("kda", "gated_delta_rule", "simple_gla")
    )
    route("chunk_kda", import_module("fla.ops.kda").chunk_kda, chunked(chunk_kda))
    entry = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    route("chunk_gated_delta_rule", entry, chunked(chunk_gated_delta_rule))
    route("fused_recurrent_simple_gla", gla.fused_recurrent_simple_gla, _recurrent_simple_gla)
    if not is_known:
        return
    route("fused_recurrent_kda", kda.fused_recurrent_kda_fwd, _recurrent_kda)
    vars(gdn)["fused_recurrent_gated_delta_rule_fwd"] = entry = backends.dispatch(
        gdn.fused_recurrent_gated_delta_rule_fwd
    )
    route("fused_recurrent_gated_delta_rule", entry, _recurrent_gdn)

    def route_class(name: str, module: str, attribute: str, serve: Callable[..., Any]) -> None:
        """Give one of fla's autograd functions a dispatch."""
        names = vars(import_module(module))
        function = names[attribute]
        entry = backends.dispatch(lambda *arguments: function.apply(*arguments))
        route(name, entry, serve)

        def apply(*arguments: Any) -> Any:
            """A LayerNorm shares the RMSNorm's function, whose last argument tells them apart."""
            return (function.apply if serve is _norm and not arguments[-1] else entry)(*arguments)

        names[attribute] = type(attribute, (function,), {"apply": staticmethod(apply)})

    route_class("chunk_simple_gla", "fla.ops.simple_gla.chunk", "ChunkSimpleGLAFunction", _chunk_simple_gla)
    route_class("causal_conv1d", "fla.modules.causal_conv1d.ops", "CausalConv1dFunction", _convolution)
    route_class("rms_norm_gated", "fla.modules.norm.fused_norm_gate", "LayerNormGatedFunction", _norm)


def _check_version() -> bool:
    """Whether fla is the release that this module knows. A later one is served only where it has a public dispatch."""
    wanted = ".".join(map(str, _VERSION))
    try:
        text = str(import_module("fla").__version__)
        import_module("fla.backends")
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(
            f"fla.backends does not import ({error}). Install fla-core {wanted}."
        ) from error
    version = tuple(map(int, re.findall(r"\d+", text)[:3]))
    if version < _VERSION:
        raise UnsupportedError(
            f"fla-core is {text}, which is too old to be served. Install fla-core {wanted}."
        )
    if version > _VERSION:
        warnings.warn(
            f"fla-core is {text}, but cula_kernels knows {wanted}, so it patches nothing: fused_recurrent_kda, "
            "fused_recurrent_gated_delta_rule, chunk_simple_gla, causal_conv1d and rms_norm_gated stay fla's. "
            f"Install {wanted} to serve them.",
            FallbackWarning,
            stacklevel=3,
        )
    return version == _VERSION


def _verify(*_args: Any, **_kwargs: Any) -> tuple[bool, str | None]:
    """A check here would double the host time, so a route takes every call, and hands back what it cannot serve."""
    return (False, "see the FallbackWarning") if _declining.get() else (True, None)


class _Route:
    """Serves the calls of `entry`, one of fla's dispatched functions, and counts them under `name`."""

    def __init__(self, name: str, entry: Callable[..., Any], serve: Callable[..., Any]) -> None:
        self._name, self._entry, self._serve = name, entry, serve
        self._uncompilable: dict[Hashable, str] = {}
        """Why a kernel did not compile, so that it is not tried again for each call."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        q = args[0] if args else kwargs.get("q")
        kind = (q.device, q.dtype, q.shape[-1:]) if isinstance(q, torch.Tensor) else None
        if (reason := self._uncompilable.get(kind)) is None:
            try:
                require_tested_build("cula_kernels")
                result = self._serve(*args, **kwargs)
            except (ArgumentError, BuildError, TypeError) as error:
                reason = str(error)
            except (UnsupportedError, CompileError) as error:
                reason = self._uncompilable[kind] = str(error)
            else:
                _counts[self._name, True] += 1
                return result
        return self._hand_back(reason, args, kwargs)

    def _hand_back(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _counts[self._name, False] += 1
        # Reasons that differ only in a shape are one reason.
        if (key := (self._name, re.sub(r"\[[\d, ]*\]", "", reason))) not in _warned:
            _warned.add(key)
            warnings.warn(f"{self._name} runs on fla's kernels. {reason}", FallbackWarning, stacklevel=4)
        token = _declining.set(True)
        try:
            return self._entry(*args, **kwargs)
        finally:
            _declining.reset(token)


def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    """fla raises for `head_first`, so it is no stray. It ignores the keywords of a layer."""
    return frozenset({*inspect.signature(function).parameters, "head_first"} - {*LAYER_KEYWORDS})


def _without_strays(function: Callable[..., Any], known: frozenset[str], *args: Any, **kwargs: Any) -> Any:
    """Call `function` without the keywords that fla would ignore."""
    return function(*args, **{name: each for name, each in kwargs.items() if name in known})


def _recurrent_kda(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    A_log: Any = None,
    dt_bias: Any = None,
    initial_state: Any = None,
    scale: Any = None,
    output_final_state: bool = False,
    inplace_final_state: bool = True,
    state_v_first: bool = False,
    cu_seqlens: Any = None,
    ssm_state_indices: Any = None,
    num_accepted_tokens: Any = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: Any = None,
    out: Any = None,
    **_strays: Any,
) -> OutputAndState:
    """fla's `fused_recurrent_kda_fwd`: what its public function calls, and its entry for a pool."""
    shared: dict[str, Any] = {
        "A_log": A_log,
        "dt_bias": dt_bias,
        "scale": scale,
        "lower_bound": lower_bound,
        "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel,
        "use_gate_in_kernel": use_gate_in_kernel,
        "use_beta_sigmoid_in_kernel": use_beta_sigmoid_in_kernel,
        "allow_neg_eigval": allow_neg_eigval,
    }
    if not inplace_final_state and ssm_state_indices is out is None:
        states = {"initial_state": _single(initial_state), "output_final_state": output_final_state}
        return fused_recurrent_kda(
            q, k, v, g, beta, **shared, **states, state_v_first=state_v_first, cu_seqlens=cu_seqlens
        )
    is_decode = inplace_final_state and cu_seqlens is num_accepted_tokens is None and q.shape[1] == 1
    if not is_decode or initial_state is None or ssm_state_indices is None:
        raise ArgumentError(
            "With `out`, in place or on a pool, only one token for each of `ssm_state_indices` is served; "
            "call kda_prefill or kda_verify for the rest."
        )
    pool = initial_state if state_v_first else initial_state.mT
    indices = ssm_state_indices[:, 0] if ssm_state_indices.ndim == 2 else ssm_state_indices
    return kda_decode(q, k, v, g, beta, pool, indices, **shared, out=out), initial_state


def _recurrent_gdn(
    *args: Any,
    A_log: Any = None,
    initial_state: Any = None,
    inplace_final_state: bool = False,
    out: Any = None,
    **kwargs: Any,
) -> OutputAndState:
    """fla's `fused_recurrent_gated_delta_rule_fwd`, where an `A_log` means that the gate is in the kernel."""
    if inplace_final_state or out is not None or len(args) > 7:
        raise ArgumentError(
            "`out`, `inplace_final_state` and options by position are not served; call gdn_decode."
        )
    kwargs |= {
        "A_log": A_log,
        "use_gate_in_kernel": A_log is not None,
        "initial_state": _single(initial_state),
    }
    return fused_recurrent_gated_delta_rule(*args, **kwargs)


def _chunk_simple_gla(q: Any, k: Any, v: Any, g: Any, g_gamma: Any, *options: Any) -> Any:
    """The arguments of fla's `ChunkSimpleGLAFunction`."""
    scale, initial, wants_final, v_first, cu_seqlens, _cu_seqlens_cpu, _chunk_size = options
    rates = _constant_gate(q, g, g_gamma)
    return chunk_lightning_attn(
        q, k, v, 0, 1, scale, _single(initial), wants_final, cu_seqlens, state_v_first=v_first, g_gamma=rates
    )


def _recurrent_simple_gla(
    q: Any,
    k: Any,
    v: Any,
    g: Any = None,
    g_gamma: Any = None,
    scale: Any = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Any = None,
    out: Any = None,
    *,
    transpose_state_layout: bool = False,
) -> OutputAndState:
    options = (scale, _single(initial_state), output_final_state, reverse, cu_seqlens, out)
    v_first, rates = state_v_first or transpose_state_layout, _constant_gate(q, g, g_gamma)
    return fused_recurrent_lightning_attn(q, k, v, 0, 1, *options, state_v_first=v_first, g_gamma=rates)


def _convolution(
    x: Any, weight: Any, bias: Any, residual: Any, initial: Any, *options: Any
) -> OutputAndState:
    """The arguments of fla's `CausalConv1dFunction`."""
    wants_final, activation, cu_seqlens, *_hints = options
    return causal_conv1d(x, weight, bias, residual, initial, wants_final, activation, cu_seqlens=cu_seqlens)


def _norm(
    x: Any, g: Any, weight: Any, bias: Any, activation: Any, residual: Any, eps: Any, *options: Any
) -> Any:
    """The arguments of fla's `LayerNormGatedFunction`."""
    prenorm, residual_in_fp32, _is_rms_norm = options
    if residual is not None:
        raise ArgumentError("Its kernel adds a residual in the same pass, and ours does not.")
    if g.shape != x.shape and g.numel() == x.numel():
        g = g.reshape(x.shape)
    return rms_norm_gated(x, g, weight, bias, activation, None, prenorm, residual_in_fp32, eps)


def _constant_gate(q: Any, g: Any, g_gamma: Any) -> Any:
    """Each head's log-decay. A `g` counts as constant if it is expanded over the batch and the tokens."""
    if g is None:
        return q.new_zeros(q.shape[2:3], dtype=torch.float32) if g_gamma is None else _single(g_gamma)
    is_constant = g.ndim == 3 and g.numel() and all(g.shape[i] == 1 or g.stride(i) == 0 for i in (0, 1))
    if not is_constant or g_gamma is not None or g.shape != q.shape[:3]:
        raise ArgumentError(
            "Its g may differ between tokens; pass g_gamma alone, or one number a head, expanded."
        )
    return g[0, 0].float()


def _single(tensor: Any) -> Any:
    """fla reads these in any precision."""
    return tensor.float() if isinstance(tensor, torch.Tensor) and tensor.dtype != torch.float32 else tensor
