"""Branches, calls, and the instructions that only order or schedule."""

import re

from cula_core.simulator.instruction import Instruction, translates

_FUEL = "if (!--sim_fuel) sim_refuel();"
_RESTRICTIONS = ("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
_FENCED = {"generic": "FENCE_SHARED | FENCE_GLOBAL", "global": "FENCE_GLOBAL"}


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
    """One that is restricted to shared memory is taken to cover all."""
    i.ignore(*_RESTRICTIONS)
    return f"sim_fence({i.order('acq_rel')});"


@translates("fence.mbarrier_init.release.cluster")
def fence_initialisation(_: Instruction) -> str:
    return "sim_fence_mbarrier_init();"


@translates("fence.proxy", "membar.proxy")
def fence_proxy(i: Instruction) -> str:
    """No two addresses are aliases here."""
    proxy = i.need("alias", "async", "async::generic", "tensormap::generic")
    order, space = i.order(), "shared" if i.take(*_RESTRICTIONS) else i.space()
    if proxy == "tensormap::generic" and "ACQUIRES" in order:
        return f"sim_acquire_map({i.pointer(0, 'generic', 128, 64)});"
    if proxy == "tensormap::generic":
        return "sim_fence_proxy(FENCE_MAPS);"
    return "" if proxy == "alias" else f"sim_fence_proxy({_FENCED.get(space, 'FENCE_SHARED')});"


@translates("setmaxnreg")
def set_registers(i: Instruction) -> str:
    i.ignore("sync", "aligned", "u32")
    return f"sim_set_registers({i.get(0, 'u32')}, {int(i.need('inc', 'dec') == 'inc')});"


@translates("griddepcontrol")
def nothing(i: Instruction) -> str:
    """Launches never overlap."""
    i.modifiers.clear()
    return ""
