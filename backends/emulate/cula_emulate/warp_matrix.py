"""The block-scaled MMA, as four in f16. The last bits of its sums may differ from those of a Blackwell card.

Thread `4 g + t` holds elements `8 t` to `8 t + 7` of each half of K: those of rows `g` and `g + 8` of A, and of
column `g` of B. The order along K does not change a sum, so each thread feeds the f16 MMA its own elements.
"""

from cutlass import Float32, Float64, Int32

from cula_core import inline_ptx
from cula_core.plugin import raw
from cula_emulate.conversion import choose, e2m1x2_to_f16x2, ue8m0_to_bf16

Words = tuple[Int32, ...]
Floats = tuple[Float32, ...]

_MMA = (
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
    "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
)


def mma_sync_block_scale(
    a: Words,
    b: Words,
    c: Floats,
    scale_a: Int32,
    scale_b: Int32,
    *,
    kind: str,
    stype: str | None = None,
    byte_id_a: int = 0,
    thread_id_a: int = 0,
    byte_id_b: int = 0,
    thread_id_b: int = 0,
) -> Floats:
    lane = inline_ptx("mov.u32 $0, %laneid;", outputs=Int32, pure=True)
    quad, t = lane & ~3, lane & 3
    of_rows = [_from_lane(scale_a, quad + 2 * thread_id_a + lower) >> 8 * byte_id_a for lower in range(2)]
    if stype == "ue4m3":
        return _scale_operands(a, b, c, [*of_rows, _from_lane(scale_b, quad + thread_id_b)], t >> 1)
    of_columns = [
        _from_lane(scale_b, 4 * (2 * t + right) + thread_id_b) >> 8 * byte_id_b for right in range(2)
    ]
    return _scale_products(a, b, c, of_rows, of_columns)


def _scale_operands(a: Words, b: Words, c: Floats, scales: list[Int32], block: Int32) -> Floats:
    """An e2m1 value times a ue4m3 factor is exact in f16. `block` is this thread's, of the two in each half."""
    for half in range(2):
        factors = [_ue4m3_as_f16x2(word >> 8 * (2 * half + block)) for word in scales]
        words = zip((a[2 * half], a[2 * half + 1], b[half]), factors, strict=True)
        c = _accumulate(c, *([_times(pair, factor) for pair in _pairs(word)] for word, factor in words))
    return c


def _scale_products(a: Words, b: Words, c: Floats, of_rows: list[Int32], of_columns: list[Int32]) -> Floats:
    """Two ue8m0 factors, one for each half of K. Only a float64 has the range of their product."""
    sums = [Float64(each) for each in c]
    for half in range(2):
        products = _accumulate((Float32(0),) * 4, *map(_pairs, (a[2 * half], a[2 * half + 1], b[half])))
        rows, columns = ([_ue8m0(word >> 8 * half) for word in words] for words in (of_rows, of_columns))
        sums = [sums[i] + Float64(products[i]) * rows[i // 2] * columns[i % 2] for i in range(4)]
    return tuple(Float32(each) for each in sums)


def _accumulate(c: Floats, upper: list[Int32], lower: list[Int32], column: list[Int32]) -> Floats:
    for i in (0, 2):
        a = (upper[i], lower[i], upper[i + 1], lower[i + 1])
        c = inline_ptx(_MMA, *a, *column[i : i + 2], *c, outputs=[Float32] * 4)
    return c


def _pairs(word: Int32) -> list[Int32]:
    return [e2m1x2_to_f16x2(word >> shift) for shift in (0, 8, 16, 24)]


def _times(a: Int32, b: Int32) -> Int32:
    return inline_ptx("mul.rn.f16x2 $0, $1, $2;", a, b, outputs=Int32, pure=True)


def _from_lane(word: Int32, lane: Int32) -> Int32:
    return inline_ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", word, lane, outputs=Int32)


def _ue4m3_as_f16x2(word: Int32) -> Int32:
    """In the place of an f16's exponent and mantissa, the lowest seven bits give 2^-8 of their value."""
    code = word & 0x7F
    return _times(choose(code == 0x7F, 0x7FFF, code << 7) * 0x10001, Int32(0x5C005C00))


def _ue8m0(word: Int32) -> Float64:
    return Float64(raw.reinterpret(ue8m0_to_bf16(word & 0xFF) << 16, Float32))
