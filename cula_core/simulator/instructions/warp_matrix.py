"""`mma.sync`, and the instructions that move its fragments."""

from cula_core.simulator.instruction import Instruction, translates
from cula_core.simulator.instructions.warp import collective

_INPUTS = ("f16", "bf16", "tf32", "e4m3", "e5m2", "e2m3", "e3m2", "e2m1")
_SHAPES = ("m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32")
_FACTORS = ("scale_vec::1X", "scale_vec::2X", "scale_vec::4X")


@translates("mma.sync.aligned")
def multiply(i: Instruction) -> str:
    if "f64" in i.modifiers:
        return _multiply_doubles(i)
    kind = i.take("kind::f8f6f4", "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4")
    for choices in (("m16n8k64",) if "mxf4" in kind else _SHAPES, ("row",), ("col",)):
        i.need(*choices)
    words = [i.get(each, "b32") for operand in (3, 1, 2) for each in _padded(i.vector(operand))]
    depth = str(len(i.vector(2)))
    if i.take("s32"):
        signs = [str(int(i.need("s8", "u8") == "s8")) for _ in "ab"]
        i.need("s32")
        return collective(
            i, "warp_mma_bytes", [*words, *signs, depth, str(int(bool(i.take("satfinite"))))], i.vector(0)
        )
    result, a, b, addend = (i.need(*_INPUTS, "f32").upper() for _ in range(4))
    if not i.take("block_scale"):
        forms = f"{a} | {b} << 8 | {addend} << 16 | {result} << 24"
        return collective(i, "warp_mma", [*words, forms, depth], i.vector(0))
    factors = (i.take(*_FACTORS) or _FACTORS["mxf4" in kind])[-2]
    scales = [i.get(each, "b32") for operand in range(4, 8) for each in i.vector(operand)]
    formats = [
        a,
        b,
        "4" if "mxf4" in kind else "8",
        i.need("ue8m0", "ue4m3").upper().replace("UE4", "E4"),
        factors,
    ]
    return collective(i, "warp_mma_scaled", [*words, *scales, *formats], i.vector(0))


def _multiply_doubles(i: Instruction) -> str:
    for choices in (("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"), ("row",), ("col",)):
        i.need(*choices)
    i.ignore("f64", "rn")
    doubles = [i.get(each, "b64") for operand in (3, 1, 2) for each in i.vector(operand)]
    words = [f"{each} >> {shift}" for each in doubles for shift in (0, 32)]
    code = collective(i, "warp_mma_doubles", [str(len(i.vector(0)) // 2), str(len(i.vector(2))), *words])
    return code + "".join(i.set(each, "b64", f"((u64 *)v)[{at}]") for at, each in enumerate(i.vector(0), 1))


def _padded(registers: list[str]) -> list[str]:
    return [*registers, "0", "0", "0"][:4]


@translates("ldmatrix.sync.aligned", "stmatrix.sync.aligned")
def transfer(i: Instruction) -> str:
    for choices in (("m8n8", "m16n8", "m8n16", "m16n16"), ("x1", "x2", "x4")):
        i.need(*choices)
    function = f"warp_{i.stem[:8]}" + ("" if i.need("b16", "b8", "b8x16") == "b16" else "_bytes")
    bits = (i.take("b6x16_p32", "b4x16_p64") or "b8")[1]
    store = i.stem.startswith("st")
    registers, address = i.vector(int(store)), i.shared_address(int(not store))
    inputs = [i.get(each, "b32") for each in _padded(registers if store else ["0"])]
    inputs += [address, str(len(registers)), str(int(bool(i.take("trans")))), bits]
    return collective(i, function, inputs, () if store else registers)


@translates("movmatrix.sync.aligned.m8n8.trans.b16")
def transpose(i: Instruction) -> str:
    return collective(i, "warp_movmatrix", i.sources("b32"), i.vector(0))
