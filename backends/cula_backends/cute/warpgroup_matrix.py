"""Hopper's matrix instructions of a warpgroup."""

from cula_backends.cute._common import backend

backend.declines(
    "wgmma_mma_async",
    "wgmma_fence",
    "wgmma_commit_group",
    "wgmma_wait_group",
    because="CuTe's warpgroup atoms build their own descriptors, and its waits belong with them",
)
