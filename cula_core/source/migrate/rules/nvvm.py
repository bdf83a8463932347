"""NVVM calls become ops. A parameter is listed with its names in every release."""

import ast
from functools import partial
from typing import Any

from cula_core.source.migrate.site import Site, is_none
from cula_core.source.migrate.values import Stays, Value, is_float, signed, unsigned

# The calls that take nothing, with the op's arguments.
_PLAIN = {
    "cp_async_commit_group": ("cp_async_commit_group",),
    "cp_async_bulk_commit_group": ("cp_async_bulk_commit_group",),
    "fence_mbarrier_init": ("fence_mbarrier_init",),
    "griddepcontrol_wait": ("griddepcontrol", '"wait"'),
    "griddepcontrol_launch_dependents": ("griddepcontrol", '"launch_dependents"'),
    **{
        f"fence_{sem}_{scope}": ("fence", f'"{sem}"', f'scope="{scope}"')
        for sem in ("acq_rel", "sc")
        for scope in ("cta", "cluster", "gpu", "sys")
    },
}
_ATOMIC = {name: name for name in ("add", "and", "or", "xor", "exch", "min", "max")}
_ATOMIC |= {"fadd": "add", "umin": "min", "umax": "max", "inc": "inc", "dec": "dec"}
_MMA_KINDS = {"f16": "f16", "tf32": "tf32", "f8f6f4": "f8f6f4", "int8": "i8", "i8": "i8"}


def _word(site: Site, node: ast.expr | None, known: Any = None) -> str | None:
    """An enum's member as the string that an op takes. `known` maps the members that have one."""
    if node is None:
        return None
    member = site.member(node).removeprefix("shape_")
    if known is not None and member not in known:
        raise Stays(f"the op has no form for `{member.upper()}`")
    return f'"{known[member] if isinstance(known, dict) else member}"'


def _flag(site: Site, node: ast.expr | None) -> str | None:
    if node is None or isinstance(node, ast.Constant):
        return "True" if node and node.value else None
    return f"bool({site.same(node)})"


def _group(site: Site, node: ast.expr | None) -> str | None:
    return "2" if node and _word(site, node, ("cta_1", "cta_2")) == '"cta_2"' else None


def _optional(site: Site, node: ast.expr | None) -> str | None:
    """An operand that may be written `x if condition else None`."""
    if isinstance(node, ast.IfExp) and is_none(node.orelse):
        parts = [(node.body, site.operand(node.body)), (node.test, site.same(node.test))]
        return site.rewriter.source.piece(node, parts)
    return site.operand(node) if node else None


def _address(site: Site, node: ast.expr, space: str | None = None) -> str:
    value = site.value(node)
    if value.kind == "pointer" or (value.kind == "address" and value.space == space):
        return value.code
    raise Stays("the source does not show the address or the `cute.Pointer` behind its LLVM pointer")


def _plain(name: str, site: Site) -> Value:
    site.arguments("")
    op, *arguments = _PLAIN[name]
    return site.effect(site.call(f"ops.{op}", *arguments))


def _extremum(name: str, site: Site) -> Value:
    given = site.arguments("a b", "c ftz nan abs", typed=True)
    if "Float32" not in (site.value(given[each]).dtype for each in "ab"):
        raise Stays("the source does not show that its operands are Float32")
    operands = filter(None, (_optional(site, given[each]) for each in "abc"))
    flags = {each: _flag(site, given[each]) for each in ("ftz", "nan", "abs")}
    return site.scalar(site.call(f"ops.{name}", *operands, **flags), "Float32")  # type: ignore[arg-type]


def _atomic(site: Site) -> Value:
    given = site.arguments("op ptr a", "mem_order syncscope", typed=True)
    op, value = site.member(given["op"]), site.value(given["a"])
    if value.kind != "scalar" or value.dtype is None or is_float(value.dtype) != (op == "fadd"):
        raise Stays("the source does not show the type of its operand, or the op has no such form")
    dtype = (unsigned if op in ("umin", "umax", "inc", "dec") else signed)(value.dtype)
    code = site.call(
        "ops.atom",
        _address(site, given["ptr"]),
        site.cast(given["a"], dtype),
        op=_word(site, given["op"], _ATOMIC),
        sem=_word(site, given["mem_order"], ("relaxed", "acquire", "release", "acq_rel")),
        scope=_word(site, given["syncscope"]),
    )
    return site.scalar(code, dtype)


def _aligned(site: Site, node: ast.expr | None) -> str | None:
    """Ops are aligned unless told otherwise, and NVVM's calls the other way round."""
    flag = _flag(site, node)
    return None if flag == "True" else flag or "False"


def _barrier(site: Site) -> Value:
    given = site.arguments("barrier_id", "thread_count aligned")
    if given["aligned"] is None:
        raise Stays("whether it is aligned by default differs between releases")
    operands = filter(None, (_optional(site, given[each]) for each in ("barrier_id", "thread_count")))
    return site.effect(site.call("ops.barrier_sync", *operands, aligned=_aligned(site, given["aligned"])))


def _cluster(op: str, sem: str | None, site: Site) -> Value:
    aligned = _aligned(site, site.arguments("", "aligned")["aligned"])
    return site.effect(site.call(f"ops.barrier_cluster_{op}", sem=sem, aligned=aligned))


def _membar(site: Site) -> Value:
    return site.effect(site.call("ops.fence", '"sc"', scope=_word(site, site.arguments("scope")["scope"])))


def _tcgen05_word(op: str, known: Any, site: Site) -> Value:
    return site.effect(site.call(f"ops.{op}", str(_word(site, site.arguments("kind")["kind"], known))))


def _with_count(site: Site, before: str, after: str, keywords: str) -> dict[str, Any]:
    """Some builds take `num` between the two groups of parameters."""
    call: Any = site.node
    has_count = len(call.args) > len(f"{before} {after}".split()) or any(
        k.arg == "num" for k in call.keywords
    )
    return site.arguments(f"{before} {'num' * has_count} {after}", keywords)


def _load(site: Site) -> Value:
    given = _with_count(site, "res shape", "tmem_addr", "pack")
    result, shape = site.type(given["res"], "scalar", "vector"), _word(site, given["shape"])
    registers = {'"32x32b"': 1, '"16x64b"': 1, '"16x128b"': 2, '"16x256b"': 4}.get(str(shape))
    if registers is None or result.dtype not in ("Int32", "Float32"):
        raise Stays("only loads of 32-bit registers without a half-split offset are converted")
    num = result.count or "1"
    code = site.call(
        "ops.tcgen05_ld",
        _address(site, given["tmem_addr"], "tmem"),
        num=num if registers == 1 else f"({num}) // {registers}",
        shape=shape,
        dtype=site.dsl("Float32") if result.dtype == "Float32" else None,
        pack=_flag(site, given["pack"]),
    )
    if result.kind == "scalar":
        return site.scalar(f"{code}[0]", result.dtype)
    site.require_current_place()
    return site.vector(site.layout(f"{site.public('cula_core.ops')}.tensor_ssa", [code]), result.dtype)


def _store(site: Site) -> Value:
    given = _with_count(site, "shape", "tmem_addr val/r", "unpack")
    values, is_scalar = site.operand(given["val"]), site.value(given["val"]).kind == "scalar"
    code = site.call(
        "ops.tcgen05_st",
        _address(site, given["tmem_addr"], "tmem"),
        f"({values},)" if is_scalar else _registers(site, given["val"]),
        shape=_word(site, given["shape"], ("32x32b", "16x64b", "16x128b", "16x256b")),
        unpack=_flag(site, given["unpack"]),
    )
    return site.effect(code)


def _registers(site: Site, node: ast.expr) -> str:
    code = site.operand(node)
    return code if site.value(node).kind == "vector" else f"{site.public('cula_core.compat')}.flat({code})"


def _copy(site: Site) -> Value:
    given = site.arguments("shape taddr smem_desc", "group/cta_group")
    operands = (_address(site, given["taddr"], "tmem"), site.operand(given["smem_desc"]))
    shape = _word(site, given["shape"], ("128x256b", "4x256b", "128x128b"))
    return site.effect(
        site.call("ops.tcgen05_cp", *operands, shape=shape, cta_group=_group(site, given["group"]))
    )


def _with_group(op: str, parameters: str, space: str, site: Site) -> Value:
    *operands, group = site.arguments(parameters, "group").values()
    codes = [site.operand(each) if i else _address(site, each, space) for i, each in enumerate(operands)]
    return site.effect(site.call(f"ops.{op}", *codes, cta_group=_group(site, group)))


def _mma_operands(site: Site, given: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    a = site.value(given["a"])
    in_tmem = a.kind in ("address", "pointer")
    operands = [
        _address(site, given["d"], "tmem"),
        _address(site, given["a"], "tmem") if in_tmem else site.operand(given["a"]),
        *(site.operand(given[each]) for each in ("b", "idesc", "enable_input_d")),
    ]
    return operands, {"kind": _word(site, given["kind"], _MMA_KINDS), "a_from": '"tmem"' if in_tmem else None}


_MATRICES = "d/matrix_d a/matrix_a b/matrix_b idesc enable_input_d"


def _mma(site: Site) -> Value:
    given = site.arguments(f"kind/mma_kind cta_group {_MATRICES}", "disable_output_lane/write_disable_mask")
    operands, keywords = _mma_operands(site, given)
    mask = given["disable_output_lane"] and _registers(site, given["disable_output_lane"])
    keywords |= {"cta_group": _group(site, given["cta_group"]), "disable_output_lane": mask}
    return site.effect(site.call("ops.tcgen05_mma", *operands, **keywords))


def _mma_ws(site: Site) -> Value:
    optional = "collector_b_buffer collector_op zero_col_mask/col_b_zero_mask"
    given = site.arguments(f"kind/mma_kind {_MATRICES}", optional)
    operands, keywords = _mma_operands(site, given)
    parts = [given["collector_b_buffer"], given["collector_op"]]
    if any(part and not site.value(part).static for part in parts):
        codes = (site.same(part) if part else "None" for part in parts)
        keywords["collector"] = f"{site.public('cula_core.compat')}.collector({', '.join(codes)})"
    elif any(parts):
        buffer, use = (
            site.member(p) if p else default for p, default in zip(parts, ("b0", "discard"), strict=True)
        )
        keywords["collector"] = f'"{buffer}::{use}"'
    keywords["zero_column_mask"] = _optional(site, given["zero_col_mask"])
    return site.effect(site.call("ops.tcgen05_mma_ws", *operands, **keywords))


_RULES = {
    **{name: partial(_plain, name) for name in _PLAIN},
    **{name: partial(_extremum, name) for name in ("fmin", "fmax")},
    "atomicrmw": _atomic,
    "barrier_cta_sync": _barrier,
    "cluster_arrive": partial(_cluster, "arrive", None),
    "cluster_arrive_relaxed": partial(_cluster, "arrive", '"relaxed"'),
    "cluster_wait": partial(_cluster, "wait", None),
    "memory_barrier": _membar,
    "tcgen05_alloc": partial(_with_group, "tcgen05_alloc", "addr n_cols", "shared"),
    "tcgen05_dealloc": partial(_with_group, "tcgen05_dealloc", "taddr/tmem_addr n_cols", "tmem"),
    "tcgen05_commit": partial(_with_group, "tcgen05_commit", "addr", "shared"),
    "tcgen05_commit_arrive": partial(_with_group, "tcgen05_commit", "addr", "shared"),
    "tcgen05_relinquish_alloc_permit": partial(_with_group, "tcgen05_relinquish", "", ""),
    "tcgen05_fence": partial(_tcgen05_word, "tcgen05_fence", ("before_thread_sync", "after_thread_sync")),
    "tcgen05_wait": partial(_tcgen05_word, "tcgen05_wait", {"load": "ld", "store": "st"}),
    "tcgen05_ld": _load,
    "tcgen05_st": _store,
    "tcgen05_cp": _copy,
    "tcgen05_mma": _mma,
    "tcgen05_mma_ws": _mma_ws,
}
RULES = {f"nvvm.{name}": rule for name, rule in _RULES.items()}
