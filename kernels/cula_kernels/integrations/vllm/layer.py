"""What every layer of ours does: find out at start-up whether our kernels serve it, and say so.

vLLM first runs a model on its largest batch with no cache, to see how much memory is left for one. We *rehearse* then:
every kind of step runs on a small cache of our own, with all its rows as padding. That compiles the kernels, and lets
vLLM count their scratch memory.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Final

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.v1.kv_cache_interface import MambaSpec

from cula_kernels.integrations.serving import REFUSALS, check_pool
from cula_kernels.integrations.vllm.hooks import VLLM

NULL_SLOT: Final = 0

Cache = Sequence[torch.Tensor]
"""A layer's states: views of one page a slot."""

if TYPE_CHECKING:
    _Stock = Any
else:
    _Stock = object


class ServedLayer(_Stock):
    """A mixin. Its own names start with `cula_`, and all others are vLLM's."""

    cula_hooks: ClassVar[tuple[str, ...]]
    """The methods of vLLM's class that it overrides."""
    cula_pool_place: ClassVar[int]
    """Of the recurrence's states in the cache."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.cula_is_served, self.cula_rehearsed = True, 0
        config = get_current_vllm_config()
        self.cula_most_sequences = config.scheduler_config.max_num_seqs
        self.cula_drafts = config.num_spec_tokens_for_verification

    @abstractmethod
    def cula_rehearse(self, cache: Cache, *inputs: Any) -> str:
        """Returns what is served."""

    def cula_hand_back(self, reason: object) -> None:
        self.cula_is_served = False
        VLLM.hand_back(type(self).__name__, reason)

    def cula_metadata(self, count: int, *inputs: Any) -> Any:
        """That of a step of `count` tokens, or None if it has none. Afterwards `cula_is_served` holds for the step."""
        found = get_forward_context().attn_metadata
        metadata = found.get(self.prefix) if isinstance(found, dict) else None
        if (
            self.cula_is_served
            and count > self.cula_rehearsed
            and (metadata is None or not self.cula_rehearsed)
        ):
            self.cula_rehearsed = count
            spec = MambaSpec(
                block_size=1, shapes=tuple(self.get_state_shape()), dtypes=self.get_state_dtype()
            )
            size, device = -(-spec.page_size_bytes // 16) * 16, next(self.parameters()).device
            cache = spec.split_states(torch.zeros(2, 1, 1, size, dtype=torch.int8, device=device))
            try:
                check_pool(cache[self.cula_pool_place])
                VLLM.announce(f"{type(self).__name__}: {self.cula_rehearse(cache, *inputs)}")
            except REFUSALS as error:
                self.cula_hand_back(error)
        return metadata

    def bind_kv_cache(self, kv_cache: torch.Tensor) -> None:
        super().bind_kv_cache(kv_cache)
        try:
            check_pool(self.kv_cache[self.cula_pool_place])
        except REFUSALS as error:
            self.cula_hand_back(error)
