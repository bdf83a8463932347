"""Hopper's matrix instructions, which the four warps of a warpgroup issue together and which run asynchronously."""

from typing import Final, Literal

from cutlass import Float32, Int32, Int64

from cula_core.spec import Form, Operand, Registers, Sample, group, operation, require, scalar, words

__all__ = ["wgmma_commit_group", "wgmma_fence", "wgmma_mma_async", "wgmma_wait_group"]

InputType = Literal["f16", "bf16", "tf32", "e4m3", "e5m2"]

_HOPPER: Final = frozenset({"sm_90a"})
_DEPTHS: Final = {"f16": 16, "bf16": 16, "tf32": 8, "e4m3": 32, "e5m2": 32}
_FRAGMENT: Final = (Int32,) * 4


@operation(
    Sample(_FRAGMENT, Int64, (Float32,) * 8, n=16, atype="bf16"),
    Sample(_FRAGMENT, Int64, n=8, atype="f16", trans_b=True),
    Sample((Int64,), Int64, (Float32,) * 4, n=8, atype="bf16", a_from="smem", trans_a=True),
    Sample((Int64,), Int64, (Float32,) * 4, n=8, atype="tf32", a_from="smem"),
    Sample(_FRAGMENT, Int64, (Float32,) * 4, n=8, atype="e4m3", btype="e5m2"),
)
def wgmma_mma_async(
    a: Registers,
    b: Operand,
    c: Registers | None = None,
    *,
    n: int,
    atype: InputType,
    btype: InputType | None = None,
    a_from: Literal["registers", "smem"] = "registers",
    trans_a: bool = False,
    trans_b: bool = False,
) -> Form:
    """Start `A B`, plus `C` if given, for 64 rows and `n` columns. `btype` defaults to `atype`.

    `a` is four words, laid out in each warp as for `mma_sync`, or a matrix descriptor with `a_from="smem"`. `b` is a
    descriptor. C and the result are `n / 2` of `Float32`. A 16-bit matrix in shared memory may be transposed, so that
    its rows run along M or N.

    Call `wgmma_fence` first. The result may be the C of the next product at once. For any other use, commit and wait,
    and then pass it through `reg_fence`.
    """
    btype, depth, in_registers = btype or atype, _DEPTHS[atype], a_from == "registers"
    require(n in range(8, 257, 8), f"`n` is a multiple of 8 up to 256, not {n}")
    require(btype == atype or depth == _DEPTHS[btype] == 32, f"{atype} does not multiply with {btype}")
    require(depth == 16 or not (trans_a or trans_b), f"{atype} cannot be transposed")
    require(not (trans_a and in_registers), '`trans_a` needs a_from="smem"')
    sums, operands = (
        group(Float32, n // 2),
        {"a": words(4) if in_registers else group(Int64, 1), "b": scalar(Int64)},
    )
    transposes = [] if depth != 16 else [trans_b] if in_registers else [trans_a, trans_b]
    numbers = ", ".join(str(int(each)) for each in (c is not None, 1, 1, *transposes))
    name = f"wgmma.mma_async.sync.aligned.m64n{n}k{depth}.f32.{atype}.{btype}"
    return Form(
        f"{name} $result, {'$a' if in_registers else '$a[0]'}, $b, {numbers};",
        operands if c is None else operands | {"c": sums},
        sums,
        targets=_HOPPER,
        effect="effectful",
        tied=None if c is None else "c",
    )


@operation(Sample())
def wgmma_fence() -> Form:
    """Order the warp's earlier writes to registers before the `wgmma_mma_async` that read them.

    Pass those registers through `reg_fence` first, or the compiler may move the writes below this.
    """
    return Form("wgmma.fence.sync.aligned;", targets=_HOPPER, effect="effectful")


@operation(Sample())
def wgmma_commit_group() -> Form:
    """Put the warpgroup's `wgmma_mma_async` since the last commit into a group."""
    return Form("wgmma.commit_group.sync.aligned;", targets=_HOPPER, effect="effectful")


@operation(Sample(), Sample(pending=1))
def wgmma_wait_group(pending: int = 0) -> Form:
    """Wait until at most the newest `pending` of the warpgroup's groups are unfinished."""
    require(pending >= 0, f"`pending` counts groups, so it cannot be {pending}")
    return Form(f"wgmma.wait_group.sync.aligned {pending};", targets=_HOPPER, effect="effectful")
