"""`mma.sync`, and the instructions that move its fragments."""

from cula_core.simulator.instruction import Instruction, translates
from cula_core.simulator.instructions.warp import collective

_INPUTS = ("f16", "bf16", "tf32", "e4m3", "e5m2")
_SHAPES = ("m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32")


@translates("mma.sync.aligned")
def multiply(i: Instruction) -> str:
    for choices in (_SHAPES, ("row",), ("col",)):
        i.need(*choices)
    result, a, b, addend = (i.need(*_INPUTS, "f32").upper() for _ in range(4))
    registers = [i.get(each, "b32") for operand in (3, 1, 2) for each in _padded(i.vector(operand))]
    forms = f"{a} | {b} << 8 | {addend} << 16 | {result} << 24"
    return collective(i, "warp_mma", [*registers, forms, str(len(i.vector(2)))], i.vector(0))


def _padded(registers: list[str]) -> list[str]:
    return [*registers, "0", "0", "0"][:4]


@translates("ldmatrix.sync.aligned", "stmatrix.sync.aligned")
def transfer(i: Instruction) -> str:
    for choices in (("m8n8",), ("b16",), ("x1", "x2", "x4")):
        i.need(*choices)
    store = i.stem.startswith("st")
    registers, space = i.vector(int(store)), i.space()
    address = i.address(int(not store), space) + (" - (u64)sim_shared_window" if space == "generic" else "")
    inputs = [i.get(each, "b32") for each in _padded(registers if store else ["0"])]
    inputs += [address, str(len(registers)), str(int(bool(i.take("trans"))))]
    return collective(i, f"warp_{i.stem[:8]}", inputs, () if store else registers)


@translates("movmatrix.sync.aligned.m8n8.trans.b16")
def transpose(i: Instruction) -> str:
    return collective(i, "warp_movmatrix", i.sources("b32"), i.vector(0))
