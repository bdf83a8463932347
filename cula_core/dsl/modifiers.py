"""The enums and operations of MLIR that `compat` offers, as facts that `cula migrate` reads without CuTeDSL."""

from typing import Literal, NamedTuple


class Enum(NamedTuple):
    """`names` are those that the enum has had in `dialect`."""

    dialect: str
    names: tuple[str, ...]


class Operation(NamedTuple):
    dialect: str
    operands: int
    form: Literal["plain", "comparison", "cast"] = "plain"


_ENUMS = {
    "nvvm": """
        AtomicOpKind BlockScaleFormat CTAGroupKind/Tcgen05GroupKind FPRoundingMode/RoundingModeKind
        LoadCacheModifierKind MBarrierScopeKind MBarrierSpaceKind MBarrierTxnKind MBarrierWaitKind MMABlockScaleKind
        MMALayout MMATypes MemOrderKind MemScopeKind ProxyKind ReductionKind/ReduxKind ReductionOp ReductionType
        SaturationMode ScaleVecSize SetMaxRegisterAction SharedSpace ShflKind Tcgen05CpMulticast Tcgen05CpShape
        Tcgen05CpSrcFormat Tcgen05FenceKind Tcgen05LdStShape Tcgen05MMABlockScale Tcgen05MMAKind
        Tcgen05MMAScaleVecSize Tcgen05WaitKind VoteSyncKind
    """,
    "llvm": "AsmDialect",
    "arith": "CmpFPredicate CmpIPredicate FastMathFlags",
}
ENUMS = {
    name: Enum(dialect, tuple(names.split("/")))
    for dialect, listed in _ENUMS.items()
    for names in listed.split()
    for name in names.split("/")
}
# The members that only some releases have under this name.
RENAMED_MEMBERS = ("INT8", "I8")

_OPERATIONS = {
    Operation("arith", 1): "negf",
    Operation("arith", 2): """
        addi subi muli divsi divui remsi remui floordivsi ceildivsi ceildivui minsi maxsi minui maxui andi ori xori
        shli shrsi shrui addf subf mulf divf remf minnumf maxnumf minimumf maximumf
    """,
    Operation("arith", 3): "select",
    Operation("arith", 2, "comparison"): "cmpi cmpf",
    Operation("arith", 1, "cast"): "extui extsi trunci extf truncf sitofp uitofp fptosi fptoui",
    Operation("math", 1): """
        absf absi ctlz cttz ctpop ceil floor round roundeven trunc sqrt rsqrt exp exp2 expm1 log log2 log10 log1p
        sin cos tan asin acos atan tanh erf
    """,
    Operation("math", 2): "copysign powf atan2",
    Operation("math", 3): "fma",
}
ELEMENTWISE = {name: operation for operation, names in _OPERATIONS.items() for name in names.split()}

_SPELLINGS: dict[str, str | int | None] = {
    "NONE": None,
    "DEFAULT": None,
    "CTA_1": 1,
    "CTA_2": 2,
    "INT8": "i8",
    "LOAD": "ld",
    "STORE": "st",
    "WARPX2_02_13": "warpx2::02_13",
    "WARPX2_01_23": "warpx2::01_23",
    "L1": "L1",
    "L2": "L2",
    "increase": "inc",
    "decrease": "dec",
    "shared_cta": "shared::cta",
    "shared_cluster": "shared::cluster",
}


def spelled(member: str) -> str | int | None:
    """The modifier that an op takes for the member of an NVVM enum with this name."""
    return _SPELLINGS.get(member, member.lower().removeprefix("shape_"))
