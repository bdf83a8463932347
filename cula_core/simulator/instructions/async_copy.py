"""Asynchronous copies: per thread, in bulk, and through tensor maps."""

import re

from cula_core.simulator.instruction import Instruction, translates
from cula_core.simulator.instructions.barriers import mbarrier
from cula_core.simulator.instructions.memory import REDUCTIONS, reduction

_COMPLETE_TX = "mbarrier::complete_tx::bytes"
_MAP_FIELDS = (
    *("global_address", "global_stride", "global_dim", "box_dim", "element_stride"),
    *("rank", "elemtype", "swizzle_mode", "fill_mode"),
)


@translates("cp.async.ca", "cp.async.cg")
def copy(i: Instruction) -> str:
    hinted = bool(i.take("L2::cache_hint"))
    i.ignore_cache_hints()
    size = read = i.operands[2]
    if len(i.operands) - hinted > 3:
        name = i.statement.names.get(i.operands[3].lstrip("!"))
        read = f"{i.get(3, 'pred')} ? 0 : {size}" if name and name.predicate else i.get(3, "u32")
    return f"sim_copy_async({i.pointer(0, i.space(), size)}, {i.address(1, i.space())}, {size}, {read});"


@translates("cp.async.commit_group", "cp.async.bulk.commit_group")
def commit(i: Instruction) -> str:
    return f"sim_commit({int('bulk' in i.stem)});"


@translates("cp.async.wait_group", "cp.async.bulk.wait_group")
def wait(i: Instruction) -> str:
    i.ignore("read")
    return f"sim_wait_group({int('bulk' in i.stem)}, {i.get(0, 'u32')});"


@translates("cp.async.wait_all")
def wait_all(_: Instruction) -> str:
    return "sim_commit(0); sim_wait_group(0, 0);"


@translates("cp.async.mbarrier.arrive")
def arrive(i: Instruction) -> str:
    return f"sim_arrive_after_copies({mbarrier(i, 0)}, {int(not i.take('noinc'))});"


@translates("cp.async.bulk", "cp.reduce.async.bulk")
def copy_bulk(i: Instruction) -> str:
    i.ignore_cache_hints()
    size, operation = i.get(2, "u32"), reduction(i)[1] if "reduce" in i.stem else "(Reduction){}"
    target, source = (i.pointer(index, i.space(), size, 16) for index in (0, 1))
    return f"sim_copy_bulk({target}, {source}, {size}, {operation}, {_completion(i, 3)});"


@translates("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def copy_tensor(i: Instruction) -> str:
    i.ignore("tile", "cta_group::1")
    i.ignore_cache_hints()
    rank, load = i.need("1d", "2d", "3d", "4d", "5d")[0], i.space() == "shared"
    i.space()
    tensor_map, *coordinates = re.findall(r"[^\s,{}\[\]]+", i.operands[int(load)].replace(" + ", "+"))
    corner = ", ".join(i.get(each, "s32") for each in coordinates)
    operation = i.need(*REDUCTIONS).upper() if "reduce" in i.stem else "0"
    return (
        f"sim_copy_tensor({i.address(int(not load), 'shared')}, {i.address(tensor_map)}, "
        f"{rank}, (s32[5]){{{corner}}}, {operation}, {_completion(i, 2)});"
    )


@translates("tensormap.replace.tile")
def replace_field(i: Instruction) -> str:
    i.ignore("b1024")
    field = i.need(*_MAP_FIELDS) + (f"[{i.get(1, 'u32')}]" if len(i.operands) == 3 else "")
    return f"sim_tensor_map({i.pointer(0, i.space(), 128, 64)})->{field} = {i.get(-1, i.need('b32', 'b64'))};"


@translates("st.async")
def store(i: Instruction) -> str:
    i.ignore("weak", "v2", "v4", _COMPLETE_TX)
    i.need("b32", "u32", "s32", "f32")
    values, space = [i.get(each, "b32") for each in i.vector(1)], i.space()
    target = i.pointer(0, space, 4 * len(values))
    return f"u32 v[] = {{{', '.join(values)}}}; sim_store_async({target}, v, sizeof v, {i.pointer(2, space, 8)});"


def _completion(i: Instruction, operand: int) -> str:
    """The mbarrier that a bulk copy reports to, or null if it belongs to a bulk group."""
    return i.pointer(operand, "shared", 8) if i.need(_COMPLETE_TX, "bulk_group") == _COMPLETE_TX else "0"
