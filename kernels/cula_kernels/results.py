"""The tensors that the public functions return. `torch.compile` learns their shapes from the same code."""

import torch

Result = tuple[torch.Tensor, torch.Tensor | None]
"""The output, and the final state if it was asked for."""

Gradients = dict[str, torch.Tensor | None]
"""By the name of the argument."""


def new_output(v: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor like ``v``. torch parses a keyword slowly, so it is given only where it matters."""
    return (
        torch.empty_like(v)
        if v.is_contiguous()
        else torch.empty_like(v, memory_format=torch.contiguous_format)
    )


def new_states(
    q: torch.Tensor, v: torch.Tensor, cu_seqlens: torch.Tensor | None, v_first: bool
) -> torch.Tensor:
    sequences = v.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    sizes = (v.shape[3], q.shape[3]) if v_first else (q.shape[3], v.shape[3])
    return v.new_empty((sequences, v.shape[2], *sizes), dtype=torch.float32)


def new_drafts(q: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return v.new_empty((*v.shape[:3], v.shape[3] + 2 * q.shape[3]), dtype=torch.float32)
