"""Put our kernels into SGLang's backends as it builds them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from sglang.srt.layers.attention.linear.selection import LinearAttnLaunch
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention

from cula_kernels.integrations.serving import REFUSALS, check_pool, described
from cula_kernels.integrations.sglang import LINEAR, SGLANG, hook, phases_of
from cula_kernels.integrations.sglang.delta import DeltaKernel, GdnKernel, KdaKernel
from cula_kernels.integrations.sglang.lightning import LightningKernel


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
        phases -= {"decode", "verify"}
        SGLANG.hand_back(
            "decode and draft tokens", "with ReplaySSM, its pool keeps count of each layer's rings."
        )
    served: list[str] = [phase for phase in ("prefill", "decode", "verify") if phase in phases]
    try:
        check_pool(states.temporal)
        kernel.rehearse(served, states, layer)
    except REFUSALS as error:
        SGLANG.hand_back(type(backend).__name__, error)
        return []
    if served:
        SGLANG.announce(f"{described(kernel.name, states.temporal)}; {', '.join(served)}")
    return served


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
    kernel = backend.kernel_dispatcher.decode_kernel
    if not (isinstance(kernel, DeltaKernel) and kernel.fuses and isinstance(mixed_qkv, torch.Tensor)):
        return original(backend, layer, forward_batch, mixed_qkv, a, b, **more)
    states, slots = backend.state_layer_cache(layer.layer_id), backend.forward_metadata.mamba_cache_indices
    try:
        o = kernel.fused_decode(layer, states, slots, mixed_qkv, a, b)
    except REFUSALS as error:
        SGLANG.hand_back("the convolution of decode", error)
        return original(backend, layer, forward_batch, mixed_qkv, a, b, **more)
    backend._track_mamba_state_decode(forward_batch, states.conv[0], states.temporal, slots, layer.layer_id)
    return o


def _takes_snapshot(original: Callable[[Any], bool], kernel: Any) -> bool:
    """Or else SGLang wants the state before every chunk."""
    return isinstance(kernel, DeltaKernel) or original(kernel)
