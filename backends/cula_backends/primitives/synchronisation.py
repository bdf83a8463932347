"""Synchronisation through Primitives."""

from cula_backends.primitives._common import backend, member, prims
from cula_core.plugin import here

backend.declines("reg_fence", because="Primitives have no register fence")


@backend.implements()
def griddepcontrol(action: str) -> None:
    prims.griddepcontrol(member("GridDepAction", action), loc=here())
