"""Branches, calls, and the instructions that only order or schedule."""

import re

from cula_core.simulator.instruction import Instruction, translates

_FUEL = "if (!--sim_fuel) sim_refuel();"


@translates("bra")
def branch(i: Instruction) -> str:
    i.ignore("uni")
    return f"{_FUEL} goto {i.name(0).code};"


@translates("brx.idx")
def branch_by_index(i: Instruction) -> str:
    i.ignore("uni")
    cases = "".join(f"case {at}: goto {i.name(each).code};" for at, each in enumerate(i.name(1).members))
    return f'{_FUEL} switch ({i.get(0, "u32")}) {{ {cases} }} sim_fail("the branch has no such target.");'


@translates("call")
def call(i: Instruction) -> str:
    """CuTeDSL inlines every function but those of `printf` and `assert`."""
    i.ignore("uni")
    *_, function, listed = re.findall(r"\([^)]*\)|[\w$]+", "f " + i.statement.rest)
    if function not in ("vprintf", "__assertfail"):
        i.refuse("calls of functions")
    first, second, *_ = (f"*(void **)(local + {i.name(each).code})" for each in re.findall(r"[\w$]+", listed))
    if function == "vprintf":
        return f"sim_print({first}, {second});"
    return f'sim_fail("an assertion fails: %s", (char *){first});'


@translates("ret", "exit")
def leave(i: Instruction) -> str:
    i.ignore("uni")
    return f"sim_line = {i.statement.line}; return;"


@translates("trap")
def trap(_: Instruction) -> str:
    return 'sim_fail("the kernel trapped.");'


@translates("nanosleep.u32")
def sleep(i: Instruction) -> str:
    return f"sim_clock += {i.get(0, 'u32')}; sim_poll(0);"


@translates("fence", "membar")
def fence(i: Instruction) -> str:
    """Memory is always consistent here, so a fence matters only to the search for hazards."""
    modifiers, i.modifiers = i.modifiers, []
    if "proxy" not in modifiers:
        return "sim_fence();"
    return "sim_fence_proxy();" if modifiers[1].startswith("async") and "global" not in modifiers else ""


@translates("setmaxnreg", "griddepcontrol")
def nothing(i: Instruction) -> str:
    """Registers are unlimited, and launches never overlap."""
    i.modifiers.clear()
    return ""
