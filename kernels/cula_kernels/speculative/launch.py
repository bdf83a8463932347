"""From torch tensors to a launch of the verify kernel or of the commit kernel."""

import torch

from cula_kernels.arguments import HEAD_SIZES, NUMERIC, Arguments
from cula_kernels.checks import check_batch, check_pooled
from cula_kernels.device import device_of
from cula_kernels.operators import compilable
from cula_kernels.recurrent.call import Call, is_aligned, is_packed
from cula_kernels.results import new_drafts
from cula_kernels.speculative.commit import CommitKernel
from cula_kernels.speculative.record import MAX_DRAFTS
from cula_kernels.speculative.verify import VerifyKernel


def verify(call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    check_pooled(call.arguments, MAX_DRAFTS)
    tensors = call.arguments.tensors
    o, pool = call.output(), tensors["state"]
    drafts = tensors["drafts"] if "drafts" in tensors else new_drafts(tensors["q"], o)
    if len(o) > 0:
        _check_alignment(call.arguments, drafts)
        launch = device_of(pool).launcher(VerifyKernel, call.form())
        launch(*call.tokens(), *call.parameters(), pool, tensors["indices"], o, drafts, *call.numbers())
    return o, drafts


@compilable(updates_state=True)
def commit_drafts(
    drafts: torch.Tensor, state: torch.Tensor, indices: torch.Tensor, counts: torch.Tensor
) -> None:
    """Advance each sequence's state, in place, by the first of its verified tokens.

    Args:
        drafts: What `kda_verify` or `lightning_verify` returned. The states must not have changed since.
        state: The pool, ``[slots, HV, V, K]`` in fp32.
        indices: ``[N]``: each sequence's slot, none twice. One that is negative or past the pool is padding.
        counts: ``[N]``, int32 or int64, on the device: how many tokens were accepted, clamped to ``[0, T]``.

    Raises:
        ArgumentError: For a wrong type, dtype, shape or device. Nothing has been launched.
    """
    tensors = {"drafts": drafts, "state": state, "indices": indices, "counts": counts}
    arguments = Arguments("commit_drafts", tensors, {}, {})
    if state.ndim != 4 or state.shape[1] == 0 or any(size not in HEAD_SIZES for size in state.shape[2:]):
        arguments.refuse(
            f"state has shape {list(state.shape)}; pass [slots, HV, V, K] with V and K in {HEAD_SIZES}"
        )
    if drafts.ndim != 4 or not 1 <= drafts.shape[1] <= MAX_DRAFTS:
        arguments.refuse(
            f"drafts has shape {list(drafts.shape)}; pass [N, T, HV, V + 2 K] with T from 1 to {MAX_DRAFTS}"
        )
    (n, t, _, _), (_, hv, v, k) = drafts.shape, state.shape
    check_batch(arguments, n * hv)
    per_sequence = dict.fromkeys(("indices", "counts"), ("[N]", (n,)))
    arguments.check_shapes(
        {"drafts": ("[N, T, HV, V + 2 K]", (n, t, hv, v + 2 * k)), **per_sequence}, "the others"
    )
    arguments.check_devices("state")
    if n > 0:
        _check_alignment(arguments, drafts)
        integers = (NUMERIC[indices.dtype], NUMERIC[counts.dtype])
        launch = device_of(state).launcher(CommitKernel, (hv, v, k), is_packed(state), integers)
        launch(drafts, state, indices, counts)


def _check_alignment(arguments: Arguments, drafts: torch.Tensor) -> None:
    if not is_aligned(drafts):
        arguments.refuse(
            "the rows of drafts are not contiguous and 16-byte aligned; slice only its first three axes"
        )
