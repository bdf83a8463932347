"""`--enable-linear-replayssm` means our journal. It lies in the memory of SGLang's first ring, and moves with it."""

from typing import Any, Final

import torch

from cula_core.errors import UnsupportedError
from cula_kernels.api import new_journal

_PADDING_SLOT: Final = 0


class Replay:
    """SGLang's cursors say when a slot's rings count as empty, and when its state must be in the pool."""

    def __init__(self, kind: str, states: Any) -> None:
        ring, key_heads = states.replayssm_d, states.replayssm_k.shape[1]
        self._size = new_journal(kind, states.temporal[:0], key_heads=key_heads, drafts=False).shape[1]
        if 4 * self._size > ring[0].nbytes:
            needed = -(-4 * self._size // ring[0, :, 0].nbytes)
            raise UnsupportedError(
                f"a journal does not fit in a ring of {ring.shape[2]}; pass --linear-replayssm-cache-len {needed}."
            )
        self._last, self._layer_id = ring.shape[2] - 1, float("inf")
        self._flush: torch.Tensor | None = None

    def keywords(self, layer_id: int, states: Any, step: Any) -> dict[str, Any]:
        """For decode. A step's first layer finds the rows to flush for all."""
        if layer_id <= self._layer_id:
            self._flush = step.replayssm_write_pos == self._last
            if step.replayssm_force_flush is not None:
                self._flush = self._flush.logical_or(step.replayssm_force_flush)
        self._layer_id = layer_id
        return {
            "journal": states.replayssm_d.flatten(1).view(torch.float32)[:, : self._size],
            "has_journal": step.replayssm_write_pos,
            "flush": self._flush,
            "null_slot": _PADDING_SLOT,
        }
