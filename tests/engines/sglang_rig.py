"""SGLang's real attention backends, pools and batches. The model runners are those of its own test kit."""

# ruff: noqa: E402

import argparse
from contextlib import nullcontext
from importlib import import_module
from itertools import accumulate
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

from tests.engines import host
from tests.engines.host import DEVICE, DTYPE

host.hollow_out("torchvision", "sgl_kernel")
if host.IS_SIMULATED:
    torch.cpu.device, torch.Tensor.pin_memory = nullcontext, torch.Tensor.clone
    host.mend_the_interpreter("sglang.kernels.ops")

from sglang.srt.plugins import load_plugins

load_plugins()

from sglang.kernels.ops.attention import triton_gdn_fused_proj
from sglang.srt.arg_groups.overrides import resolving_view
from sglang.srt.layers.attention import hybrid_linear_attn_backend
from sglang.srt.layers.attention.linear import gdn_backend, selection
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend
from sglang.srt.layers.attention.linear.lightning_backend import LightningAttentionBackend
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.plugins.hook_registry import HookRegistry  # noqa: F401
from sglang.srt.runtime_context import get_context, get_model
from sglang.srt.server_args import ServerArgs

# SGLang imports it only where it finds a card.
gdn_backend.fused_qkv_split_gdn_prefill = triton_gdn_fused_proj.fused_qkv_split_gdn_prefill
hybrid_linear_attn_backend._REPLAY_USE_PTX = not host.IS_SIMULATED

SLOTS, SIZE, DRAFTS = 7, 128, 4
KIT = "sglang.test.kits.attention_unittest.attention_methods"
BACKENDS = {"kda": KDAAttnBackend, "gdn": GDNAttnBackend, "lightning": LightningAttentionBackend}


class Row(NamedTuple):
    """One request in a step. Its slot is also its row of the request table, and 0 is padding."""

    slot: int
    known: int
    new: int
    track: tuple = ()
    """A length, and the slot for the state at the last multiple of 64 before it."""


PADDING = Row(0, 0, 1)


def resolved(flags, model="dummy"):
    """The settings that SGLang makes of a command line."""
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    arguments = ServerArgs.from_cli_args(parser.parse_args(["--model-path", model, *flags]))
    arguments.resolve_once()
    return {name: getattr(resolving_view(arguments), name) for name in ServerArgs.__struct_fields__}


def integers(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


class Backend:
    """The linear-attention backend of a model with one layer, as SGLang builds it for these flags."""

    def __init__(
        self,
        kind,
        flags=(),
        *,
        topk=1,
        heads=None,
        size=SIZE,
        lower_bound=None,
        settings=None,
        layer=(),
        slots=SLOTS,
        **pool,
    ):
        self.kind, self.topk, self.slots = kind, topk, slots
        heads, value_heads = heads or ((1, 2) if kind == "gdn" else (2, 2))
        self.runner = runner = self._runner(heads, value_heads, size, pool | {"speculative_eagle_topk": topk})
        self.settings = {name: x for name, x in resolved(flags).items() if name.startswith("linear_attn_")}
        self.settings |= {"speculative_eagle_topk": topk} | (settings or {})
        torch.manual_seed(0)
        channels, gates = (2 * heads + value_heads) * size, value_heads * (size if kind == "kda" else 1)
        self.layer = RadixLinearAttention(
            *(0, heads, heads, value_heads, size, size, size),
            conv_weights=(torch.randn(channels, 4) / 2).to(DEVICE, torch.float32 if kind == "kda" else DTYPE),
            A_log=(torch.randn((1, 1, value_heads, 1) if kind == "kda" else value_heads) / 2).to(DEVICE),
            dt_bias=(torch.randn(gates) - 3).to(DEVICE),
            lower_bound=lower_bound,
        )
        vars(self.layer).update(k_scale=None, scaling=size**-0.5, tp_q_head_num=heads, v_head_dim=size)
        vars(self.layer).update(layer)
        runner.model, self.widths = self.layer, (channels, gates, value_heads)
        self.runner.req_to_token_pool.req_index_to_mamba_index_mapping[: slots + 1] = integers(
            [-1, *range(1, slots + 1)]
        )

    def _runner(self, heads, value_heads, size, pool):
        kit, name = (
            import_module(f"{KIT}.{self.kind}_attention"),
            self.kind.upper().replace("LIGHTNING", "Lightning"),
        )
        case = SimpleNamespace(
            backend="triton",
            forward_mode=ForwardMode.TARGET_VERIFY,
            input_lens=[DRAFTS],
            batch_size=self.slots,
            page_size=1,
            num_heads=heads,
            num_k_heads=heads,
            num_v_heads=value_heads,
            **dict.fromkeys(
                ("mis_delimiter_indices", "linear_attn_prefill_backend", "linear_attn_verify_backend")
            ),
        )
        config = getattr(kit, f"Tiny{name}ModelConfig")(num_heads=heads, head_dim=size, context_len=16)
        sizes = {} if self.kind == "lightning" else {"head_k_dim": size, "head_v_dim": size}
        shape, width = (
            (kit.KimiLinearStateShape, "conv_kernel_size")
            if self.kind == "kda"
            else (kit.Mamba2StateShape, "conv_kernel")
        )
        create, new_pool = shape.create, kit.HybridReqToTokenPool
        with (
            mock.patch.object(shape, "create", lambda **each: create(**each | {width: 4})),
            mock.patch.object(kit, "HybridReqToTokenPool", lambda **each: new_pool(**each | pool)),
        ):
            return getattr(kit, f"Mock{name}ModelRunner")(
                case=case,
                model_config=config,
                dtype=DTYPE,
                device=DEVICE,
                max_context_len=16,
                head_dim=size,
                **sizes,
            )

    def build(self):
        get_context().override_server_args(**self.settings, _mamba_cache_chunk_size=64).install()
        chosen = selection.select_linear_attn_backends(
            launch=selection.LinearAttnLaunch.from_published(),
            model=selection.LinearAttnModelFacts(
                family=getattr(
                    selection.LinearAttnFamily, self.kind.upper(), selection.LinearAttnFamily.OTHER
                )
            ),
            platform=selection.LinearAttnPlatformFacts.probe(),
        )
        with get_model().override(linear_attn_backends=chosen):
            self.backend = BACKENDS[self.kind](self.runner)
        self.states = self.backend.state_layer_cache(0)
        return self

    def batch(self, rows, mode, tree=None, bucket=0):
        """With a `bucket`, it is prepared as for a prefill graph of that many tokens."""
        lengths, known = [row.new for row in rows], [row.known for row in rows]
        totals = [row.known + row.new for row in rows]
        batch = ForwardBatch(
            forward_mode=ForwardMode[mode],
            batch_size=len(rows),
            input_ids=integers([0] * sum(lengths), torch.int64),
            req_pool_indices=integers([row.slot for row in rows], torch.int64),
            seq_lens=integers(totals),
            seq_lens_cpu=torch.tensor(totals),
            seq_lens_sum=sum(totals),
            out_cache_loc=None,
        )
        if mode == "EXTEND":
            batch.extend_seq_lens, batch.extend_seq_lens_cpu = integers(lengths), lengths
            batch.extend_prefix_lens, batch.extend_prefix_lens_cpu = integers(known), known
            batch.extend_start_loc, batch.extend_num_tokens = (
                integers([0, *accumulate(lengths[:-1])]),
                sum(lengths),
            )
        if any(row.track for row in rows):
            tracks = [row.track or (0, 0) for row in rows]
            batch.mamba_track_mask = integers([bool(row.track) for row in rows], torch.bool)
            batch.mamba_track_seqlens, batch.mamba_track_indices = integers(
                tracks, torch.int64
            ).T.contiguous()
        if mode == "TARGET_VERIFY":
            children, siblings = (integers([each] * len(rows)) for each in tree) if tree else (None, None)
            batch.spec_info = SimpleNamespace(
                draft_token_num=DRAFTS, retrieve_next_token=children, retrieve_next_sibling=siblings
            )
        if bucket:
            batch.extend_num_tokens, batch.positions = bucket, batch.input_ids.new_zeros(bucket)
            self.backend.init_prefill_graph_metadata(batch)
        else:
            self.backend.init_forward_metadata(batch)
        if tree and mode == "TARGET_VERIFY":
            # As a graph's table begins. Nothing writes a padded row's, and the stock kernel follows what it finds.
            self.backend.forward_metadata.retrieve_parent_token.zero_()
        return batch

    def inputs(self, tokens, mode):
        def randn(width):
            return torch.randn(tokens, width, generator=torch.Generator().manual_seed(tokens + width)).to(
                DEVICE, DTYPE
            )

        mixed, a, b = map(randn, self.widths)
        if self.kind == "lightning":
            return [each.float().unflatten(1, (b.shape[1], -1)) for each in mixed.chunk(3, 1)]
        if self.kind == "gdn":
            return mixed, a, b.flip(0)
        return mixed, a if mode == "DECODE" else a[None].unflatten(2, (b.shape[1], -1)), b[None]

    def forward(self, batch, inputs):
        """The output, as `[tokens, channels]`."""
        step = self.backend.forward_decode if batch.forward_mode.is_decode() else self.backend.forward_extend
        with torch.inference_mode():
            o = (
                step(*inputs, self.layer, batch)
                if self.kind == "lightning"
                else step(self.layer, batch, *inputs)
            )
        return o.reshape(len(inputs[0]), -1)

    def commit(self, last_accepted):
        hybrid = object.__new__(hybrid_linear_attn_backend.HybridLinearAttnBackend)
        hybrid.linear_attn_backend = self.backend
        hybrid.update_mamba_state_after_mtp_verify(integers(last_accepted, torch.int64), None, None, None)
