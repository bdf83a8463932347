"""What the calls of the token-by-token kernels share: the variant of a kernel that their tensors need."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import product
from operator import itemgetter
from typing import Any, Final

import torch

from cula_kernels.device.bounds import LOOK_BACK
from cula_kernels.device.fakes import Dtype
from cula_kernels.device.math import QUAD
from cula_kernels.recurrent.step import TokenRule
from cula_kernels.recurrent.variant import JournalForm, PoolForm, Variant
from cula_kernels.runtime.arguments import NUMERIC, Arguments
from cula_kernels.runtime.launch import Convert, Tensors, copied
from cula_kernels.runtime.prepared import InOrder

TOKENS: Final = ("q", "k", "v", "g", "beta")
PARAMETERS: Final = ("rates", "dt_bias")
CHECKPOINTS: Final = ("checkpoint_offsets", "checkpoint_indices")


def variant_of(arguments: Arguments, rule: TokenRule, aligned: bool) -> Variant:
    """For arguments whose shapes have been checked."""
    tensors, sizes = arguments.tensors, arguments.sizes
    return Variant(
        rule,
        sizes["H"],
        sizes["HV"],
        sizes["K"],
        sizes["V"],
        dtype=NUMERIC[tensors["q"].dtype],
        g_dtype=numeric_of(tensors.get("g")),
        beta_dtype=numeric_of(tensors.get("beta")),
        rates_dtype=numeric_of(tensors.get("rates")),
        dt_bias_dtype=numeric_of(tensors.get("dt_bias")),
        index_dtype=numeric_of(tensors.get("indices", tensors.get("cu_seqlens"))),
        g_per_channel=_has_channels(tensors.get("g")),
        beta_per_row=_has_channels(tensors.get("beta")),
        aligned=aligned,
        pool=pool_form(arguments) if "state" in tensors else PoolForm(),
    )


def pool_form(arguments: Arguments) -> PoolForm:
    journal = _journal_form(arguments) if "journal" in arguments.tensors else None
    has_null = arguments.integer("null_slot") is not None
    return replace(stored_form(arguments.tensors["state"]), has_null=has_null, journal=journal)


def stored_form(states: torch.Tensor) -> PoolForm:
    layout: Any = "rows" if is_packed(states) else "channels" if is_packed(states.mT) else "strided"
    return PoolForm(NUMERIC[states.dtype], layout)


def _journal_form(arguments: Arguments) -> JournalForm:
    """For one pool no two forms have the same size."""
    tensors, sizes = arguments.tensors, arguments.sizes
    journal, heads = tensors["journal"], sizes["HV"]
    groups = [group for group in range(1, heads + 1) if heads % group == 0]
    kinds = product(groups, (False, True), (False, True), (False, True))
    forms = (JournalForm(heads, sizes["V"], sizes["K"], *each) for each in kinds)
    if (form := next((each for each in forms if each.size == sizes["n"]), None)) is None:
        arguments.refuse(
            f"journal has rows of {sizes['n']}, which fit no journal of this pool; use new_journal"
        )
    if _has_channels(tensors.get("g")) and not form.by_channel:
        arguments.refuse(
            "journal keeps one decay a head, but g has one a channel; make it for this recurrence"
        )
    if "H" in sizes and heads // sizes["H"] % form.group:
        arguments.refuse(
            f"journal keeps {heads // form.group} heads of keys, but k has {sizes['H']}; make it with that key_heads"
        )
    if "drafts" in arguments.given and not form.takes_drafts:
        arguments.refuse("journal has no room for drafts; make it without drafts=False")
    if not is_aligned(journal):
        arguments.refuse("the rows of journal are not contiguous and 16-byte aligned; slice only its slots")
    return form


def misaligned(tensors: Tensors) -> list[str]:
    """Those of the inputs that are read a quad of channels at a time, and cannot be."""
    roles = ("q", "k", "g", "dt_bias") if _has_channels(tensors.get("g")) else ("q", "k")
    flat = {role: x.flatten() if role in PARAMETERS else x for role, x in tensors.items() if role in roles}
    return [role for role, tensor in flat.items() if not is_aligned(tensor)]


def checkpoint_roles(tensors: Tensors) -> tuple[str, str]:
    """Of the checkpoints that go to the pool's slots. Any others concern neither a journal nor `conv_state`."""
    return ("", "") if "checkpoint_states" in tensors else CHECKPOINTS


def picker(
    tensors: Tensors, wanted: tuple[str, ...], conversions: dict[str, Convert] | None = None
) -> Callable[[InOrder], tuple[Any, ...]]:
    """A function from tensors in the order of these, and then None, to those `wanted`. An absent one is None.

    It applies `conversions`, flattens the parameters, and makes flags and bounds readable.
    """
    pick = itemgetter(*[list(tensors).index(role) if role in tensors else -1 for role in wanted])
    steps = [(wanted.index(role), convert) for role, convert in (conversions or {}).items()]
    for place, role in enumerate(wanted):
        if role in PARAMETERS and role in tensors and tensors[role].ndim != 1:
            steps.append((place, torch.Tensor.flatten))
        elif role in tensors and tensors[role].dtype == torch.bool:
            steps.append((place, lambda flags: flags.view(torch.uint8)))
        elif role == "cu_seqlens" and role in tensors:
            steps.append((place, _readable_bounds))

    def converted(given: InOrder) -> tuple[Any, ...]:
        picked = list(pick(given))
        for place, convert in steps:
            picked[place] = convert(picked[place])
        return tuple(picked)

    return converted if steps else pick


def _readable_bounds(bounds: torch.Tensor) -> torch.Tensor:
    """`cu_seqlens`, with as much of its running maximum taken as a kernel cannot take."""
    return bounds if bounds.shape[0] <= LOOK_BACK + 1 else bounds.cummax(0).values


def aligning(arguments: Arguments, roles: Iterable[str], multiple: int = 0) -> dict[str, Convert]:
    """`picker`'s conversions for tensors that are read `multiple` elements at a time, by default 16 bytes."""
    tensors = {role: arguments.tensors[role] for role in roles if role in arguments.tensors}
    arguments.in_vectors |= tensors.keys()
    return {
        role: copied for role, x in tensors.items() if not is_aligned(x, multiple or 16 // x.element_size())
    }


def is_aligned(tensor: torch.Tensor, multiple: int = QUAD) -> bool:
    """Whether each `multiple` elements of the last axis are one aligned access."""
    *outer, inner = tensor.stride()
    return (
        inner == 1
        and tensor.data_ptr() % (multiple * tensor.element_size()) == 0
        and all(size == 1 or step % multiple == 0 for size, step in zip(tensor.shape, outer, strict=False))
    )


def is_packed(states: torch.Tensor) -> bool:
    """Whether each head's state is contiguous and 16-byte aligned."""
    return bool(states.stride(-2) == states.shape[-1]) and is_aligned(states, 16 // states.element_size())


def numeric_of(tensor: torch.Tensor | None) -> Dtype:
    return None if tensor is None else NUMERIC[tensor.dtype]


def _has_channels(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.ndim == 4
