"""Dependent launches, whose blocks may start before the stream's previous kernel has ended. They need sm_90.

Such a kernel starts once every block of the previous one has *admitted* it. So it may wait for those blocks, whatever
else the card is doing, and it still works where a tool runs one kernel at a time. It must not end before some thread
has called `await_previous`, or the kernel after it could miss what that one wrote.
"""

import cula_core
from cula_core import ops


def can_overlap() -> bool:
    return cula_core.supports("griddepcontrol")


def await_previous() -> None:
    """Until the previous kernel has ended, and its writes are visible."""
    if can_overlap():
        ops.griddepcontrol("wait")


def admit_next() -> None:
    if can_overlap():
        ops.griddepcontrol("launch_dependents")


def take_over() -> None:
    """How most kernels begin. In this order the next kernel cannot overlap the previous one."""
    await_previous()
    admit_next()


def skip_wait() -> None:
    """In place of `await_previous`, to read what earlier kernels wrote. It drops what L1 has kept from before those."""
    ops.fence()
