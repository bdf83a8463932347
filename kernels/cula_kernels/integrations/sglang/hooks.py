"""Put our kernels into SGLang's backends as it builds them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from sglang.kernels.ops.attention.triton_gdn_fused_proj import qwen3_5_gdn_prefill_projection_views
from sglang.srt.layers.attention.linear import gdn_backend
from sglang.srt.layers.attention.linear.selection import LinearAttnLaunch
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention

from cula_core.errors import UnsupportedError
from cula_kernels.integrations.serving import REFUSALS, check_pool, described
from cula_kernels.integrations.sglang import LINEAR, SGLANG, hook, phases_of
from cula_kernels.integrations.sglang.delta import DeltaKernel, GdnKernel, KdaKernel
from cula_kernels.integrations.sglang.lightning import LightningKernel
from cula_kernels.integrations.sglang.replay import Replay


@cache
def hook_backends() -> None:
    for backend, kernel in (
        (f"{LINEAR}.kda_backend.KDAAttnBackend", KdaKernel),
        (f"{LINEAR}.gdn_backend.GDNAttnBackend", GdnKernel),
    ):
        hook(backend, "_create_kernel_dispatcher", partial(_create_dispatcher, kernel))
        hook(backend, "forward_decode", _decode_layer)
    hook(f"{LINEAR}.gdn_backend", "use_track_state_snapshot", _takes_snapshot)
    hook(f"{LINEAR}.lightning_backend.LightningAttentionBackend", "__init__", _create_lightning)


def _create_dispatcher(
    kind: type[DeltaKernel], original: Callable[..., Any], backend: Any, backends: Any
) -> Any:
    dispatcher, launch = original(backend, backends), LinearAttnLaunch.from_published()
    if not phases_of(launch):
        return dispatcher
    kernel, modules = kind(backend, launch.deterministic_inference), backend._model_runner.model.modules()
    layer = next((each for each in modules if isinstance(each, RadixLinearAttention)), None)
    if layer is None:
        SGLANG.hand_back(type(backend).__name__, "the model has no RadixLinearAttention layer.")
    elif getattr(backend, "_round_beta_to_input_dtype", False):
        SGLANG.hand_back(
            type(backend).__name__, "the model rounds beta to its own dtype, and our kernels do not."
        )
    elif phases := _rehearsed(kernel, launch, backend, layer.layer_id, layer):
        if "prefill" in phases:
            dispatcher.extend_kernel = kernel
            if kernel.fuses:
                backend._convolve_prefill = partial(kernel.convolve_later, backend._convolve_prefill)
            # Up to that width it would copy q, k and v apart, and ours read views.
            vars(gdn_backend).update(MAX_FUSED_QKV_SPLIT_DIM=0)
        if "decode" in phases:
            dispatcher.decode_kernel = kernel
            dispatcher.supports_packed_decode = dispatcher.supports_packed_decode_safe_gate = True
        if "verify" in phases:
            dispatcher.verify_kernel = dispatcher.tree_verify_kernel = kernel
    return dispatcher


def _create_lightning(original: Callable[..., None], backend: Any, runner: Any) -> None:
    original(backend, runner)
    if not phases_of(launch := LinearAttnLaunch.from_published()):
        return
    if backend.linear_backend != "seg_la":
        SGLANG.hand_back(
            type(backend).__name__, f"the model asks for {backend.linear_backend}, and not seg_la."
        )
        return
    kernel = LightningKernel(backend, launch.deterministic_inference)
    kernel.phases = _rehearsed(kernel, launch, backend, min(backend.state_layer_indices), None)
    backend._linear_attention_entry = kernel.attend


def _rehearsed(
    kernel: DeltaKernel | LightningKernel, launch: Any, backend: Any, layer_id: int, layer: Any
) -> list[str]:
    """Compile each phase's kernels, by a call on the real pool in which every row is padding. Returns the phases."""
    states, phases = backend.state_layer_cache(layer_id), set(phases_of(launch))
    if getattr(states, "intermediate_conv_window", None) is None:
        phases.discard("verify")
    if any(getattr(states, ring, None) is not None for ring in ("replayssm_d", "replayssm_rawv")):
        phases -= _use_rings(kernel, backend, states, phases)
    served: list[str] = [phase for phase in ("prefill", "decode", "verify") if phase in phases]
    try:
        check_pool(states.temporal)
        kernel.rehearse(served, states, layer)
    except REFUSALS as error:
        SGLANG.hand_back(type(backend).__name__, error)
        return []
    if served:
        steps = ", ".join(served)
        steps = steps.replace("decode", "decode with a journal") if getattr(kernel, "replay", None) else steps
        SGLANG.announce(f"{described(kernel.name, states.temporal)}; {steps}")
    return served


def _use_rings(kernel: Any, backend: Any, states: Any, phases: set[str]) -> set[str]:
    """Returns the phases that ReplaySSM keeps from us."""
    try:
        if not backend.state_pool.enable_linear_replayssm:
            raise UnsupportedError(
                "with --enable-linear-replayssm-spec, SGLang commits all layers' drafts at once."
            )
        if not isinstance(kernel, DeltaKernel):
            raise UnsupportedError("with ReplaySSM, only KDA and Gated DeltaNet get our journal.")
        if "decode" in phases:
            kernel.replay = Replay(kernel.kind, states)
    except REFUSALS as error:
        if phases & {"decode", "verify"}:
            SGLANG.hand_back("decode and draft tokens", error)
        return {"decode", "verify"}
    return set()


def _decode_layer(
    original: Callable[..., Any],
    backend: Any,
    layer: Any,
    forward_batch: Any,
    mixed_qkv: Any,
    a: Any,
    b: Any,
    **more: Any,
) -> Any:
    """Qwen3.5 hands over both its projections whole, and wants the norm's gate back with the output."""
    kernel = backend.kernel_dispatcher.decode_kernel
    if not (isinstance(kernel, DeltaKernel) and kernel.fuses):
        return original(backend, layer, forward_batch, mixed_qkv, a, b, **more)
    states, step = backend.state_layer_cache(layer.layer_id), backend.forward_metadata
    tokens, gate = (mixed_qkv, a, b), None
    if isinstance(mixed_qkv, tuple):
        sizes = layer.num_q_heads, layer.num_v_heads, layer.head_q_dim, layer.head_v_dim
        qkv, gate, beta, g = qwen3_5_gdn_prefill_projection_views(*mixed_qkv, *sizes)
        tokens = qkv, g, beta
    try:
        o = kernel.fused_decode(layer, states, step, *tokens)
    except REFUSALS as error:
        if kernel.replay:  # SGLang's kernels would take the journal for a ring
            raise
        SGLANG.hand_back("the convolution of decode", error)
        return original(backend, layer, forward_batch, mixed_qkv, a, b, **more)
    backend._track_mamba_state_decode(
        forward_batch, states.conv[0], states.temporal, step.mamba_cache_indices, layer.layer_id
    )
    return o if gate is None else (o, gate)


def _takes_snapshot(original: Callable[[Any], bool], kernel: Any) -> bool:
    """Or else SGLang wants the state before every chunk."""
    return isinstance(kernel, DeltaKernel) or original(kernel)
