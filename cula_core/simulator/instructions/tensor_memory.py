"""The part of `tcgen05` that runtime/tensor_memory.c models."""

from cula_core.simulator.instruction import Instruction, translates
from cula_core.simulator.instructions.barriers import mbarrier
from cula_core.simulator.instructions.warp import collective

_COLLECTORS = [f"collector::b{i}::{use}" for i in range(4) for use in ("fill", "use", "lastuse", "discard")]


@translates("tcgen05.alloc", "tcgen05.dealloc", "tcgen05.relinquish_alloc_permit")
def allocate(i: Instruction) -> str:
    i.ignore("cta_group::1", "sync", "aligned", "shared::cta", "b32")
    inputs = [i.address(each, "shared") for each in i.operands]
    return collective(i, f"warp_{i.stem.replace('.', '_')}", inputs)


@translates(*(f"tcgen05.fence::{when}_thread_sync" for when in ("before", "after")))
@translates("tcgen05.wait::ld.sync.aligned", "tcgen05.wait::st.sync.aligned")
def order(_: Instruction) -> str:
    return ""


@translates("tcgen05.ld.sync.aligned.32x32b", "tcgen05.st.sync.aligned.32x32b")
def transfer(i: Instruction) -> str:
    load = ".ld." in i.stem
    registers = i.vector(int(not load))
    i.ignore("b32", f"x{len(registers)}")
    cells = {each: f"*sim_tcgen05_cell(at, {column})" for column, each in enumerate(registers)}
    moves = (
        i.set(each, "b32", cell) if load else f"{cell} = {i.get(each, 'b32')};"
        for each, cell in cells.items()
    )
    return f"u32 at = {i.address(int(load))};" + "".join(moves)


@translates("tcgen05.cp.cta_group::1.128x256b")
def copy(i: Instruction) -> str:
    return f"sim_tcgen05_start((Product){{{i.address(0)}, {i.get(1, 'u64')}}}, 1);"


@translates("tcgen05.mma.cta_group::1", "tcgen05.mma.ws.cta_group::1")
def multiply(i: Instruction) -> str:
    i.ignore("collector::a::discard")
    masked, b = i.operands[4].startswith("{"), i.get(2, "u64")
    if len(i.operands) != 5 + masked:
        i.refuse("these operands")
    fields = [i.address(0), i.address(1), b, i.get(3, "u32"), i.get(-1, "pred")]
    fields += [str(int(i.need("kind::f16", "kind::tf32") == "kind::tf32")), str(int(i.operands[1][0] == "["))]
    fields += [i.get(each, "u32") for each in i.vector(4)] if masked else []
    code = f"sim_tcgen05_start((Product){{{', '.join(fields)}}}, 0);"
    if ".ws." in i.stem:
        _, buffer, use = (i.take(*_COLLECTORS) or "collector::b0::discard").split("::")
        code += f"sim_tcgen05_collect({buffer[1]}, {b}, {int(use.endswith('use'))}, {int(use in ('fill', 'use'))});"
    return code


@translates("tcgen05.commit.cta_group::1.mbarrier::arrive::one")
def commit(i: Instruction) -> str:
    return f"sim_tcgen05_commit({mbarrier(i, 0)});"
