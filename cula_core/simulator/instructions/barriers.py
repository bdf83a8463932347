"""The barriers of warps, blocks and clusters, and mbarriers."""

from cula_core.simulator.instruction import Instruction, translates

_REDUCED = {"popc": "n", "and": "n == sim_thread->barrier_total", "or": "n != 0"}


@translates("bar.warp.sync")
def warp_barrier(i: Instruction) -> str:
    return f"sim_warp_barrier({i.get(0, 'b32')});"


@translates("bar", "barrier")
def barrier(i: Instruction) -> str:
    i.ignore("cta", "u32", "pred")
    aligned = int(bool(i.take("aligned")) or i.stem == "bar")
    action = i.need("sync", "arrive", "red")
    operands = i.operands[1:-1] if action == "red" else i.operands
    index, count = (*(i.get(each, "u32") for each in operands), "0")[:2]
    if action != "red":
        return f"sim_barrier({index}, {count}, {int(action == 'sync')}, {aligned}, 0);"
    call = f"u32 n = sim_barrier({index}, {count}, 1, {aligned}, {i.get(-1, 'pred')});"
    return call + i.set(0, "u32", _REDUCED[i.need(*_REDUCED)])


@translates("barrier.cluster")
def cluster_barrier(i: Instruction) -> str:
    aligned, order = int(bool(i.take("aligned"))), i.order("release", "cluster")
    if i.need("arrive", "wait") == "wait":
        return f"sim_cluster_wait({aligned});"
    return f"sim_cluster_arrive({order}, {aligned});"


def mbarrier(i: Instruction, operand: int) -> str:
    """Take an mbarrier instruction's common modifiers. Returns a pointer to the barrier."""
    i.ignore("b64")
    return i.pointer(operand, i.space(), 8)


@translates("mbarrier.init")
def initialise(i: Instruction) -> str:
    return f"sim_mbarrier_init({mbarrier(i, 0)}, {i.get(1, 'u32')});"


@translates("mbarrier.inval")
def invalidate(i: Instruction) -> str:
    return f"sim_store({mbarrier(i, 0)}, &(s64){{-1}}, 8);"


@translates("mbarrier.arrive", "mbarrier.arrive_drop")
def arrive(i: Instruction) -> str:
    i.ignore("noComplete")
    extra = i.get(2, "u32") if len(i.operands) > 2 else "1"
    arrivals, transactions = ("1", extra) if i.take("expect_tx") else (extra, "0")
    how = f"{int(i.stem.endswith('drop'))}, {i.order('release', 'cta')}"
    return i.set(0, "b64", f"sim_mbarrier_arrive({mbarrier(i, 1)}, {arrivals}, {transactions}, {how})")


@translates("mbarrier.expect_tx", "mbarrier.complete_tx")
def transact(i: Instruction) -> str:
    sign = "-" if i.stem.endswith("complete_tx") else ""
    order = i.order("relaxed", "cta")
    return f"sim_mbarrier_arrive({mbarrier(i, 0)}, 0, {sign}{i.get(1, 's32')}, 0, {order});"


@translates("mbarrier.try_wait", "mbarrier.test_wait")
def wait(i: Instruction) -> str:
    """The state that an arrival returns is its phase's parity."""
    i.ignore("parity")
    order = i.order("acquire", "cta")
    return i.set(0, "pred", f"sim_mbarrier_wait({mbarrier(i, 1)}, {i.get(2, 'u32')} & 1, {order})")
