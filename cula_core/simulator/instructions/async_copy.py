"""Asynchronous copies: per thread, in bulk, and through tensor maps."""

import re

from cula_core.simulator.instruction import TYPES, Instruction, storage, struct, translates, width
from cula_core.simulator.instructions.barriers import mbarrier
from cula_core.simulator.instructions.memory import REDUCTIONS, reduction

_COMPLETE_TX = "mbarrier::complete_tx::bytes"
_MAP_FIELDS = (
    *("global_address", "global_stride", "global_dim", "box_dim", "element_stride"),
    *("rank", "elemtype", "interleave_layout", "swizzle_mode", "swizzle_atomicity", "fill_mode"),
)


@translates("cp.async.ca", "cp.async.cg")
def copy(i: Instruction) -> str:
    hinted = bool(i.take("L2::cache_hint"))
    i.ignore_cache_hints()
    size = read = i.operands[2]
    if len(i.operands) - hinted > 3:
        name = i.names.get(i.operands[3].lstrip("!"))
        read = f"{i.get(3, 'pred')} ? 0 : {size}" if name and name.predicate else i.get(3, "u32")
    return f"sim_copy_async({i.pointer(0, i.space(), size)}, {i.address(1, i.space())}, {size}, {read});"


@translates("cp.async.commit_group", "cp.async.bulk.commit_group")
def commit(i: Instruction) -> str:
    return f"sim_commit({int('bulk' in i.stem)});"


@translates("cp.async.wait_group", "cp.async.bulk.wait_group")
def wait(i: Instruction) -> str:
    if "bulk" in i.stem:
        return f"sim_wait_bulk_group({i.get(0, 'u32')}, {int(bool(i.take('read')))});"
    return f"sim_wait_group({i.get(0, 'u32')});"


@translates("cp.async.wait_all")
def wait_all(_: Instruction) -> str:
    return "sim_commit(0); sim_wait_group(0);"


@translates("cp.async.mbarrier.arrive")
def arrive(i: Instruction) -> str:
    return f"sim_arrive_after_copies({mbarrier(i, 0)}, {int(not i.take('noinc'))});"


@translates("cp.async.bulk", "cp.reduce.async.bulk")
def copy_bulk(i: Instruction) -> str:
    i.ignore_cache_hints()
    size, operation = i.get(2, "u32"), reduction(i)[1] if "reduce" in i.stem else "(Reduction){}"
    target, source = (i.pointer(index, i.space(), size, 16) for index in (0, 1))
    barrier, multicast = _completion(i, 3)
    return f"sim_copy_bulk({target}, {source}, {size}, {operation}, {barrier}, {multicast});"


@translates("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def copy_tensor(i: Instruction) -> str:
    i.ignore("tile", "cta_group::1")
    i.ignore_cache_hints()
    rank, load = i.need("1d", "2d", "3d", "4d", "5d")[0], i.space() != "global"
    i.space()
    tensor_map, *coordinates = re.findall(r"[^\s,{}\[\]]+", i.operands[int(load)].replace(" + ", "+"))
    barrier, multicast = _completion(i, 2)
    fields = {
        "shared": i.address(int(not load), "cluster"),
        "map": i.address(tensor_map),
        "rank": rank,
        "gathers": int(bool(i.take("tile::gather4", "tile::scatter4"))),
        "operation": i.need(*REDUCTIONS).upper() if "reduce" in i.stem else 0,
        "multicast": multicast,
        "pair": int(bool(i.take("cta_group::2"))),
        "barrier": barrier,
        "corner": [i.get(each, "s32") for each in coordinates],
    }
    return f"sim_copy_tensor({struct('TensorCopy', fields)});"


@translates("tensormap.replace.tile")
def replace_field(i: Instruction) -> str:
    i.ignore("b1024")
    field, axis = i.need(*_MAP_FIELDS).upper(), i.get(1, "u32") if len(i.operands) == 3 else 0
    tensor_map = f"sim_access({i.pointer(0, i.space(), 128, 64)}, 128, WRITE)"
    return f"replace_field({tensor_map}, {field}, {axis}, {i.get(-1, i.need('b32', 'b64'))});"


@translates("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release")
def publish_map(i: Instruction) -> str:
    i.ignore("sync", "aligned")
    i.order()
    return f"sim_publish_map({i.pointer(0, 'global', 128)}, {i.pointer(1, 'shared', 128)});"


@translates("st.async", "red.async")
def store(i: Instruction) -> str:
    """With no mbarrier, it is a release to global memory."""
    reports, order = i.take(_COMPLETE_TX), i.order("release")
    i.ignore("v2", "v4")
    kind, operation = reduction(i) if i.stem == "red.async" else (i.need(*TYPES), "(Reduction){}")
    values, space = [i.get(each, kind) for each in i.vector(1)], i.space()
    size = len(values) * width(kind) // 8
    code = f"{storage(kind)} v[] = {{{', '.join(values)}}}; void *p = {i.pointer(0, space, size)};"
    if reports:
        return f"{code} sim_store_async(p, v, {size}, {operation}, {i.pointer(2, space, 8)});"
    update = f"reduce(p, v, {size}, {operation}, 1);" if i.stem == "red.async" else f"memcpy(p, v, {size});"
    mode = "WRITE | UPDATES" if i.stem == "red.async" else "WRITE"
    return f"{code} sim_strong(p, {size}, {mode} | {order or 'STRONG'}); {update}"


@translates("st.bulk")
def store_zeros(i: Instruction) -> str:
    i.ignore("weak")
    code = f"u64 size = {i.get(1, 'u32')}; u8 *p = {i.pointer(0, i.space(), 'size', 8)};"
    return code + "for (u64 at = 0; at < size; at += 8) sim_store(p + at, &(u64){0}, 8);"


@translates("clusterlaunchcontrol.try_cancel.async")
def cancel(i: Instruction) -> str:
    i.ignore("b128", _COMPLETE_TX)
    space, multicast = i.space(), int(bool(i.take("multicast::cluster::all")))
    return f"sim_cancel_cluster({i.pointer(0, space, 16)}, {i.pointer(1, space, 8)}, {multicast});"


@translates("clusterlaunchcontrol.query_cancel")
def query_cancel(i: Instruction) -> str:
    i.ignore("pred", "v4", "b32", "b128")
    words = {"get_first_ctaid": 0, "is_canceled": 3} | {
        f"get_first_ctaid::{x}": at for at, x in enumerate("xyz")
    }
    first = words[i.need(*words)]
    return f"u128 t = {i.get(1, 'b128')};" + "".join(
        i.set(each, "b32", f"t >> {32 * word}") for word, each in enumerate(i.vector(0), first)
    )


def _completion(i: Instruction, operand: int) -> tuple[str, str]:
    """The mbarrier that a bulk copy reports to, or null if it belongs to a bulk group; and its multicast mask."""
    if i.need(_COMPLETE_TX, "bulk_group") != _COMPLETE_TX:
        return "0", "0"
    return i.pointer(operand, "cluster", 8), i.get(operand + 1, "u16") if i.take(
        "multicast::cluster"
    ) else "0"
