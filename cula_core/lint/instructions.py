"""Which op emits a PTX instruction. The specs need CuTeDSL, so tests/lint holds this table to them."""

import re
from collections.abc import Iterator
from functools import cache

SPECIAL_REGISTERS = (
    *("laneid", "warpid", "nwarpid", "smid", "nsmid", "cluster_ctarank", "cluster_nctarank"),
    *("lanemask_eq", "lanemask_lt", "lanemask_le", "lanemask_gt", "lanemask_ge"),
    *("clock", "clock64", "globaltimer", "globaltimer_lo", "dynamic_smem_size", "total_smem_size"),
)

_PAIR = r"(b?f16x2|f32x2)"
_NARROW = r"(e4m3x2|e5m2x2|e2m1x2|ue8m0x2)"
_WORDS = r"(?!.*\.(async|bulk|mmio)\b)(?!(?!.*\.v\d).*\.[bsuf](8|16)$)"

# The first pattern that matches a whole opcode wins. `~` stands for any run of modifiers.
_PATTERNS = {
    "tcgen05_alloc": r"tcgen05\.alloc~",
    "tcgen05_commit": r"tcgen05\.commit~",
    "tcgen05_cp": r"tcgen05\.cp~",
    "tcgen05_dealloc": r"tcgen05\.dealloc~",
    "tcgen05_fence": r"tcgen05\.fence::.*",
    "tcgen05_ld": r"tcgen05\.ld(?!\.red|.*\.spcompress)~",
    "tcgen05_mma_ws": r"tcgen05\.mma\.ws(?!\.sp)~",
    "tcgen05_mma_block_scale": r"tcgen05\.mma(?!\.sp)~\.block_scale~",
    "tcgen05_mma": r"tcgen05\.mma(?!\.sp|\.ws|.*\.ashift)~",
    "tcgen05_relinquish": r"tcgen05\.relinquish_alloc_permit~",
    "tcgen05_st": r"tcgen05\.st~",
    "tcgen05_wait": r"tcgen05\.wait::.*",
    "mma_sync_block_scale": r"mma\.sync(?=~\.block_scale)~\.kind::mxf4.*",
    "mma_sync": r"mma\.sync(?!.*\.(kind::|m8n8|f64|[su][48]\b|b1\b))~",
    "ldmatrix": r"ldmatrix~",
    "stmatrix": r"stmatrix~",
    "movmatrix": r"movmatrix~",
    "cvt_tf32": r"cvt~\.tf32\.f32",
    "pack": rf"cvt(?!\.rs)~\.(b?f16x2|{_NARROW})\.f32",
    "unpack": rf"cvt~\.b?f16x2\.{_NARROW}|cvt\.f32\.b?f16",
    **{
        f"packed_{name}": rf"{name}(\.(r[nzmp]|ftz|relu|NaN|xorsign|abs))*\.{_PAIR}"
        for name in ("add", "sub", "mul", "fma", "min", "max")
    },
    **{name: rf"{name}\.approx(\.ftz)?\.f32" for name in ("ex2", "lg2", "rcp", "rsqrt", "tanh")},
    "fmin": r"min~\.f32",
    "fmax": r"max~\.f32",
    "prmt": r"prmt~",
    "lop3": r"lop3\.b32",
    "ld_global": rf"ld{_WORDS}~\.global~",
    "ld_shared": rf"ld{_WORDS}~\.shared(::\w+)?~",
    "st_global": rf"st{_WORDS}~\.global~",
    "st_shared": rf"st{_WORDS}~\.shared(::\w+)?~",
    "atom": r"atom(?!.*\.b128)~",
    "red": r"red(?!\.async)~",
    "prefetch": r"prefetch(?!\.local)~",
    "createpolicy": r"createpolicy\.fractional~",
    "cp_async": r"cp\.async\.c[ag]~",
    "cp_async_commit_group": r"cp\.async\.commit_group",
    "cp_async_wait_group": r"cp\.async\.wait_group",
    "cp_async_mbarrier_arrive": r"cp\.async\.mbarrier\.arrive~",
    "cp_async_bulk_commit_group": r"cp\.async\.bulk\.commit_group",
    "cp_async_bulk_wait_group": r"cp\.async\.bulk\.wait_group~",
    "cp_async_bulk": r"cp\.async\.bulk\.(global|shared::\w+)(?!.*\.cp_mask)~",
    "cp_reduce_async_bulk": r"cp\.reduce\.async\.bulk\.(global|shared::\w+)~",
    "tma_load": r"cp\.async\.bulk\.tensor(?!.*(im2col|gather4))~\.shared::\w+\.global~",
    "tma_store": r"cp(\.reduce)?\.async\.bulk\.tensor(?!.*(im2col|scatter4))~\.global\.shared::cta~",
    "tensormap_replace": r"tensormap\.replace~",
    "st_async": r"st\.async~\.mbarrier::.*",
    "mapa": r"mapa\.shared::cluster~",
    "barrier_cluster_arrive": r"barrier\.cluster\.arrive~",
    "barrier_cluster_wait": r"barrier\.cluster\.wait~",
    "barrier_arrive": r"bar(rier)?(\.cta)?\.arrive~",
    "barrier_sync": r"bar(rier)?(\.cta)?\.sync~",
    "elect_sync": r"elect\.sync",
    "fence_mbarrier_init": r"fence\.mbarrier_init~",
    "fence_tensormap": r"fence\.proxy\.tensormap::generic~",
    "fence_proxy": r"fence\.proxy\.(async|alias)~",
    "fence": r"fence(?!\.proxy|.*sync_restrict)~|membar\.(cta|gl|sys)",
    "griddepcontrol": r"griddepcontrol~",
    "mbarrier_arrive": r"mbarrier\.arrive(?!\.noComplete)~",
    "mbarrier_expect_tx": r"mbarrier\.expect_tx~",
    "mbarrier_init": r"mbarrier\.init~",
    "mbarrier_try_wait": r"mbarrier\.try_wait~\.parity~",
    "setmaxnreg": r"setmaxnreg~",
    "nanosleep": r"nanosleep~",
    "redux": r"redux\.sync~",
    "shfl": r"shfl\.sync~",
    "vote": r"vote\.sync~",
    "special_register": rf"mov~ %({'|'.join(SPECIAL_REGISTERS)})",
}
_COMPILED = {op: re.compile(text.replace("~", r"(?:[.?].*)?")) for op, text in _PATTERNS.items()}

_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
# Braces, labels, a guard and whole lines that the source computes may come before an opcode.
_LEAD = re.compile(r"(?:[\s{}]|[\w$?]+(?:\{:uid\})?:(?!:)|@\S+\s|\?\s*(?=\n|[a-z]\w*\.))*")
_OPCODE = re.compile(r"[a-z?][\w.:?]*")
_HARDWARE_REGISTER = re.compile(rf",\s*%+({'|'.join(SPECIAL_REGISTERS)}|\w+\.[xyz]|envreg\d+|pm\d)\s*$")
# What a template needs only to get operands into and out of its instruction.
_GLUE = re.compile(r"(mov|setp|selp|cvta)\.\S*|cvt\.[usb]\d+\.[usb]\d+")


def opcodes(template: str) -> Iterator[str]:
    """The opcode of each statement of inline PTX, with `?` where Python computes a part of it.

    A move from a special register keeps the register: `mov.u32 %laneid`.
    """
    for statement in _COMMENT.sub("", template).split(";"):
        if match := _OPCODE.match(_LEAD.sub("", statement, count=1)):
            register = _HARDWARE_REGISTER.search(statement) if match[0].startswith("mov.") else None
            yield f"{match[0]} %{register[1]}" if register else match[0]


@cache
def op_of(opcode: str) -> str | None:
    """The name of the op that emits `opcode`."""
    if len(opcode) > 256:
        return None
    return next((op for op, pattern in _COMPILED.items() if pattern.fullmatch(opcode)), None)


def is_glue(opcode: str) -> bool:
    """Whether `opcode` only prepares operands, which an op does by itself."""
    return _GLUE.fullmatch(opcode) is not None
