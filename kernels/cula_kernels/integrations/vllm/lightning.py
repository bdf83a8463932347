"""The mixin for vLLM's Lightning layer. It gets q, k and v in fp32, with q scaled, and keeps its states as `[K, V]`."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from vllm import envs

from cula_kernels.integrations.serving import described
from cula_kernels.integrations.vllm.layer import NULL_SLOT, Cache, ServedLayer
from cula_kernels.lightning.api import lightning_decode, lightning_prefill, lightning_verify_states


class LightningLayer(ServedLayer):
    cula_pool_place = 0
    cula_hooks = ("_forward", "_prefill_and_mix_infer", "_decode_infer")

    @cached_property
    def cula_rates(self) -> torch.Tensor:
        return -self.tp_slope.flatten().to(next(self.parameters()).device, torch.float32)

    def _forward(self, hidden_states: Any, output: Any, positions: Any) -> None:
        self.cula_metadata(len(hidden_states), len(hidden_states))
        super()._forward(hidden_states, output, positions)

    def _prefill_and_mix_infer(
        self, q: Any, k: Any, v: Any, kv_cache: Any, state_indices_tensor: Any, attn_metadata: Any
    ) -> Any:
        if not self.cula_is_served:
            return super()._prefill_and_mix_infer(q, k, v, kv_cache, state_indices_tensor, attn_metadata)
        return self.cula_run((q[None], k[None], v[None]), kv_cache.mT, attn_metadata)

    def _decode_infer(
        self, q: Any, k: Any, v: Any, kv_cache: Any, state_indices_tensor: Any, attn_metadata: Any
    ) -> Any:
        if not self.cula_is_served:
            return super()._decode_infer(q, k, v, kv_cache, state_indices_tensor, attn_metadata)
        return self.cula_run((q[None], k[None], v[None]), kv_cache.mT, attn_metadata)

    def cula_run(self, qkv: tuple[torch.Tensor, ...], pool: torch.Tensor, metadata: Any) -> torch.Tensor:
        """vLLM has cleared the states of new sequences. Prefill zeros the decodes' outputs, so it comes first."""
        out, decodes = qkv[2].new_empty(qkv[2].shape), metadata.num_decodes
        shared: dict[str, Any] = {"scale": 1.0, "null_slot": NULL_SLOT}
        if metadata.num_prefills:
            slots, checkpoint = metadata.state_indices_tensor_p, metadata.checkpoint
            lightning_prefill(
                *(
                    *qkv,
                    self.cula_rates,
                    pool,
                    slots,
                    metadata.query_start_loc[decodes : decodes + len(slots) + 1],
                ),
                checkpoint_offsets=checkpoint and checkpoint.checkpoint_offsets[:, None],
                checkpoint_indices=checkpoint and checkpoint.state_indices[:, None],
                batch_invariant=envs.VLLM_BATCH_INVARIANT,
                out=out,
                **shared,
            )
        if decodes:
            *qkv_own, shared["out"] = (each[:, : metadata.num_decode_tokens] for each in (*qkv, out))
            arguments = *qkv_own, self.cula_rates, pool, metadata.state_indices_tensor_d[:decodes]
            if metadata.num_accepted_tokens is None:
                lightning_decode(*arguments, **shared)
            else:
                lightning_verify_states(
                    *arguments,
                    accepted=metadata.num_accepted_tokens[:decodes],
                    cu_seqlens=metadata.query_start_loc_d[: decodes + 1],
                    **shared,
                )
        return out[0].flatten(1)

    def cula_rehearse(self, cache: Cache, *inputs: Any) -> str:
        (tokens,), pool, rows = inputs, cache[0].mT, self.cula_most_sequences
        qkv = tuple(pool.new_zeros(3, 1, tokens, *pool.shape[1:3], dtype=torch.float32))
        padding = pool.new_full((rows,), NULL_SLOT, dtype=torch.int32)
        step = SimpleNamespace(
            num_prefills=rows,
            num_decodes=1,
            num_decode_tokens=1,
            query_start_loc=padding.new_zeros(rows + 2),
            query_start_loc_d=padding.new_zeros(2),
            state_indices_tensor_p=padding,
            state_indices_tensor_d=padding,
            num_accepted_tokens=None,
            checkpoint=SimpleNamespace(checkpoint_offsets=padding, state_indices=padding),
        )
        self.cula_run(qkv, pool, step)
        if self.cula_drafts:
            step.state_indices_tensor_d = padding.new_full((1, self.cula_drafts + 1), NULL_SLOT)
            step.num_accepted_tokens = padding + 1
            self.cula_run(qkv, pool, step)
        return f"{described('Lightning', pool)}; prefill, decode{', drafts' if self.cula_drafts else ''}"
