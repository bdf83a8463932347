"""One step of a KDA or a Gated DeltaNet layer, from what lies after its projections to what lies before the last.

vLLM puts a step's decodes first and its prompts after them. Draft tokens may lie anywhere among those.
"""

from abc import abstractmethod
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch
from vllm import envs
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update

from cula_kernels.integrations.serving import DeltaFunctions, described, split_qkv
from cula_kernels.integrations.vllm.layer import NULL_SLOT, Cache, ServedLayer


class StepTokens(NamedTuple):
    """Each is `[1, tokens, ...]`."""

    projections: tuple[torch.Tensor, ...]
    """The channels of q, k and v: in one tensor, or in three."""
    g: torch.Tensor
    beta: torch.Tensor
    gate: torch.Tensor | None
    """None if the layer takes the norm itself."""
    out: torch.Tensor

    def at(self, where: slice | torch.Tensor) -> "StepTokens":
        others = (None if each is None else each[:, where] for each in self[1:])
        return StepTokens._make((tuple(each[:, where] for each in self.projections), *others))

    def qkv(self, pool: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if len(self.projections) == 1:
            return split_qkv(self.projections[0], pool)
        return tuple(each.unflatten(2, (pool.shape[1], -1)) for each in self.projections)


class DeltaLayer(ServedLayer):
    cula_pool_place = 1
    cula_functions: ClassVar[DeltaFunctions]

    @abstractmethod
    def cula_gates(self) -> dict[str, Any]:
        """The keywords that say what q, k, g and beta are."""

    def cula_norm(self) -> Any:
        return self.o_norm

    def cula_filter(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The convolution's weight and bias."""
        return self.conv1d.weight[:, 0], self.conv1d.bias

    def cula_journal(self, metadata: Any, cache: Cache, slots: torch.Tensor) -> dict[str, Any]:
        """More keywords for decode."""
        return {}

    def cula_step(self, tokens: StepTokens) -> bool:
        """False if the step is vLLM's to take."""
        metadata = self.cula_metadata(tokens.out.shape[1], tokens)
        if self.cula_is_served and metadata is not None:
            self.cula_run(tokens, metadata, self.kv_cache)
        return bool(self.cula_is_served)

    def cula_run(self, tokens: StepTokens, metadata: Any, cache: Cache) -> None:
        if not metadata.num_spec_decodes:
            self.cula_advance(tokens, metadata, cache)
        elif not (metadata.num_prefills or metadata.num_decodes):
            self.cula_verify(tokens, metadata, cache)
        else:
            for where, take in (
                (metadata.spec_token_indx, self.cula_verify),
                (metadata.non_spec_token_indx, self.cula_advance),
            ):
                take(own := tokens.at(where), metadata, cache)
                tokens.out[:, where] = own.out

    def cula_advance(self, tokens: StepTokens, metadata: Any, cache: Cache) -> None:
        """Prefill leaves zeros for the tokens before its first prompt, so decode comes second."""
        (weight, bias), pool = self.cula_filter(), cache[1]
        slots, decodes = metadata.non_spec_state_indices_tensor, metadata.num_decodes
        shared = {
            "conv_state": _histories(cache)[..., : weight.shape[1] - 1],
            "conv_weight": weight,
            "conv_bias": bias,
        }
        if metadata.num_prefills:
            bounds, checkpoint = metadata.non_spec_query_start_loc, metadata.checkpoint
            rows = slice(decodes, len(bounds) - 1)
            self.cula_functions.prefill(
                *(*tokens.qkv(pool), tokens.g, tokens.beta, pool, slots[rows], bounds[decodes:]),
                has_state=metadata.has_initial_state[rows],
                checkpoint_offsets=checkpoint and checkpoint.checkpoint_offsets[rows, None],
                checkpoint_indices=checkpoint and checkpoint.state_indices[rows, None],
                batch_invariant=envs.VLLM_BATCH_INVARIANT,
                **shared | self.cula_keywords(tokens),
            )
        if decodes := min(decodes, tokens.out.shape[1]):
            own, slots = tokens.at(slice(decodes)), slots[:decodes]
            self.cula_functions.decode(
                *(*own.qkv(pool), own.g, own.beta, pool, slots),
                **shared | self.cula_keywords(own) | self.cula_journal(metadata, cache, slots),
            )

    def cula_verify(self, tokens: StepTokens, metadata: Any, cache: Cache) -> None:
        """The convolution is vLLM's, whose states keep the inputs of draft tokens in a form of their own."""
        count, pool = metadata.num_spec_decodes, cache[1]
        slots, accepted = metadata.spec_state_indices_tensor[:count], metadata.num_accepted_tokens[:count]
        bounds = metadata.spec_query_start_loc[: count + 1]
        mixed = (tokens.projections[0] if len(tokens.projections) == 1 else torch.cat(tokens.projections, 2))[
            0
        ]
        convolved = causal_conv1d_update(
            *(mixed, _histories(cache), *self.cula_filter(), "silu"),
            conv_state_indices=slots[:, 0],
            num_accepted_tokens=accepted,
            query_start_loc=bounds,
            max_query_len=slots.shape[1],
            out=mixed.new_empty(mixed.shape),
        )
        self.cula_functions.verify_states(
            *(*split_qkv(convolved[None], pool), tokens.g, tokens.beta, pool, slots),
            accepted=accepted,
            cu_seqlens=bounds,
            **self.cula_keywords(tokens),
        )

    def cula_keywords(self, tokens: StepTokens) -> dict[str, Any]:
        keywords = self.cula_gates() | {"out": tokens.out, "null_slot": NULL_SLOT}
        if tokens.gate is not None:
            norm = self.cula_norm()
            keywords |= {"output_gate": tokens.gate, "norm_weight": norm.weight}
            keywords |= {"norm_eps": norm.eps, "gate_activation": norm.activation}
        return keywords

    def cula_rehearse(self, cache: Cache, *inputs: Any) -> str:
        (tokens,), rows = inputs, self.cula_most_sequences
        padding = torch.full((rows + 2,), NULL_SLOT, dtype=torch.int32, device=tokens.out.device)
        step = SimpleNamespace(
            num_prefills=rows,
            non_spec_state_indices_tensor=padding,
            non_spec_query_start_loc=padding.new_zeros(rows + 3),
            has_initial_state=padding.bool(),
            write_pos_d=padding.clone(),
            is_flush_d=padding.to(torch.int8),
            replayssm_seq_lens_d=None,
            replayssm_align_block_size=0,
            num_spec_decodes=1,
            spec_state_indices_tensor=padding.new_full((1, self.cula_drafts + 1), NULL_SLOT),
            spec_query_start_loc=padding.new_zeros(2),
            num_accepted_tokens=padding + 1,
        )
        # A second token may lie less aligned than the first, and then needs another kernel.
        kept = SimpleNamespace(checkpoint_offsets=padding, state_indices=padding)
        for step.num_decodes, step.checkpoint in ((1, kept), (2, None)):
            self.cula_advance(tokens, step, cache)
        served = ["prefill", "decode with a journal" if len(cache) > 2 else "decode"]
        if self.cula_drafts and not getattr(self, "use_recoverssm", False):
            self.cula_verify(tokens, step, cache)
            served.append("drafts")
        return f"{described(self.cula_functions.name, cache[1])}; {', '.join(served)}"


def _histories(cache: Cache) -> torch.Tensor:
    """The convolution's states, as `[slots, C, inputs]`."""
    return cache[0] if is_conv_state_dim_first() else cache[0].mT
