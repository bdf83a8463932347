"""Register a subclass with vLLM just before it first builds a layer, so that no other model's code is imported."""

import inspect
from functools import cache
from importlib import import_module
from typing import Any, Final

from cula_kernels.integrations.engine import Engine, is_switched_on

VLLM: Final = Engine("vLLM", "0.36.0")

_MAMBA: Final = "vllm.model_executor.layers.mamba"
_MIXINS: Final = {
    f"{_MAMBA}.gdn.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention": "models.QwenLayer",
    f"{_MAMBA}.gdn.olmo_gdn_linear_attn.OlmoHybridGatedDeltaNetAttention": "models.QwenLayer",
    f"{_MAMBA}.gdn.kimi_gdn_linear_attn.KimiGatedDeltaNetAttention": "models.KimiLayer",
    "vllm.models.kimi_k3.nvidia.kda.KimiK3DeltaAttention": "models.KimiK3Layer",
    "vllm.models.glm5next.common.kda.Glm5NextLinearAttention": "models.GlmLayer",
    "vllm.model_executor.models.bailing_moe_v3.BailingMoeV3KimiDeltaAttention": "models.LingLayer",
    f"{_MAMBA}.linear.bailing_linear_attn.BailingMoELinearAttention": "lightning.LightningLayer",
}
_FAMILIES: Final = {
    *_MIXINS,
    f"{_MAMBA}.gdn.base.GatedDeltaNetAttention",
    f"{_MAMBA}.linear.base.LinearAttention",
}
"""Any class that derives from one of these is a linear-attention layer."""


@cache
def hook_layers() -> None:
    if not (is_switched_on("CULA_VLLM") and VLLM.knows(import_module("vllm").__version__)):
        return
    # As a variable of vLLM's own it reaches Ray's workers, and keeps the graphs compiled with us from the stock ones.
    import_module("vllm.envs").environment_variables["CULA_VLLM"] = lambda: True
    registry = import_module("vllm.model_executor.custom_op")
    new = registry.PluggableLayer.__new__

    def new_layer(cls: type, *args: Any, **kwargs: Any) -> Any:
        if _FAMILIES.intersection(map(_path, cls.__mro__)):
            _offer(cls, registry)
        return new(cls, *args, **kwargs)

    registry.PluggableLayer.__new__ = staticmethod(new_layer)


def _path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _offer(cls: type, registry: Any) -> None:
    taken = registry.op_registry_oot.get(cls.__name__)
    if taken is not None and taken.__module__ == __name__ and (cls is taken or cls in taken.__bases__):
        return
    if taken is not None:
        VLLM.hand_back(cls.__name__, f"another plugin has replaced it with {_path(taken)}.")
    elif _path(cls) not in _MIXINS:
        VLLM.hand_back(cls.__name__, f"the plugin does not know {_path(cls)}.")
    else:
        module, name = _MIXINS[_path(cls)].split(".")
        mixin = getattr(import_module(f"{__package__}.{module}"), name)
        for method in mixin.cula_hooks:
            VLLM.require(cls, method, [*inspect.signature(getattr(mixin, method)).parameters])
        served = type(cls.__name__, (mixin, cls), {"__module__": __name__})
        registry.PluggableLayer.register_oot(served, name=cls.__name__)
