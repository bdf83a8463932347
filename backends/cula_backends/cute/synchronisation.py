"""Synchronisation through `cute.arch`."""

from cutlass import cute

from cula_backends.cute._common import backend, needs
from cula_core.plugin import here

backend.declines("reg_fence", because="CuTe has no public register fence")


@backend.implements(refuse=needs(cute.arch, "griddepcontrol_wait"))
def griddepcontrol(action: str) -> None:
    getattr(cute.arch, f"griddepcontrol_{action}")(loc=here())
