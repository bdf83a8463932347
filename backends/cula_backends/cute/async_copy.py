"""Asynchronous copies through CuTe."""

from cula_backends.cute._common import backend

backend.declines("tensormap_replace", because="CuTe's update_tma_descriptor rewrites several fields at once")
