"""From torch tensors to a launch of the verify kernel or of the commit kernel."""

from typing import Any

import torch

from cula_kernels.runtime.arguments import KEY_SIZES, NUMERIC, VALUE_SIZES, Arguments, listed
from cula_kernels.runtime.launch import card_of, mark_written, new_drafts
from cula_kernels.runtime.operators import compilable, draft_room
from cula_kernels.runtime.recurrent import Given, TokenCall, is_aligned, numeric_of, pool_form
from cula_kernels.speculative.commit import MAX_DRAFTS, Choice, CommitKernel
from cula_kernels.speculative.verify import VerifyKernel


def given_to_verify(function: str, *groups: tuple[Any, ...]) -> Given:
    names = (
        ("q", "k", "v", "state", "indices"),
        ("out", "drafts", "cu_seqlens", "parents"),
        ("scale", "null_slot", "max_drafts"),
    )
    return Given(function, *(dict(zip(*pair, strict=True)) for pair in zip(names, groups, strict=True)))


def run_verify(call: TokenCall) -> tuple[torch.Tensor, torch.Tensor]:
    arguments, tensors = call.arguments, call.arguments.tensors
    sizes = _check_packed(arguments) if "cu_seqlens" in tensors else arguments.check_drafted(MAX_DRAFTS)
    o, pool, bounds, parents = call.output(), tensors["state"], call.bounds(), tensors.get("parents")
    drafts = tensors["drafts"] if "drafts" in tensors else new_drafts(tensors["q"], o, sizes["N"], sizes["T"])
    if o.numel() == 0 or len(drafts) == 0:
        drafts.zero_()[..., -sizes["K"] :] = 1
        return o.zero_(), drafts
    _check_alignment(arguments, drafts)
    dtypes: Any = (numeric_of(bounds), numeric_of(parents))
    launch = card_of(pool).launcher(VerifyKernel, call.variant(), *dtypes)
    buffers = (pool, tensors["indices"], o, drafts)
    launch(*call.tokens(), *call.parameters(), *buffers, *call.numbers(), bounds, parents, call.null_slot())
    mark_written(tensors.get("out"), tensors.get("drafts"))
    return o, drafts


def _check_packed(arguments: Arguments) -> dict[str, int]:
    """Gives the sizes of the axes, with the T of the drafts."""
    sizes, tensors = arguments.check_packed(), arguments.tensors
    sizes["T"] = int(
        draft_room(arguments.numbers["max_drafts"], tensors.get("drafts"), tensors.get("parents"))
    )
    if not 1 <= sizes["T"] <= MAX_DRAFTS:
        arguments.refuse(
            f"max_drafts, drafts or parents make T {sizes['T']}, but it must be from 1 to {MAX_DRAFTS}"
        )
    arguments.check_shapes({"drafts": "N, T, HV, V + 2 K", "parents": "N, T"}, sizes, "the others")
    return sizes


@compilable(updates_state=True)
def commit_drafts(
    drafts: torch.Tensor,
    state: torch.Tensor,
    indices: torch.Tensor,
    counts: torch.Tensor,
    *,
    path: torch.Tensor | None = None,
    parents: torch.Tensor | None = None,
    null_slot: int | None = None,
) -> None:
    """Advance each sequence's state, in place, by its accepted tokens: by default the first `counts`.

    Args:
        drafts: What a verify function returned. The states must not have changed since.
        state: The pool, `[slots, HV, V, K]` in fp32 or bf16.
        indices: `[N]`: each sequence's slot, none twice. One that is negative or past the pool is padding.
        counts: `[N]`, int32 or int64, on the device: how many tokens were accepted, clamped to `[0, T]`.
        path: `[N, P]`, for trees: the accepted tokens, from the root down. The first `counts` entries are read, and
            one that names no token is skipped.
        parents: `[N, T]`, for trees, in place of `path`: what verify was given. Token `counts - 1` is then accepted,
            with all that it follows.
        null_slot: One more index that means padding.

    Raises:
        ArgumentError: For a wrong type, dtype, shape or device. Nothing has been launched.
    """
    tensors = {"drafts": drafts, "state": state, "indices": indices, "counts": counts}
    arguments = Arguments(
        "commit_drafts", tensors, {"path": path, "parents": parents}, {"null_slot": null_slot}, {}
    )
    _check_commit(arguments)
    if len(drafts) > 0:
        _check_alignment(arguments, drafts)
        tree = parents if path is None else path
        choice = None if tree is None else Choice("parents" if path is None else "path", NUMERIC[tree.dtype])
        integers = (NUMERIC[indices.dtype], NUMERIC[counts.dtype])
        settings: Any = (tuple(state.shape[1:]), pool_form(state, null_slot), integers, choice)
        launch = card_of(state).launcher(CommitKernel, *settings)
        launch(drafts, state, indices, counts, tree, None if null_slot is None else int(null_slot))
        mark_written(state)


def _check_commit(arguments: Arguments) -> None:
    drafts, state, path = (
        arguments.tensors["drafts"],
        arguments.tensors["state"],
        arguments.tensors.get("path"),
    )
    keys, values = KEY_SIZES, VALUE_SIZES
    if state.ndim != 4 or state.shape[1] == 0 or state.shape[2] not in values or state.shape[3] not in keys:
        arguments.refuse(
            f"state has shape {list(state.shape)}; pass [slots, HV, V, K] with V of {listed(values)} and K of "
            f"{listed(keys)}"
        )
    if drafts.ndim != 4 or not 1 <= drafts.shape[1] <= MAX_DRAFTS:
        arguments.refuse(
            f"drafts has shape {list(drafts.shape)}; pass [N, T, HV, V + 2 K] with T from 1 to {MAX_DRAFTS}"
        )
    (n, t, _, _), (_, hv, v, k) = drafts.shape, state.shape
    if path is not None and "parents" in arguments.tensors:
        arguments.refuse("path and parents each say which tokens are accepted; pass one of them")
    if path is not None and (path.ndim != 2 or len(path) != n or path.shape[1] == 0):
        arguments.refuse(f"path has shape {list(path.shape)}; pass [N, P] with N = {n} and P at least 1")
    arguments.check_batch(n * hv)
    expected = {"drafts": "N, T, HV, V + 2 K", "indices": "N", "counts": "N", "parents": "N, T"}
    arguments.check_shapes(expected, {"N": n, "T": t, "HV": hv, "V + 2 K": v + 2 * k}, "the others")
    arguments.check_devices("state")


def _check_alignment(arguments: Arguments, drafts: torch.Tensor) -> None:
    if not is_aligned(drafts):
        arguments.refuse(
            "the rows of drafts are not contiguous and 16-byte aligned; slice only its first three axes"
        )
