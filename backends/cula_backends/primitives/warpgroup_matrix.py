"""Hopper's matrix instructions of a warpgroup."""

from cula_backends.primitives._common import backend

backend.declines(
    "wgmma_mma_async",
    "wgmma_fence",
    "wgmma_commit_group",
    "wgmma_wait_group",
    because="only the `asm` route has been run on a card",
)
