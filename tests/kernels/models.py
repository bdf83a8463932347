"""Small, randomly initialised copies of every model in transformers that calls fla, and fla's own KDA model."""

import dataclasses

import torch

from examples import model_speed

KDA = "chunk_kda", "fused_recurrent_kda"
GDN = "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"
MODELS = {
    "bailing_hybrid": ("BailingHybridForCausalLM", KDA),
    "glm5_next": ("Glm5NextForConditionalGeneration", KDA),
    "kimi_linear": ("KimiLinearForCausalLM", KDA),
    "lara_mini": ("LaraMiniForCausalLM", GDN),
    "olmo_hybrid": ("OlmoHybridForCausalLM", GDN),
    "qwen3_5": ("Qwen3_5ForCausalLM", GDN),
    "qwen3_5_moe": ("Qwen3_5MoeForCausalLM", GDN),
    "qwen3_next": ("Qwen3NextForCausalLM", GDN),
    "qwen4": ("Qwen4ForCausalLM", GDN),
    "qwen4_exp": ("Qwen4ExpForCausalLM", GDN),
    "qwen4_moe": ("Qwen4MoeForCausalLM", GDN),
    "fla-kda": (None, KDA),
}
"""By its folder in transformers: the class, and the two functions of fla that it calls."""

SETTINGS = {
    "vocab_size": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "mlp_layer_types": ["dense"] * 2,
    **dict.fromkeys(("hidden_size", "linear_key_head_dim", "linear_value_head_dim"), 128),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 256),
    **dict.fromkeys(
        ("num_attention_heads", "num_key_value_heads", "linear_num_heads", "linear_num_value_heads"), 2
    ),
    **dict.fromkeys(("linear_num_key_heads", "n_group", "topk_group", "indexer_kv_heads"), 1),
    "indexer_n_heads": 2,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    # Every token goes to every expert, so that no rounding changes a route.
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"), 2),
}
"""Each configuration takes those that it has."""


def build(name):
    if name == "fla-kda":
        return model_speed.build(name, layers=2, heads=2)
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, MODELS[name][0])
    text = kind.config_class.sub_configs.get("text_config", kind.config_class)
    settings = {each.name: SETTINGS[each.name] for each in dataclasses.fields(text) if each.name in SETTINGS}
    if text is not kind.config_class:
        settings = {"text_config": settings, "vision_config": {"depth": 0, "out_hidden_size": 128}}
    # The grouped experts call operators that only CUDA has, which the simulator would lack.
    return kind(kind.config_class(**settings, experts_implementation="eager")).to("cuda", torch.bfloat16)
