"""Branches, and the instructions that only order or schedule."""

from cula_core.simulator.instruction import Instruction, translates


@translates("bra")
def branch(i: Instruction) -> str:
    i.ignore("uni")
    return f'if (!--sim_fuel) sim_fail("this loop does not seem to end"); goto {i.name(0).code};'


@translates("ret", "exit")
def leave(i: Instruction) -> str:
    i.ignore("uni")
    return "return;"


@translates("trap")
def trap(_: Instruction) -> str:
    return 'sim_fail("the kernel trapped");'


@translates("nanosleep.u32")
def sleep(i: Instruction) -> str:
    return f"sim_clock += {i.get(0, 'u32')}; sim_poll();"


@translates("fence", "membar", "setmaxnreg", "griddepcontrol")
def nothing(i: Instruction) -> str:
    """Memory is sequentially consistent here, registers are unlimited, and launches never overlap."""
    i.modifiers.clear()
    return ""
