"""The calls of speculative decoding: each recurrence's verify function, and `commit_drafts`, which serves them all."""

from collections.abc import Callable
from functools import partial
from typing import Any, Final

import torch

from cula_kernels.recurrent.step import TokenRule
from cula_kernels.recurrent.variant import MAX_DRAFTS
from cula_kernels.runtime.arguments import ANY_SIZE, NUMERIC, Arguments, pool_fault
from cula_kernels.runtime.entry import Entry
from cula_kernels.runtime.launch import Tensors, new_output
from cula_kernels.runtime.operators import OUTPUT, Given, Interface, Result
from cula_kernels.runtime.prepared import InOrder, Run
from cula_kernels.runtime.recurrent import (
    CHECKPOINTS,
    PARAMETERS,
    TOKENS,
    is_aligned,
    misaligned,
    numeric_of,
    picker,
    pool_form,
    variant_of,
)
from cula_kernels.speculative.accepted import Choice
from cula_kernels.speculative.commit import CommitKernel
from cula_kernels.speculative.journal_commit import JournalCommitKernel
from cula_kernels.speculative.verify import VerifyKernel

_DRAFT_COUNTS: Final = range(1, MAX_DRAFTS + 1)


def _drafts_shape(given: Given, most: int | None) -> tuple[int, ...]:
    """For packed tokens T is `most`, or else that of the first `[N, T, ...]` tensor that is given."""
    batch, length, heads, values = given["v"].shape
    if given.get("cu_seqlens") is not None:
        lengths = [
            x.shape[1] for x in (given.get("drafts"), given.get("parents")) if x is not None and x.ndim > 1
        ]
        batch = given["cu_seqlens"].shape[0] - 1
        length = most if most is not None else lengths[0] if lengths else MAX_DRAFTS
    return batch, length, heads, 0 if given.get("journal") is not None else values + 2 * given["q"].shape[3]


def _new_drafts(given: Given) -> torch.Tensor:
    return given["v"].new_empty(_drafts_shape(given, given["max_drafts"]), dtype=torch.float32)


VERIFY: Final = Interface((OUTPUT, Result(_new_drafts, buffer="drafts")), written=("out", "drafts"))


class VerifyEntry:
    """With a journal verify writes the pool too, so to torch it is another operator. `journal` is the last argument."""

    def __init__(self, function: Callable[..., Any], prepare: Callable[[Arguments], "VerifyCall"]) -> None:
        journalled = VERIFY._replace(written=(*VERIFY.written, "state", "journal"))
        self._plain = Entry(function, VERIFY, prepare)
        self._journalled = Entry(function, journalled, prepare, suffix="_into_journal")

    def call(self, *values: Any) -> tuple[torch.Tensor, torch.Tensor]:
        results: tuple[torch.Tensor, torch.Tensor] = (
            self._plain if values[-1] is None else self._journalled
        ).call(*values)
        return results


def measure_drafts(arguments: Arguments, room: int, source: str) -> None:
    """For packed tokens T is `room`, which comes from the arguments that `source` names."""
    if "cu_seqlens" in arguments.tensors:
        arguments.measure_sequences("1, tokens")
        arguments.sizes["T"] = room
        if room not in _DRAFT_COUNTS:
            arguments.refuse(f"{source} make T {room}, but it must be from 1 to {MAX_DRAFTS}")
    else:
        arguments.measure_tokens("N, T")
        if arguments.sizes["T"] not in _DRAFT_COUNTS:
            arguments.refuse(
                f"q has shape {list(arguments.tensors['q'].shape)}, but verify takes 1 to {MAX_DRAFTS} tokens a "
                "sequence; pass [N, T, H, K], or [1, tokens, H, K] with cu_seqlens"
            )
        arguments.count_sequences(arguments.sizes["N"])
        arguments.free["T"] = _DRAFT_COUNTS
    arguments.measure_pool()


class VerifyCall:
    """`constant` is a number for the rule."""

    def __init__(self, arguments: Arguments, rule: TokenRule, constant: float = 0.0) -> None:
        tensors = arguments.tensors
        self._most = arguments.integer("max_drafts")
        arguments.measure_tokens("N, T")
        measure_drafts(arguments, _drafts_shape(tensors, self._most)[1], "max_drafts, drafts or parents")
        _expect_drafts(arguments)
        arguments.check_shapes()
        self._numbers, self._null_slot = (arguments.scale(), constant), arguments.integer("null_slot")
        card, variant = arguments.card("state"), variant_of(arguments, rule, not misaligned(tensors))
        _check_alignment(arguments)
        dtypes = numeric_of(tensors.get("cu_seqlens")), numeric_of(tensors.get("parents"))
        self._launch, self._keys = card.launcher(VerifyKernel, variant, *dtypes), variant.key_size
        self._pick = picker(
            tensors,
            (*TOKENS, *PARAMETERS, "state", "indices", "out", "drafts", "cu_seqlens", "parents", "journal"),
        )

    def fill(self, tensors: Tensors) -> Run:
        shape = _drafts_shape(tensors, self._most)
        return partial(self._run, shape, shape[0] == 0 or tensors["v"].numel() == 0)

    def _run(
        self, shape: tuple[int, ...], is_empty: bool, tensors: InOrder
    ) -> tuple[torch.Tensor, torch.Tensor]:
        *inputs, out, drafts, bounds, parents, journal = self._pick((*tensors, None))
        o = new_output(inputs[2]) if out is None else out
        if drafts is None:
            drafts = o.new_empty(*shape, dtype=torch.float32)
        if is_empty:
            o.detach().zero_()
            drafts.detach().zero_()[..., -self._keys :] = 1
        else:
            room = drafts if journal is None else shape[1]
            self._launch(*inputs, o, room, *self._numbers, bounds, parents, self._null_slot, journal)
        return o, drafts


def commit_drafts(
    drafts: torch.Tensor,
    state: torch.Tensor,
    indices: torch.Tensor,
    counts: torch.Tensor,
    *,
    path: torch.Tensor | None = None,
    parents: torch.Tensor | None = None,
    null_slot: int | None = None,
    journal: torch.Tensor | None = None,
    checkpoint_offsets: torch.Tensor | None = None,
    checkpoint_indices: torch.Tensor | None = None,
) -> None:
    """Advance each sequence's state, in place, by its accepted tokens: by default the first `counts`.

    Args:
        drafts: What a verify function returned. The states must not have changed since.
        state: The pool, `[slots, HV, V, K]` in fp32, bf16 or fp16.
        indices: `[N]`: each sequence's slot, none twice. One that is negative or past the pool is padding.
        counts: `[N]`, int32 or int64, on the device: how many tokens were accepted, clamped to `[0, T]`.
        path: `[N, P]`, for trees: the accepted tokens, from the root down. The first `counts` entries are read, and
            one that names no token is skipped.
        parents: `[N, T]`, for trees, in place of `path`: what verify was given. Token `counts - 1` is then accepted,
            with all that it follows.
        null_slot: One more index that means padding.
        journal: The pool's, if verify was given it. The drafts are then those of each slot's latest verify.
        checkpoint_offsets: `[N, C]`. The state after that many of the accepted tokens is also kept. An offset that is
            negative, or above their number, keeps nothing.
        checkpoint_indices: `[N, C]`: the slots for those states. A padding index keeps nothing.

    Raises:
        ArgumentError: For a wrong type, dtype, shape or device. Nothing has been launched.
    """
    _COMMIT.call(
        drafts,
        state,
        indices,
        counts,
        path,
        parents,
        null_slot,
        journal,
        checkpoint_offsets,
        checkpoint_indices,
    )


class CommitCall:
    def __init__(self, arguments: Arguments) -> None:
        arguments.take({})
        _check_commit(arguments)
        tensors, self._null_slot = arguments.tensors, arguments.integer("null_slot")
        card = arguments.card("state")
        _check_alignment(arguments)
        tree: Any = "path" if "path" in tensors else "parents"
        choice = Choice(tree, NUMERIC[tensors[tree].dtype]) if tree in tensors else None
        integers = NUMERIC[tensors["indices"].dtype], NUMERIC[tensors["counts"].dtype]
        shape = tuple(tensors["state"].shape[1:])
        kept = tuple(numeric_of(tensors.get(role)) for role in CHECKPOINTS)
        form, self._has_journal = pool_form(arguments), "journal" in tensors
        kernel = (JournalCommitKernel,) if self._has_journal else (CommitKernel, shape)
        self._launch = card.launcher(*kernel, form, integers, choice, kept)
        others = ("journal", *CHECKPOINTS) if self._has_journal else CHECKPOINTS
        self._pick = picker(tensors, ("drafts", "state", "indices", "counts", tree, *others))

    def fill(self, tensors: Tensors) -> Run:
        return self._run if tensors["drafts"].shape[0] else lambda _: None

    def _run(self, tensors: InOrder) -> None:
        drafts, *picked = self._pick((*tensors, None))
        self._launch(
            drafts.shape[1] if self._has_journal else drafts, *picked[:4], self._null_slot, *picked[4:]
        )


_COMMIT: Final = Entry(commit_drafts, Interface((), written=("state", "journal")), CommitCall)


def _check_commit(arguments: Arguments) -> None:
    drafts, state, path = (
        arguments.tensors["drafts"],
        arguments.tensors["state"],
        arguments.tensors.get("path"),
    )
    if fault := pool_fault(state):
        arguments.refuse(fault)
    if drafts.ndim != 4 or drafts.shape[1] not in _DRAFT_COUNTS:
        arguments.refuse(
            f"drafts has shape {list(drafts.shape)}; pass [N, T, HV, V + 2 K] with T from 1 to {MAX_DRAFTS}"
        )
    arguments.measure_state(*state.shape[1:])
    arguments.count_sequences(len(drafts))
    arguments.measure_pool()
    arguments.measure_checkpoints()
    arguments.sizes["T"], arguments.free["T"] = drafts.shape[1], _DRAFT_COUNTS
    if path is not None:
        if "parents" in arguments.tensors:
            arguments.refuse("path and parents each say which tokens are accepted; pass one of them")
        if path.ndim != 2 or len(path) != len(drafts) or path.shape[1] == 0:
            arguments.refuse(
                f"path has shape {list(path.shape)}; pass [N, P] with N = {len(drafts)} and P at least 1"
            )
        arguments.sizes["P"], arguments.free["P"] = path.shape[1], ANY_SIZE[1:]
    _expect_drafts(arguments)
    arguments.check_shapes()


def _expect_drafts(arguments: Arguments) -> None:
    """With a journal they lie there, and the tensor may be hollow."""
    drafts = arguments.tensors.get("drafts")
    if drafts is not None and drafts.shape[3:] == (0,):
        if "journal" not in arguments.tensors:
            arguments.refuse("drafts is hollow, since verify left them in a journal; pass that journal")
        arguments.sizes["0"] = 0
        arguments.expect("drafts", "N, T, HV, 0")


def _check_alignment(arguments: Arguments) -> None:
    drafts = arguments.tensors.get("drafts")
    if drafts is not None and drafts.numel() and not is_aligned(drafts):
        arguments.refuse(
            "the rows of drafts are not contiguous and 16-byte aligned; slice only its first three axes"
        )
