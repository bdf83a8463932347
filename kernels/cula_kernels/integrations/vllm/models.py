"""A mixin for each of vLLM's KDA and Gated DeltaNet layers. Their methods keep the names of vLLM's parameters."""

from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.mamba.ops.ssu_dispatch import plan_replayssm_decode

from cula_core.errors import UnsupportedError
from cula_kernels.api import new_journal
from cula_kernels.integrations.serving import GDN, KDA, raw_gates
from cula_kernels.integrations.vllm.delta import DeltaLayer, StepTokens
from cula_kernels.integrations.vllm.hooks import VLLM
from cula_kernels.integrations.vllm.layer import Cache
from cula_kernels.runtime.norm import normalise_output


class QwenLayer(DeltaLayer):
    """Qwen3-Next, Qwen3.5 and OLMo-Hybrid. With `--use-replayssm`, our journal lies where vLLM's rings would."""

    cula_functions = GDN
    cula_hooks = ("_forward_core", "_forward_core_fused_norm", "_warmup_prefill_kernels")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.activation not in ("silu", "swish"):
            self.cula_hand_back(f"its convolution ends in {self.activation}, and ours in SiLU.")
        elif self.use_replayssm_trackers:
            self.cula_hand_back(
                "with draft tokens, --use-replayssm has vLLM itself advance each layer's rings."
            )
        elif not self.gqa_interleaved_layout and self.quant_config is None:
            # Despite its name, this hands every step the norm's gate. A quantised model fuses its norm elsewhere.
            self.enable_fused_gdn_spec_decode = True

    def cula_gates(self) -> dict[str, Any]:
        return raw_gates(self.A_log, self.dt_bias) | {"allow_neg_eigval": self.beta_scale == 2}

    def cula_norm(self) -> Any:
        return self.norm

    def cula_journal(self, metadata: Any, cache: Cache, slots: torch.Tensor) -> dict[str, Any]:
        """vLLM's plan says when a slot's rings count as empty, and when its state must be in the pool."""
        if not self.use_replayssm:
            return {}
        _, pool, first_ring, key_ring, last_ring, trackers = cache
        size = new_journal("gdn", pool[:0], key_heads=key_ring.shape[1], drafts=False).shape[1]
        if 4 * size > (room := trackers.data_ptr() - first_ring.data_ptr()):
            raise UnsupportedError(
                f"a journal takes {4 * size} bytes a slot, but the rings have {room}; raise --replayssm-buffer-len."
            )
        offset = first_ring.storage_offset() * first_ring.element_size() // 4
        journal = last_ring.as_strided((len(pool), size), (last_ring.stride(0), 1), offset)
        if self._plans_replayssm_decode:
            plan_replayssm_decode(
                *(trackers[:, 0], slots, metadata.write_pos_d, metadata.is_flush_d),
                buffer_len=self.replayssm_buffer_len,
                seq_lens=metadata.replayssm_seq_lens_d,
                align_block_size=metadata.replayssm_align_block_size,
            )
        rows = slice(len(slots))
        return {
            "journal": journal,
            "has_journal": metadata.write_pos_d[rows],
            "flush": metadata.is_flush_d[rows],
        }

    def cula_run(self, tokens: StepTokens, metadata: Any, cache: Cache) -> None:
        super().cula_run(tokens, metadata, cache)
        if self.use_replayssm and self._plans_replayssm_decode and metadata.num_prefills:
            self._replayssm_ring_start.index_fill_(0, metadata.prefill_state_indices.long(), 0)

    def _forward_core(self, mixed_qkv: Any, b: Any, a: Any, core_attn_out: Any) -> None:
        if not self.cula_step(StepTokens((mixed_qkv[None],), a[None], b[None], None, core_attn_out[None])):
            super()._forward_core(mixed_qkv, b, a, core_attn_out)

    def _forward_core_fused_norm(
        self, mixed_qkv: Any, b: Any, a: Any, output_gate: Any, core_attn_out: Any
    ) -> None:
        tokens = StepTokens((mixed_qkv[None],), a[None], b[None], output_gate[None], core_attn_out[None])
        if not self.cula_step(tokens):
            super()._forward_core_fused_norm(mixed_qkv, b, a, output_gate, core_attn_out)

    def _warmup_prefill_kernels(self, qkv_or_qkvz: Any, v_dim: int) -> None:
        """A run with no cache that has the norm's gate ends here, before it reaches the method above."""
        if self.cula_is_served:
            g = qkv_or_qkvz.new_zeros(len(qkv_or_qkvz), len(self.A_log))
            gate, out = g.new_zeros(2, *g.shape, self.head_v_dim)
            self._forward_core_fused_norm(qkv_or_qkvz, g, g.clone(), gate, out)
        else:
            super()._warmup_prefill_kernels(qkv_or_qkvz, v_dim)


class KimiLayer(DeltaLayer):
    cula_functions = KDA
    cula_hooks = ("_forward",)

    def cula_gates(self) -> dict[str, Any]:
        return raw_gates(self.A_log, self.dt_bias, self.gate_lower_bound)

    @eager_break_during_capture
    def _forward(self, mixed_qkv: Any, g1: Any, g2: Any, beta: Any, core_attn_out: Any) -> None:
        if not self.cula_step(StepTokens((mixed_qkv[None],), g1, beta, g2[None], core_attn_out)):
            super()._forward(mixed_qkv, g1, g2, beta, core_attn_out)


class KimiK3Layer(KimiLayer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_recoverssm:
            VLLM.hand_back(
                "draft tokens", "with --use-replayssm, vLLM commits those of all layers in one launch."
            )

    def cula_verify(self, tokens: StepTokens, metadata: Any, cache: Cache) -> None:
        if not self.use_recoverssm:
            super().cula_verify(tokens, metadata, cache)
            return
        bounds, norm = metadata.spec_query_start_loc[: metadata.num_spec_decodes + 1], self.o_norm
        inputs = tokens.projections[0][0], tokens.g, tokens.beta, self.cula_filter()[0]
        o = self._recoverssm_verify(metadata, *inputs, bounds, tokens.out)
        tokens.out.copy_(normalise_output(o, tokens.gate, norm.weight, norm.eps, norm.activation))


class GlmLayer(DeltaLayer):
    cula_functions = KDA
    cula_hooks = ("_forward",)
    _norm_in_forward = True

    def cula_gates(self) -> dict[str, Any]:
        return raw_gates(self.A_log, self.dt_bias, self.kda_lower_bound)

    @eager_break_during_capture
    def _forward(self, qkv_proj_states: Any, g1: Any, beta: Any, core_attn_out: Any, g2: Any) -> None:
        if not self.cula_step(StepTokens((qkv_proj_states[None],), g1, beta, g2[None], core_attn_out)):
            super()._forward(qkv_proj_states, g1, beta, core_attn_out, g2)


class LingLayer(DeltaLayer):
    """Ling 3's KDA. It hands over finished gates, and has a convolution each for q, k and v."""

    cula_functions = KDA
    cula_hooks = ("_forward",)
    cula_joined: torch.Tensor | None = None

    def cula_gates(self) -> dict[str, Any]:
        return {"use_qk_l2norm_in_kernel": True}

    def cula_filter(self) -> tuple[torch.Tensor, None]:
        """The three weights become views of one tensor, so that loading new ones renews it."""
        weights = [each.weight for each in (self.q_conv1d, self.k_conv1d, self.v_conv1d)]
        if self.cula_joined is None or self.cula_joined.data_ptr() != weights[0].data_ptr():
            with torch.inference_mode(False):
                self.cula_joined = torch.cat([each.detach() for each in weights])
                for weight, part in zip(weights, self.cula_joined.chunk(3), strict=True):
                    weight.data = part
        return self.cula_joined[:, 0], None

    def _forward(
        self,
        q_proj_states: Any,
        k_proj_states: Any,
        v_proj_states: Any,
        g1: Any,
        beta: Any,
        core_attn_out: Any,
    ) -> None:
        projections = q_proj_states, k_proj_states, v_proj_states
        if not self.cula_step(
            StepTokens(tuple(each[None] for each in projections), g1, beta, None, core_attn_out)
        ):
            super()._forward(*projections, g1, beta, core_attn_out)
