"""NVVM's calls become ops. `templates` explains the table; `matrices` has the calls for tensor cores."""

import ast
from functools import partial
from typing import Any

from cula_core.source.editing.code import fill, sequence
from cula_core.source.lint import forms
from cula_core.source.migrate.rules import templates
from cula_core.source.migrate.rules.templates import Template, arguments, op_call, written
from cula_core.source.migrate.site import Site, quoted
from cula_core.source.migrate.values import Stays, Value

_INTEGER_OPS = {name: (name.lower(), "signed") for name in ("ADD", "AND", "OR", "XOR", "MIN", "MAX")} | {
    "UMIN": ("min", "unsigned"),
    "UMAX": ("max", "unsigned"),
}
_ATOMIC_OPS = _INTEGER_OPS | {"FADD": ("add", "signed"), "EXCH": ("exch", "signed"), "CAS": ("cas", "signed")}
_ATOMIC_OPS |= {"INC": ("inc", "unsigned"), "DEC": ("dec", "unsigned")}
_REDUCTIONS = _INTEGER_OPS | {"FMIN": ("min", "signed"), "FMAX": ("max", "signed")}
_RED_TYPES = {
    **dict.fromkeys(("S32", "S64", "B32", "B64", "F32", "F64"), "signed"),
    **dict.fromkeys(("U32", "U64"), "unsigned"),
}
_WIDE = {"clock64": "Int64", "globaltimer": "Int64"}
_WAIT = "({addr:shared}, {phase}, sem={order:word}, scope={scope:word}) -> Boolean"
_ARRIVE = "sem={order:word}, scope={scope:word})"
_HINT = "cache_policy={l2_cache_hint}"
_TILE = "{tma_descriptor:pointer}, {coordinates:same}"

_ARITHMETIC: dict[str, Template] = {
    **{
        f"{name}(..., a, b, *, c, ftz, nan, abs)": f"{name}({{a}}, {{b}}, {{c}}, ftz={{ftz:flag}}, nan={{nan:flag}}, "
        "abs={abs:flag}) -> Float32"
        for name in ("fmin", "fmax")
    },
    **{
        f"{name}(..., src, *, ftz)": f"{op}({{src:signed}}, ftz={{ftz:flag}}) -> like"
        for name, op in {"sin": "sin", "cos": "cos", "ex2": "ex2", "log2": "lg2", "rsqrt": "rsqrt"}.items()
    },
    "fabs(..., value, *, ftz)": "fabs({value:signed}, ftz={ftz:flag}) -> like",
    "rcp_approx_ftz_f(..., arg)": "rcp({arg}, ftz=True) -> Float32",
    "fma(..., a, b, c, rnd, *, ftz)": "fma({a:signed}, {b:signed}, {c:signed}, rnd={rnd:word}, ftz={ftz:flag}) -> like",
    "prmt(..., lo, selector, mode, *, hi)": "prmt({lo}, {hi|0}, {selector}, mode={mode:word}) -> Int32",
    "convert_float_to_tf32/cvt_float_to_tf32(..., src, rnd, *, sat, relu)": (
        "cvt_tf32({src}, rnd={rnd:word}, satfinite={sat:saturation}, relu={relu:flag}) -> Int32"
    ),
}
_WARP: dict[str, Template] = {
    "redux_sync(..., val, kind, mask_and_clamp, *, abs, nan)": (
        "kind",
        {
            name: f'redux({{val:{sign}}}, op="{op}", abs={{abs:flag}}, nan={{nan:flag}}, '
            "membermask={mask_and_clamp}) -> like"
            for name, (op, sign) in _REDUCTIONS.items()
        },
    ),
    "vote_sync(..., mask, pred, kind)": (
        "kind",
        {
            mode: f'vote({{pred}}, mode="{mode}", membermask={{mask}}) -> {"Int32" if mode == "ballot" else "Boolean"}'
            for mode in ("any", "all", "uni", "ballot")
        },
    ),
    "vote_ballot_sync(..., mask, pred)": 'vote({pred}, mode="ballot", membermask={mask}) -> Int32',
    "match_sync(..., thread_mask, val, kind)": (
        "kind",
        {"any": "match_sync({val}, membermask={thread_mask}) -> Int32"},
    ),
    "elect_sync(..., *, membermask)": "elect_sync(mask={membermask}) -> Boolean",
    "bar_warp_sync(mask)": "bar_warp_sync({mask})",
    "nanosleep(duration)": "nanosleep({duration})",
    "exit()": "exit_thread()",
    **{
        f"read_ptx_sreg_{name}(...)": f'special_register("{name}") -> {_WIDE.get(name, "Int32")}'
        for name in map(ast.literal_eval, forms.choices_of("special_register", "name") or ())
    },
}
_SYNCHRONISATION: dict[str, Template] = {
    "barrier0()": "barrier_sync(0)",
    "barrier(*, barrier_id, number_of_threads)": "barrier_sync({barrier_id|0}, {number_of_threads})",
    "barrier_arrive(number_of_threads, *, barrier_id)": "barrier_arrive({barrier_id|0}, {number_of_threads})",
    # Whether these two are aligned by default differs between releases, so the call must say.
    "barrier_cta_sync(barrier_id, aligned, *, thread_count)": (
        "barrier_sync({barrier_id}, {thread_count}, aligned={aligned:aligned})"
    ),
    "barrier_cta_arrive(barrier_id, thread_count, aligned)": (
        "barrier_arrive({barrier_id}, {thread_count}, aligned={aligned:aligned})"
    ),
    "cluster_arrive(*, aligned)": "barrier_cluster_arrive(aligned={aligned:aligned|False})",
    "cluster_arrive_relaxed(*, aligned)": 'barrier_cluster_arrive(sem="relaxed", aligned={aligned:aligned|False})',
    "cluster_wait(*, aligned)": "barrier_cluster_wait(aligned={aligned:aligned|False})",
    "memory_barrier(scope)": 'fence("sc", scope={scope:word})',
    **{
        f"fence_{sem}_{scope}()": f'fence("{sem}", scope="{scope}")'
        for sem in ("acq_rel", "sc")
        for scope in ("cta", "cluster", "gpu", "sys")
    },
    "fence_sync_restrict(order)": 'fence({order:word}, scope="cluster", sync_restrict=True)',
    "fence_mbarrier_init()": "fence_mbarrier_init()",
    "fence_proxy(kind, *, space)": (
        "kind",
        {
            "alias": 'fence_proxy("alias")',
            "async_": 'fence_proxy("async")',
            "async_global": 'fence_proxy("async", space="global")',
            "async_shared": 'fence_proxy("async", space={space:word|"shared"})',
        },
    ),
    "fence_proxy_release(scope)": 'fence_tensormap("release", scope={scope:word})',
    "fence_proxy_acquire(scope, addr, size)": 'fence_tensormap("acquire", {addr:pointer}, scope={scope:word})',
    "griddepcontrol(kind)": "griddepcontrol({kind:word})",
    "griddepcontrol_wait()": 'griddepcontrol("wait")',
    "griddepcontrol_launch_dependents()": 'griddepcontrol("launch_dependents")',
    "setmaxregister(reg_count, action)": "setmaxnreg({action:word}, {reg_count:same})",
    "mbarrier_init/mbarrier_init_shared(addr, count)": "mbarrier_init({addr:shared}, {count})",
    "mbarrier_arrive/mbarrier_arrive_shared(..., addr, *, count, scope, relaxed)": (
        "mbarrier_arrive({addr:pointer}, count={count}, sem={relaxed:relaxed}, scope={scope:word}) -> unused"
    ),
    "mbarrier_arrive_expect_tx/mbarrier_arrive_expect_tx_shared(addr, txcount, *, scope, relaxed)": (
        "mbarrier_arrive({addr:pointer}, expect_tx={txcount}, sem={relaxed:relaxed}, scope={scope:word}) -> unused"
    ),
    "mbarrier_expect_tx(addr, txcount, *, scope)": "mbarrier_expect_tx({addr:pointer}, {txcount}, scope={scope:word})",
    "mbarrier_txn(addr, count, kind, *, scope, order)": (
        "kind",
        {
            "ARRIVE": "mbarrier_arrive({addr:pointer}, count={count}, " + _ARRIVE,
            "ARRIVE_EXPECT_TX": "mbarrier_arrive({addr:pointer}, expect_tx={count}, " + _ARRIVE,
            "EXPECT_TX": "mbarrier_expect_tx({addr:pointer}, {count}, scope={scope:word})",
        },
    ),
    "mbarrier_wait_parity(..., addr, phase, kind, *, scope, order)": (
        "kind",
        {"TRY": "mbarrier_try_wait" + _WAIT, "TEST": "mbarrier_test_wait" + _WAIT},
    ),
    "mbarrier_try_wait_parity_timelimit(..., addr, phase, time_limit, *, scope, order)": (
        "mbarrier_try_wait" + _WAIT.replace("{phase}", "{phase}, time_limit={time_limit}")
    ),
}
_MEMORY: dict[str, Template] = {
    "red(op, type_, a, b, *, mem_order, mem_scope)": (
        "type_",
        {
            name: f"red({{a:pointer}}, {{b:{sign}}}, op={{op:word}}, sem={{mem_order:word}}, scope={{mem_scope:word}})"
            for name, sign in _RED_TYPES.items()
        },
    ),
    "prefetch_tensormap(tma_descriptor)": 'prefetch({tma_descriptor:pointer}, kind="tensormap")',
    "store_async(addr, value, mbarrier)": "st_async({addr:pointer}, {value:registers}, {mbarrier:pointer})",
    "cp_async_shared_global(dst, src, size, modifier, *, cp_size)": (
        "cp_async({dst:shared}, {src:pointer}, size={size:same}, cop={modifier:word}, src_size={cp_size})"
    ),
    "cp_async_commit_group()": "cp_async_commit_group()",
    "cp_async_wait_group(n)": "cp_async_wait_group({n:same})",
    "cp_async_mbarrier_arrive/cp_async_mbarrier_arrive_shared(addr, *, noinc)": (
        "cp_async_mbarrier_arrive({addr:shared}, noinc={noinc:flag})"
    ),
    "cp_async_bulk_commit_group()": "cp_async_bulk_commit_group()",
    "cp_async_bulk_wait_group(group, *, read)": "cp_async_bulk_wait_group({group:same}, read={read:flag})",
    "cp_async_bulk_prefetch(src_mem, size, *, l2_cache_hint)": (
        f"cp_async_bulk_prefetch({{src_mem:pointer}}, {{size}}, {_HINT})"
    ),
    "cp_async_bulk_global_shared_cta(dst_mem, src_mem, size, *, l2_cache_hint)": (
        f"cp_async_bulk({{dst_mem:pointer}}, {{src_mem:pointer}}, {{size}}, {_HINT})"
    ),
    "cp_async_bulk_shared_cluster_global/cp_async_bulk_shared_cluster_shared_cta"
    "(dst_mem, src_mem, mbar, size, *, multicast_mask, l2_cache_hint)": (
        "cp_async_bulk({dst_mem:pointer}, {src_mem:pointer}, {size}, {mbar:pointer}, multicast={multicast_mask}, "
        f"{_HINT})"
    ),
    "cp_async_bulk_tensor_shared_cluster_global"
    "(dst_mem, tma_descriptor, coordinates, mbar, im2col_offsets, "
    "*, multicast_mask, l2_cache_hint, group, mode/load_mode)": (
        f"tma_load({{dst_mem:pointer}}, {_TILE}, {{mbar:pointer}}, {{im2col_offsets:tiled}}, "
        f"multicast={{multicast_mask}}, {_HINT}, cta_group={{group:word}}, {{mode:tiled}})"
    ),
    "cp_async_bulk_tensor_global_shared_cta(tma_descriptor, src_mem, coordinates, *, l2_cache_hint)": (
        f"tma_store({_TILE}, {{src_mem:shared}}, {_HINT})"
    ),
    "cp_async_bulk_tensor_reduce(tma_descriptor, src_mem, red_kind, coordinates, *, l2_cache_hint)": (
        f"tma_store({_TILE}, {{src_mem:shared}}, op={{red_kind:word}}, {_HINT})"
    ),
    "cp_async_bulk_tensor_prefetch(tma_descriptor, coordinates, im2col_offsets, *, l2_cache_hint)": (
        f"tma_prefetch({_TILE}, {{im2col_offsets:tiled}}, {_HINT})"
    ),
    "clusterlaunchcontrol_try_cancel(addr/smem_address, mbar/mbarrier, *, multicast)": (
        "clusterlaunchcontrol_try_cancel({addr:shared}, {mbar:shared}, multicast={multicast:flag})"
    ),
}


def _atomic(site: Site) -> Value:
    given = arguments(site, "..., op, ptr, a, *, b, mem_order, syncscope")
    member, compare = site.member(given["op"]), ""
    if member == "CAS":
        # The bindings that take a result type compare with `b`. Of those that do not, the later ones compare with `a`.
        call: Any = site.node
        if len(call.args) + sum(each.arg in ("res", "op", "ptr", "a") for each in call.keywords) < 4:
            raise Stays(
                "CuTeDSL 4.6 swapped its two values, so the source does not show which one is compared"
            )
        compare = "compare={b:signed}, "
    if member not in _ATOMIC_OPS:
        raise Stays(f"the op has no form for `{member}`")
    op, sign = _ATOMIC_OPS[member]
    options = compare + "sem={mem_order:word}, scope={syncscope:word}"
    return written(site, f'atom({{ptr:pointer}}, {{a:{sign}}}, op="{op}", {options}) -> like', given)


def _prefetch(site: Site) -> Value:
    given = arguments(site, "addr, *, cache_level, tensormap")
    if given["cache_level"] and not given["tensormap"]:
        return written(site, "prefetch({addr:pointer}, kind={cache_level:word})", given)
    if site.strings.constant(given["tensormap"]) is not True:
        raise Stays("the source does not show what it prefetches")
    return written(site, 'prefetch({addr:pointer}, kind="tensormap")', given)


def _shuffle(site: Site) -> Value:
    """NVVM packs the width of a segment and the last lane into one number."""
    given = arguments(site, "..., thread_mask, val, offset, mask_and_clamp, kind")
    mode, packed = site.member(given["kind"]), site.number(given["mask_and_clamp"])
    widths = {(32 - width) << 8 | (0 if mode == "up" else 31): width for width in (2, 4, 8, 16, 32)}
    if packed not in widths:
        raise Stays(f"the op has no form for a mask and clamp of {packed}")
    width = f"width={widths[packed]}, " * (widths[packed] != 32)
    return written(
        site,
        f'shfl({{val:signed}}, {{offset}}, mode="{mode}", {width}membermask={{thread_mask}}) -> like',
        given,
    )


def _rounded(op: str, site: Site) -> Value:
    """Without a rounding mode, the assembler may fuse the instruction with its neighbour."""
    given = arguments(site, "..., lhs, rhs, *, rnd, ftz")
    rounding = "rnd={rnd:word}" if given["rnd"] and site.member(given["rnd"]) != "NONE" else "fuse=True"
    return written(site, f"{op}({{lhs:signed}}, {{rhs:signed}}, {rounding}, ftz={{ftz:flag}}) -> like", given)


def _blocking_wait(site: Site) -> Value:
    """NVVM writes this loop itself. No op has it, since an op is one instruction."""
    mbar, phase, ticks = arguments(site, "addr, phase, ticks").values()
    operands = (templates.address(site, mbar, "shared"), site.operand(phase), site.operand(ticks))
    attempt = "mbarrier.try_wait.parity.shared.b64 p, [$0], $1, $2;"
    loop = f"{{ .reg .pred p; again: {attempt} @p bra.uni done; bra.uni again; done: }}"
    return site.effect(site.call("inline_ptx", quoted(loop), *operands))


def _mapa(site: Site) -> Value:
    given = arguments(site, "res, a, b")
    space = site.type(given["res"], "pointer").space
    if space not in ("shared", "shared::cluster"):
        raise Stays("the op gives only addresses in the cluster's shared memory")
    code = op_call(site, "mapa({a:shared}, {b})", given)
    return Value(code, site.helper("llvm_pointer", code, quoted(space)), "pointer", converted=True)


def _packed(fmt: str | None, site: Site) -> Value:
    """Two floats as a narrower pair. NVVM takes the high one first."""
    given: dict[str, Any] = arguments(
        site, f"dst, a/src_hi, b/src_lo, {'' if fmt else 'dst_ty,'} rnd, *, sat, relu"
    )
    if fmt is None:
        element = site.module.path(getattr(given["dst_ty"], "value", site.node)) or ""
        fmt = {"Float8E4M3FN": "e4m3x2", "Float8E5M2": "e5m2x2"}.get(element.rpartition(".")[2])
    if fmt is None:
        raise Stays("the source does not show which format it converts to")
    to = site.type(given["dst"], "scalar", "vector")
    options = "rnd={rnd:word}, satfinite={sat:saturation|False}, relu={relu:flag}"
    code = op_call(site, f'pack({{b}}, {{a}}, fmt="{fmt}", {options})', given)
    bits = site.helper("register", code, quoted("h")) if fmt.startswith("e") else code
    code = site.helper("bitcast", bits, site.element(to), fill("shape={}", sequence(to.shape)))
    return site.vector(code, to.dtype) if to.shape else site.scalar(code, to.dtype)


def _fence(site: Site) -> Value:
    given = arguments(site, "ordering, *, syncscope")
    sem = {"seq_cst": "sc", "acq_rel": "acq_rel", "acquire": "acquire", "release": "release"}
    scopes = {"block": "cta", "cluster": "cluster", "device": "gpu", "": "sys"}
    scope = scopes.get(site.strings.constant(given["syncscope"]) if given["syncscope"] else "")
    if scope is None or site.member(given["ordering"]) not in sem:
        raise Stays("the source does not show an ordering and a scope that the op has")
    return written(site, f'fence("{sem[site.member(given["ordering"])]}", scope="{scope}")', given)


RULES = {
    **templates.rules("nvvm", _ARITHMETIC | _WARP | _SYNCHRONISATION | _MEMORY),
    **templates.rules("llvm", {"intr_trap()": "trap()"}),
    "llvm.fence": _fence,
    **dict.fromkeys(
        ("nvvm.mbarrier_try_wait_parity", "nvvm.mbarrier_try_wait_parity_shared"), _blocking_wait
    ),
    "nvvm.atomicrmw": _atomic,
    "nvvm.prefetch": _prefetch,
    "nvvm.shfl_sync": _shuffle,
    "nvvm.addf": partial(_rounded, "add"),
    "nvvm.subf": partial(_rounded, "sub"),
    **dict.fromkeys(("nvvm.mapa", "nvvm.mapa_shared_cluster"), _mapa),
    "nvvm.convert_f32x2_to_f16x2": partial(_packed, "f16x2"),
    "nvvm.convert_f32x2_to_bf16x2": partial(_packed, "bf16x2"),
    "nvvm.convert_f32x2_to_f8x2": partial(_packed, None),
}
