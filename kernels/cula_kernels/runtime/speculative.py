"""From torch tensors to a launch of the verify kernel or of the commit kernel."""

import torch

from cula_kernels.runtime.arguments import HEAD_SIZES, NUMERIC, Arguments
from cula_kernels.runtime.launch import card_of, new_drafts
from cula_kernels.runtime.operators import compilable
from cula_kernels.runtime.recurrent import TokenCall, is_aligned, is_packed
from cula_kernels.speculative.commit import MAX_DRAFTS, CommitKernel
from cula_kernels.speculative.verify import VerifyKernel


def run_verify(call: TokenCall) -> tuple[torch.Tensor, torch.Tensor]:
    call.arguments.check_pooled(MAX_DRAFTS)
    tensors = call.arguments.tensors
    o, pool = call.output(), tensors["state"]
    drafts = tensors["drafts"] if "drafts" in tensors else new_drafts(tensors["q"], o)
    if len(o) > 0:
        _check_alignment(call.arguments, drafts)
        launch = card_of(pool).launcher(VerifyKernel, call.variant())
        launch(*call.tokens(), *call.parameters(), pool, tensors["indices"], o, drafts, *call.numbers())
    return o, drafts


@compilable(updates_state=True)
def commit_drafts(
    drafts: torch.Tensor, state: torch.Tensor, indices: torch.Tensor, counts: torch.Tensor
) -> None:
    """Advance each sequence's state, in place, by the first of its verified tokens.

    Args:
        drafts: What a verify function returned. The states must not have changed since.
        state: The pool, `[slots, HV, V, K]` in fp32.
        indices: `[N]`: each sequence's slot, none twice. One that is negative or past the pool is padding.
        counts: `[N]`, int32 or int64, on the device: how many tokens were accepted, clamped to `[0, T]`.

    Raises:
        ArgumentError: For a wrong type, dtype, shape or device. Nothing has been launched.
    """
    tensors = {"drafts": drafts, "state": state, "indices": indices, "counts": counts}
    arguments = Arguments("commit_drafts", tensors, {}, {}, {})
    if state.ndim != 4 or state.shape[1] == 0 or any(size not in HEAD_SIZES for size in state.shape[2:]):
        arguments.refuse(
            f"state has shape {list(state.shape)}; pass [slots, HV, V, K] with V and K in {HEAD_SIZES}"
        )
    if drafts.ndim != 4 or not 1 <= drafts.shape[1] <= MAX_DRAFTS:
        arguments.refuse(
            f"drafts has shape {list(drafts.shape)}; pass [N, T, HV, V + 2 K] with T from 1 to {MAX_DRAFTS}"
        )
    (n, t, _, _), (_, hv, v, k) = drafts.shape, state.shape
    arguments.check_batch(n * hv)
    expected = {"drafts": "N, T, HV, V + 2 K", "indices": "N", "counts": "N"}
    arguments.check_shapes(expected, {"N": n, "T": t, "HV": hv, "V + 2 K": v + 2 * k}, "the others")
    arguments.check_devices("state")
    if n > 0:
        _check_alignment(arguments, drafts)
        integers = (NUMERIC[indices.dtype], NUMERIC[counts.dtype])
        launch = card_of(state).launcher(CommitKernel, (hv, v, k), is_packed(state), integers)
        launch(drafts, state, indices, counts)


def _check_alignment(arguments: Arguments, drafts: torch.Tensor) -> None:
    if not is_aligned(drafts):
        arguments.refuse(
            "the rows of drafts are not contiguous and 16-byte aligned; slice only its first three axes"
        )
