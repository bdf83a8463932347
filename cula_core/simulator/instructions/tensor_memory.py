"""`tcgen05`: tensor memory, and the MMAs and copies that work on it."""

from cula_core.simulator.instruction import Instruction, struct, translates
from cula_core.simulator.instructions.barriers import mbarrier
from cula_core.simulator.instructions.warp import collective

_SHAPES = ("32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2")
_COPIES = ("128x256b", "4x256b", "128x128b", "64x128b", "32x128b")
# Which 32 rows of a copy go to each quarter of the lanes, two bits for each from the first up.
_SPREADS = {"": 0b11100100, "warpx2::02_13": 0b01000100, "warpx2::01_23": 0b01010000, "warpx4": 0}
_WIDTHS = {"": 8, "b6x16_p32": 6, "b4x16_p64": 4}
_KINDS = ("f16", "tf32", "f8f6f4", "i8", "mxf8f6f4", "mxf4", "mxf4nvf4")
_BLOCKS = {"block16": 16, "block32": 32, "scale_vec::1X": 32, "scale_vec::2X": 32, "scale_vec::4X": 16}
_BUFFERS = ("b0", "b1", "b2", "b3", "a")
_COLLECTORS = [
    f"collector::{each}::{use}" for each in _BUFFERS for use in ("fill", "use", "lastuse", "discard")
]


def _blocks(i: Instruction) -> str:
    return i.take("cta_group::1", "cta_group::2")[-1:] or "1"


@translates("tcgen05.alloc", "tcgen05.dealloc", "tcgen05.relinquish_alloc_permit")
def allocate(i: Instruction) -> str:
    i.ignore("cta_group::1", "cta_group::2", "sync", "aligned", "b32")
    inputs = [i.address(each) for each in i.operands]
    if i.stem == "tcgen05.alloc":
        inputs[0] = i.shared_address(0)
    return collective(i, f"warp_{i.stem.replace('.', '_')}", inputs)


@translates("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")
def fence(i: Instruction) -> str:
    return f"sim_tcgen05_fence({int('before' in i.stem)});"


@translates("tcgen05.wait::ld.sync.aligned", "tcgen05.wait::st.sync.aligned")
def wait(i: Instruction) -> str:
    return collective(i, "warp_tcgen05_wait", [str(int("::st" in i.stem))])


@translates("tcgen05.ld.sync.aligned", "tcgen05.st.sync.aligned")
def transfer(i: Instruction) -> str:
    load, shape = ".ld." in i.stem, i.need(*_SHAPES)
    i.ignore("b32", *(f"x{1 << power}" for power in range(8)))
    registers, packed = i.vector(0 if load else -1), int(bool(i.take("pack::16b", "unpack::16b")))
    split = i.get(1 + load, "u32") if shape == "16x32bx2" else 0
    form = f"{i.address(int(load))}, SHAPE_{shape.upper()}, {packed}, {split}, {len(registers)}"
    if load:
        return f"{i.indices(0)} sim_tcgen05_load({form}, r32, in_flight, at);"
    return f"sim_tcgen05_store({form}, (u32[]){{{', '.join(i.get(each, 'b32') for each in registers)}}});"


@translates("tcgen05.cp")
def copy(i: Instruction) -> str:
    i.ignore("b8x16")
    rows, bits = map(int, i.need(*_COPIES).removesuffix("b").split("x"))
    form = f"{_blocks(i)}, {rows}, {bits // 8}, {_SPREADS[i.take(*_SPREADS)]}, {_WIDTHS[i.take(*_WIDTHS)]}"
    return f"sim_tcgen05_copy({i.address(0)}, {i.get(1, 'u64')}, {form});"


@translates("tcgen05.mma")
def multiply(i: Instruction) -> str:
    stationary, rest = bool(i.take("ws")), i.operands[4:]
    matrices = {"a": i.address(1), "b": i.get(2, "u64")}
    fields: dict[str, object] = {
        "kind": i.need(*(f"kind::{each}" for each in _KINDS)).replace("::", "_").upper(),
        "blocks": _blocks(i),
        "stationary": int(stationary),
        "a_in_tmem": int(i.operands[1].startswith("[")),
        "d": i.address(0),
        "shape": i.get(3, "u32"),
        **matrices,
    }
    if i.take("block_scale"):
        fields["block"] = _BLOCKS.get(i.take(*_BLOCKS), 32)
        fields |= {name: i.address(rest.pop(0)) for name in ("a_scales", "b_scales")}
    elif rest[0].startswith("{"):
        fields["disabled"] = [i.get(each, "u32") for each in i.vector(rest.pop(0))]
    fields["accumulates"] = i.get(rest.pop(0), "pred")
    if rest:
        fields["zero_columns" if stationary else "d_shift"] = i.get(rest[0], "u64")
    default = f"collector::{'b0' if stationary else 'a'}::discard"
    _, buffer, use = (i.take(*_COLLECTORS) or default).split("::")
    uses = f"{int(use.endswith('use'))}, {int(use in ('fill', 'use'))}"
    collect = f"sim_tcgen05_collect({_BUFFERS.index(buffer)}, {matrices[buffer[0]]}, {uses});"
    return f"{collect} sim_tcgen05_multiply({struct('Product', fields)});"


@translates("tcgen05.commit")
def commit(i: Instruction) -> str:
    i.ignore("cta_group::1", "cta_group::2", "mbarrier::arrive::one")
    multicast = i.get(1, "u16") if i.take("multicast::cluster") else 0
    return f"sim_tcgen05_commit({mbarrier(i, 0)}, {multicast});"
