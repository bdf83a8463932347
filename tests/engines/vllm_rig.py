"""vLLM's real layers, caches and metadata builders, as one rank of two has them. The model around them is made up."""

# ruff: noqa: E402

import tempfile
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import accumulate
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

from tests.engines import host
from tests.engines.host import DEVICE, DTYPE

host.hollow_out("torchvision")

import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum


class NoCard(Platform):
    _enum, device_name, device_type, dispatch_key, dist_backend = (
        PlatformEnum.OOT,
        "cpu",
        "cpu",
        "CPU",
        "gloo",
    )
    current_device = staticmethod(lambda: torch.device("cpu"))
    is_pin_memory_available = staticmethod(lambda: False)
    num_compute_units = staticmethod(lambda *_: 4)


if host.IS_SIMULATED:
    vllm.platforms.current_platform = NoCard()
    vars(torch.accelerator).update(empty_cache=lambda: None, device_index=nullcontext)
    host.mend_the_interpreter(
        "vllm.third_party.flash", "vllm.models.kimi_k3.nvidia.ops", "vllm.models.glm5next"
    )

from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.custom_op import op_registry_oot  # noqa: F401
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.workspace import init_workspace_manager

load_general_plugins()
init_workspace_manager(torch.device(DEVICE))
with set_current_vllm_config(VllmConfig()), tempfile.TemporaryDirectory() as folder:
    distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
    distributed.initialize_model_parallel(1, 1)
vars(distributed.get_tp_group()).update(world_size=2, rank_in_group=1, all_reduce=lambda x: x)

PREFIX, SLOTS = "model.layers.1.linear_attn", 16
MAMBA = "vllm.model_executor.layers.mamba"
COMMON = {"hidden_size": 64, "hidden_act": "silu", "rms_norm_eps": 1e-5}


def gdn(heads, value_heads, key_size=128, value_size=128, **more):
    return more | {
        "linear_num_key_heads": heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_size,
        "linear_value_head_dim": value_size,
        "linear_conv_kernel_dim": 4,
    }


def kimi(heads, **more):
    return {"linear_attn_config": {"head_dim": 128, "num_heads": heads, "short_conv_kernel_size": 4} | more}


QWEN = f"{MAMBA}.gdn.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention"
KIMI = f"{MAMBA}.gdn.kimi_gdn_linear_attn.KimiGatedDeltaNetAttention"
MODELS = {
    "qwen3.5": (QWEN, gdn(2, 4)),
    "qwen3-next": (QWEN, gdn(4, 8)),
    "olmo": (
        f"{MAMBA}.gdn.olmo_gdn_linear_attn.OlmoHybridGatedDeltaNetAttention",
        gdn(2, 2, 96, 192, linear_allow_neg_eigval=True),
    ),
    "kimi": (KIMI, kimi(4)),
    "kimi-k3": (
        "vllm.models.kimi_k3.nvidia.kda.KimiK3DeltaAttention",
        kimi(4, gate_lower_bound=-5.0, use_full_rank_gate=True, kda_layers=[1]),
    ),
    "glm": (
        "vllm.models.glm5next.common.kda.Glm5NextLinearAttention",
        {
            "linear_head_dim": 128,
            "linear_num_heads": 4,
            "linear_conv_kernel_dim": 4,
            "linear_lower_bound": -5.0,
        },
    ),
    "ling-3": (
        "vllm.model_executor.models.bailing_moe_v3.BailingMoeV3KimiDeltaAttention",
        {"head_dim": 128, "num_attention_heads": 4, "short_conv_kernel_size": 4, "no_kda_lora": True},
    ),
    "ling-2": (
        f"{MAMBA}.linear.bailing_linear_attn.BailingMoELinearAttention",
        {"head_dim": 128, "num_attention_heads": 4, "num_hidden_layers": 4, "group_norm_size": 2}
        | {"max_position_embeddings": 256, "use_bias": False, "use_qkv_bias": False},
    ),
}


class Settings(SimpleNamespace):
    """Whatever is not set is None."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)


class Row(NamedTuple):
    """One request in a step. A row with no slot is padding."""

    slot: int
    known: int
    new: int
    accepted: int = 0
    """If not 0 the new tokens are drafts, and so many of the last step's were accepted."""
    checkpoint: tuple = ()


PADDING = Row(0, 0, 0)


class Layer:
    """One layer with its cache. With `is_stock` it is made behind the back of vLLM's registry of plugins."""

    def __init__(
        self, model, is_stock=False, drafts=0, slots=SLOTS, sizes=None, dtype=DTYPE, ops=None, **cache
    ):
        path, own = MODELS[model]
        self.model, self.drafts, self.config = model, drafts, VllmConfig()
        config, text = self.config, SimpleNamespace(**COMMON | own | (sizes or {}))
        config.model_config = Settings(dtype=dtype, hf_text_config=text, hf_config=text, max_model_len=16384)
        config.compilation_config.custom_ops = ops or config.compilation_config.custom_ops
        if drafts:
            config.speculative_config = Settings(
                num_speculative_tokens=drafts, max_num_new_slots_for_drafting=0
            )
        config.scheduler_config.max_num_seqs = slots // 2
        vars(config.cache_config).update(mamba_block_size=16384, enable_prefix_caching=True, **cache)
        cls, arguments = resolve_name(path), (text, config, PREFIX)
        if model == "ling-3":
            arguments = text, None, 1, PREFIX, config.model_config, config.cache_config, drafts
        keywords = {"gqa_interleaved_layout": True} if model == "qwen3-next" else {}
        with self._building():
            self.layer = object.__new__(cls) if is_stock else cls.__new__(cls)
            self.layer.__init__(*arguments, **keywords)
            spec = self.layer.get_kv_cache_spec(config)
            self.builder = self.layer.get_attn_backend().get_builder_cls()(
                spec, [PREFIX], config, torch.device(DEVICE)
            )
        self.pages = torch.zeros(
            slots, 1, 1, -(-spec.page_size_bytes // 256) * 256, dtype=torch.int8, device=DEVICE
        )
        torch.manual_seed(0)
        for name, each in self.layer.named_parameters():
            scale = 0.5 if "conv" in name or each.ndim != 2 else each.shape[1] ** -0.5
            values = scale * torch.randn(each.shape) + ("norm" in name) - 3 * ("dt_bias" in name)
            each.requires_grad_(False).copy_(values.bfloat16())

    @contextmanager
    def _building(self):
        with ExitStack() as stack:
            stack.enter_context(set_current_vllm_config(self.config))
            stack.enter_context(torch.device(DEVICE))
            if self.model.startswith(("qwen", "olmo")):  # or its stock kernels keep no checkpoints
                stack.enter_context(mock.patch.object(NoCard, "is_cuda_alike", return_value=True))
            torch.set_default_dtype(self.config.model_config.dtype)
            stack.callback(torch.set_default_dtype, torch.float32)
            yield

    @property
    def is_ours(self):
        return hasattr(self.layer, "cula_is_served")

    def bind(self):
        """Every slot starts with what an earlier request might have left."""
        self.layer.bind_kv_cache(self.pages)
        torch.manual_seed(1)
        for states in self.layer.kv_cache[:2]:
            states.copy_(torch.randn(states.shape).bfloat16() / 8)

    def metadata(self, rows):
        def integers(values, device=DEVICE):
            return torch.tensor(values, dtype=torch.int32, device=device)

        bounds, totals = [0, *accumulate(row.new for row in rows)], [row.known + row.new for row in rows]
        slots = integers([[row.slot and row.slot + i for i in range(self.drafts + 1)] for row in rows])
        tokens = bounds[-1] + rows.count(PADDING)
        common = CommonAttentionMetadata(
            query_start_loc=integers(bounds),
            query_start_loc_cpu=integers(bounds, "cpu"),
            seq_lens=integers(totals),
            seq_lens_cpu_upper_bound=integers(totals, "cpu"),
            num_reqs=len(rows),
            num_actual_tokens=tokens,
            max_query_len=max(row.new for row in rows),
            max_seq_len=max(totals),
            block_table_tensor=slots,
            slot_mapping=slots.new_zeros(tokens).long(),
            is_prefilling=torch.tensor([row.new > 1 and not row.accepted for row in rows]),
            mamba_prefill_checkpoints={i: row.checkpoint for i, row in enumerate(rows) if row.checkpoint},
        )
        self.builder.mamba_aligned_state_indices, drafts = slots, {}
        if any(row.accepted for row in rows) or (self.drafts and self.model == "ling-2"):
            drafts["num_accepted_tokens"] = integers([row.accepted or 1 for row in rows])
            drafts["num_decode_draft_tokens_cpu"] = integers(
                [row.new - 1 if row.accepted else -1 for row in rows], "cpu"
            )
        return self.builder.build(0, common, **drafts)

    def forward(self, x, metadata):
        """`metadata` is None in a run that only measures memory."""
        x = x.to(self.config.model_config.dtype)
        positions, out = torch.arange(len(x), device=x.device), torch.zeros_like(x)
        with (
            set_current_vllm_config(self.config),
            set_forward_context(metadata and {PREFIX: metadata}, self.config),
            torch.inference_mode(),
        ):
            if self.model.startswith("ling"):
                self.layer(x, *((positions, out) if self.model == "ling-3" else (out, positions)))
                return out
            return self.layer(x) if self.model.startswith(("qwen", "olmo")) else self.layer(x, positions)
