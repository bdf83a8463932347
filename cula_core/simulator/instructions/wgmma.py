"""Hopper's MMA of a warpgroup."""

import re

from cula_core.simulator.instruction import Instruction, struct, translates
from cula_core.simulator.instructions.warp import collective

_INPUTS = ("f16", "bf16", "tf32", "e4m3", "e5m2", "u8", "s8")


@translates("wgmma.fence", "wgmma.commit_group", "wgmma.wait_group")
def order(i: Instruction) -> str:
    i.ignore("sync", "aligned")
    return collective(i, f"warp_{i.stem.replace('.', '_')}", [i.get(each, "u32") for each in i.operands])


@translates("wgmma.mma_async.sync.aligned")
def multiply(i: Instruction) -> str:
    shape = re.fullmatch(r"m64n(\d+)k(8|16|32)", i.modifiers.pop(0)) or i.refuse("this shape")
    in_registers = i.operands[1].startswith("{")
    options = ["negate_a", "negate_b", *(() if in_registers else ("transpose_a",)), "transpose_b"]
    fields = {
        "registers": "r32",
        "in_flight": "in_flight",
        "d": "at",
        "columns": shape[1],
        "d_type": i.need("f32", "f16", "s32").upper(),
        **{name: f"IN_{i.need(*_INPUTS).upper()}" for name in ("a_type", "b_type")},
        "saturates": int(bool(i.take("satfinite"))),
        "a_in_registers": int(in_registers),
        **(
            {"fragment": [i.get(each, "b32") for each in i.vector(1)]}
            if in_registers
            else {"a": i.get(1, "u64")}
        ),
        "b": i.get(2, "u64"),
        "accumulates": i.get(3, "pred"),
        **{
            name: f"{i.get(operand, 's32')} {'< 0' if 'negate' in name else '!= 0'}"
            for name, operand in zip(options, i.operands[4:], strict=False)
        },
    }
    return f"{i.indices(0)} sim_wgmma({struct('Wgmma', fields)});"
