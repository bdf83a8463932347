"""Puts a card in the place of the GPU, for the driver, CuTeDSL and torch alike."""

from collections.abc import Iterator
from contextlib import contextmanager

from cula_core.dispatch.fingerprint import fingerprinting_pose
from cula_core.posing import cutedsl, driver
from cula_core.posing.card import Card, posed
from cula_core.posing.patches import Patches


@contextmanager
def posing_as(card: Card, purpose: str) -> Iterator[None]:
    """In this block `card` is the one GPU, in every thread. What a launch does is for the caller to arrange.

    Poses of one card for one `purpose` have one fingerprint, and so share what is kept under it.
    """
    with Patches() as patches:
        cutedsl.default_to(patches, card.arch)  # first: what it will restore may be asked of the real driver
        patches.enter_context(fingerprinting_pose(f"{purpose} {card}"))
        posed.append(card)
        patches.callback(posed.pop)
        if len(posed) == 1:
            driver.pose(patches)
            cutedsl.pose(patches)
            patches.once_imported("torch", lambda: _pose_torch(patches))
            patches.once_imported(
                "tvm_ffi", lambda: patches.once_imported("torch", lambda: _pose_tvm_ffi(patches))
            )
        yield


def _pose_torch(patches: Patches) -> None:
    from cula_core.posing.torch import block_scaled, compilers, devices, exchange, graphs, queries, tensors

    for part in (compilers, devices, tensors, queries, exchange, graphs, block_scaled):
        part.pose(patches)


def _pose_tvm_ffi(patches: Patches) -> None:
    from cula_core.posing.torch import exchange

    exchange.pose_to_tvm_ffi(patches)
