"""Our Lightning kernels in place of SGLang's `seg_la`. It keeps its states as `[K, V]`, and has positive slopes."""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch

from cula_kernels.integrations.serving import REFUSALS
from cula_kernels.integrations.sglang import SGLANG
from cula_kernels.lightning.api import lightning_decode, lightning_prefill, lightning_verify_states


class LightningKernel:
    name = "Lightning"

    def __init__(self, backend: Any, is_deterministic: bool) -> None:
        self._stock, self._is_deterministic = backend._linear_attention_entry, is_deterministic
        self._rates = [-slopes.flatten() for slopes in backend.tp_slope]
        self.phases: Collection[str] = ()

    def attend(
        self, q: Any, k: Any, v: Any, pool: Any, slots: Any, metadata: Any, layer: Any, **more: Any
    ) -> Any:
        """The arguments of `_linear_attention_entry`."""
        phase = (
            "verify"
            if more.get("temp_cache") is not None
            else "prefill"
            if metadata.num_prefills
            else "decode"
        )
        if phase in self.phases:
            try:
                return self._run(phase, (q, k, v), pool, slots, metadata, layer, more)
            except REFUSALS as error:
                SGLANG.hand_back(f"some calls of Lightning's {phase}", error)
        return self._stock(q, k, v, pool, slots, metadata, layer, **more)

    def rehearse(self, phases: Collection[str], states: Any, _: None) -> None:
        """SGLang's models hand over q, k and v in fp32."""
        pool, kept = states.temporal, getattr(states, "intermediate_ssm", None)
        qkv = tuple(pool.new_zeros(3, 1, *pool.shape[1:3], dtype=torch.float32))
        padding, layer = pool.new_full((1,), -1, dtype=torch.int32), SimpleNamespace(layer_id=0, scaling=None)
        step = SimpleNamespace(
            num_prefills=1, query_start_loc=padding.new_zeros(2), has_initial_states=padding.bool()
        )
        for phase in phases:
            self._run(
                phase,
                qkv,
                pool,
                padding,
                step,
                layer,
                {"temp_cache": kept, "intermediate_state_indices": padding},
            )

    def _run(
        self,
        phase: str,
        qkv: tuple[Any, ...],
        pool: Any,
        slots: Any,
        metadata: Any,
        layer: Any,
        more: dict[str, Any],
    ) -> torch.Tensor:
        rows = len(slots) if phase == "verify" else 1
        q, k, v = (each.unflatten(0, (rows, -1)) for each in qkv)
        arguments, scale = (q, k, v, self._rates[layer.layer_id], pool.mT), layer.scaling
        if phase == "decode":
            o = lightning_decode(*arguments, slots, scale=scale)
        elif phase == "verify":
            kept, indices = more["temp_cache"][:, : q.shape[1]].mT, more["intermediate_state_indices"][:rows]
            o = lightning_verify_states(
                *arguments, slots, scale=scale, token_states=kept, token_indices=indices
            )
        else:
            count, offsets = metadata.num_prefills, more.get("track_lens")
            o = lightning_prefill(
                *(*arguments, slots[:count], metadata.query_start_loc),
                has_state=metadata.has_initial_states,
                checkpoint_offsets=None if offsets is None else offsets[:count, None],
                checkpoint_indices=None if offsets is None else more["track_state_indices"][:count, None],
                scale=scale,
                batch_invariant=self._is_deterministic,
            )
        return o.flatten(0, 1)
