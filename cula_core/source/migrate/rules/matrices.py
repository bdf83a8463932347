"""NVVM's calls for tensor memory and for the warp's matrix instructions. `templates` explains the table."""

import ast
import re
from typing import Any

from cula_core.source.editing.code import Code, fill, join
from cula_core.source.migrate.rules import templates
from cula_core.source.migrate.rules.templates import Template, arguments, op_call, word, written
from cula_core.source.migrate.site import Site, quoted
from cula_core.source.migrate.values import Member, Stays, Value

_GROUP = "cta_group={group:word}"
_MATRICES = "d/matrix_d, a/matrix_a, b/matrix_b, idesc, enable_input_d"
_OPERANDS = "{d:tmem}, {a:matrix}, {b}, {idesc}"
# The shapes in which each repetition of a load gives more than one register.
_REGISTERS = {"16x128b": 2, "16x256b": 4}

_TABLE: dict[str, Template] = {
    "tcgen05_alloc(addr, n_cols, *, group)": f"tcgen05_alloc({{addr:shared}}, {{n_cols}}, {_GROUP})",
    "tcgen05_dealloc(taddr/tmem_addr, n_cols, *, group)": f"tcgen05_dealloc({{taddr:tmem}}, {{n_cols}}, {_GROUP})",
    "tcgen05_relinquish_alloc_permit(*, group)": f"tcgen05_relinquish({_GROUP})",
    "tcgen05_commit/tcgen05_commit_arrive(addr, *, multicast_mask, group)": (
        f"tcgen05_commit({{addr:shared}}, multicast={{multicast_mask}}, {_GROUP})"
    ),
    "tcgen05_fence(kind)": "tcgen05_fence({kind:word})",
    "tcgen05_wait(kind)": "tcgen05_wait({kind:word})",
    "tcgen05_cp(shape, taddr, smem_desc, *, group/cta_group, multicast, src_format)": (
        f"tcgen05_cp({{taddr:tmem}}, {{smem_desc}}, shape={{shape:word}}, {_GROUP}, multicast={{multicast:word}}, "
        "src_format={src_format:word})"
    ),
    f"tcgen05_mma(kind/mma_kind, group/cta_group, {_MATRICES}, *, mask/disable_output_lane/write_disable_mask)": (
        f"tcgen05_mma({_OPERANDS}, {{enable_input_d}}, kind={{kind:word}}, {_GROUP}, "
        "disable_output_lane={mask:registers})"
    ),
    "stmatrix(ptr, sources, layout)": "stmatrix({ptr:shared}, {sources:same}, trans={layout:transposed})",
}


def _with_count(site: Site, before: str, after: str) -> dict[str, Any]:
    """Some builds take `num` between the two groups of parameters."""
    call: Any = site.node
    positional = f"{before}, {after}".partition("*")[0].replace(",", " ").split()
    has_count = len(call.args) > len(positional) or any(each.arg == "num" for each in call.keywords)
    return arguments(site, f"{before}, {'num,' * has_count} {after}")


def _repetitions(site: Site, shape: ast.expr, registers: Code) -> Code:
    """PTX's `.xN` for a load of that many registers."""
    code = word(site, shape, "tcgen05_ld", "shape", is_optional=False) or Code()
    if isinstance(site.value(shape).static, Member):
        each = _REGISTERS.get(ast.literal_eval(code.text))
        return fill("{} // {}", registers.tight, str(each)) if each else registers
    if site.has_effects(shape):
        raise Stays("its shape would be evaluated twice")
    return join("", [registers.tight, " // ", str(_REGISTERS).replace("'", '"'), ".get(", code, ", 1)"])


def _load(site: Site) -> Value:
    given = _with_count(site, "res, shape", "tmem_addr, *, pack")
    result = site.type(given["res"], "scalar", "vector")
    if result.dtype not in ("Int32", "Float32") or len(result.shape) > 1:
        raise Stays("only loads of 32-bit registers are converted")
    code = op_call(
        site,
        "tcgen05_ld({tmem_addr:tmem}, shape={shape:word}, pack={pack:flag})",
        given,
        num=_repetitions(site, given["shape"], result.shape[0]) if result.shape else "1",
        dtype=site.dsl("Float32") if result.dtype == "Float32" else None,
    )
    if result.kind == "scalar":
        return site.scalar(fill("{}[0]", code), result.dtype)
    site.require_current_place()
    return site.vector(site.layout(site.ours("ops.tensor_ssa"), [code]), result.dtype)


def _store(site: Site) -> Value:
    given = _with_count(site, "shape", "tmem_addr, val/r, *, unpack")
    return written(
        site, "tcgen05_st({tmem_addr:tmem}, {val:registers}, shape={shape:word}, unpack={unpack:flag})", given
    )


def _weight_stationary(site: Site) -> Value:
    optional = "buffer/collector_b_buffer, use/collector_op, mask/zero_col_mask/col_b_zero_mask"
    given = arguments(site, f"kind/mma_kind, {_MATRICES}, *, {optional}")
    buffer, use, collector = given["buffer"], given["use"], None
    if any(part and not site.value(part).static for part in (buffer, use)):
        collector = site.helper("collector", *(site.same(part) if part else "None" for part in (buffer, use)))
    elif buffer or use:
        collector = quoted(
            f"{site.member(buffer) if buffer else 'b0'}::{site.member(use) if use else 'discard'}".lower()
        )
    text = f"tcgen05_mma_ws({_OPERANDS}, {{enable_input_d}}, kind={{kind:word}}, zero_column_mask={{mask}})"
    return site.effect(op_call(site, text, given, collector=collector))


def _block_scaled(site: Site) -> Value:
    """Only mxf4nvf4 has a choice of blocks, so for the other kinds whatever names the block may go."""
    call: Any = site.node
    unpacked = [each for each in call.keywords if each.arg is None]
    if unpacked and not all(_names_only_the_block(site, each.value) for each in unpacked):
        raise Stays("its arguments are unpacked with * or **")
    bare = Site(
        site.rewriter, ast.Call(call.func, call.args, [k for k in call.keywords if k not in unpacked])
    )
    given = arguments(
        bare,
        f"kind/mma_kind, group/cta_group, {_MATRICES}, scale_a, scale_b, *, block/block_scale/scale_vec_size",
    )
    block = None
    if site.member(given["kind"]) == "MXF4NVF4":
        sizes = {"BLOCK16": "16", "X4": "16", "BLOCK32": "32", "X2": "32"}
        if not (block := given["block"] and sizes.get(site.member(given["block"]))):
            raise Stays("the source does not show the size of its blocks")
    text = (
        f"tcgen05_mma_block_scale({_OPERANDS}, {{scale_a:tmem}}, {{scale_b:tmem}}, {{enable_input_d}}, "
        f"kind={{kind:word}}, {_GROUP})"
    )
    return site.effect(op_call(site, text, given, block=block))


def _names_only_the_block(site: Site, node: ast.expr) -> bool:
    origins = site.module.origins(node) if isinstance(node, ast.Name) else [node]
    keys = [key for each in origins for key in (each.keys if isinstance(each, ast.Dict) else [None])]
    return bool(origins) and all(
        getattr(key, "value", None) in ("block_scale", "scale_vec_size") for key in keys
    )


def _ldmatrix(site: Site) -> Value:
    given = arguments(site, "..., ptr, num, layout")
    code = op_call(site, "ldmatrix({ptr:shared}, num={num:same}, trans={layout:transposed})", given)
    if site.strings.constant(given["num"]) == 1:
        return site.scalar(fill("{}[0]", code), "Int32")
    # Only `extractvalue` can take this, and a program that calls that has more than one result.
    return Value(code, None, "results", converted=True, members=("Int32",))


def _shape(site: Site, node: ast.expr) -> str:
    """`m16n8k16`, from the attribute for it."""
    origins = site.module.origins(node) if isinstance(node, ast.Name) else [node]
    parsed = (
        len(origins) == 1
        and isinstance(origins[0], ast.expr)
        and site.inner(origins[0], "ir.Attribute.parse")
    )
    text = str(parsed and site.strings.constant(parsed.arguments("asm")["asm"]))
    if not (found := re.fullmatch(r"#nvvm\.shape<(.*)>", text)):
        raise Stays("the source does not show its shape")
    return re.sub(r"[\s,=]", "", found[1])


def _mma(site: Site) -> Value:
    given = arguments(
        site,
        "res, shape, layout_a, layout_b, operand_a, operand_b, operand_c, "
        "a_type/multiplicand_a_ptx_type, b_type/multiplicand_b_ptx_type",
    )
    dtypes = {each.dtype for each in site.type(given["res"], "struct").members}
    if dtypes != {"Float32"} or [site.member(given[f"layout_{each}"]) for each in "ab"] != ["row", "col"]:
        raise Stays("only a product of rows and columns that accumulates in Float32 is converted")
    text = "mma_sync({operand_a:words}, {operand_b:words}, {operand_c:same}, atype={a_type:word}, btype={b_type:word})"
    code = op_call(site, text, given, shape=quoted(_shape(site, given["shape"])))
    return Value(code, None, "results", converted=True, members=("Float32",))


RULES = {
    **templates.rules("nvvm", _TABLE),
    "nvvm.tcgen05_ld": _load,
    "nvvm.tcgen05_st": _store,
    "nvvm.tcgen05_mma_ws": _weight_stationary,
    "nvvm.tcgen05_mma_block_scale": _block_scaled,
    "nvvm.ldmatrix": _ldmatrix,
    "nvvm.mma_sync": _mma,
}
