"""The triangular system that couples a chunk's tokens in a delta rule: `(I + L) y = b`, with L strictly lower.

L does not depend on the state, so a preparing warp inverts `I + L`, and the state's warps solve with one product.
The stage holds the inverse less the identity. A token's own term of b is thus never rounded to bf16.
"""

from collections.abc import Callable

from cutlass import Float32, Int32, cute

from cula_core import ops
from cula_kernels.chunked.problem import CHUNK
from cula_kernels.device.flow import pick
from cula_kernels.device.math import mod, narrow
from cula_kernels.device.shared import Array, Struct
from cula_kernels.device.tiles import Fragment, Square, Tile, multiply, position

SYSTEM = Array(CHUNK, Struct(entries=Array(CHUNK, 4), padding=16))
"""-L in fp32. The padding spreads its rows over the banks."""


def store_inverse(
    inverse: Tile,
    scratch: Int32,
    products: Square,
    weights: Callable[[Int32, Int32], tuple[Float32, Float32]],
) -> None:
    """Invert `I + L` by substitution in fp32, which repeated keys cannot upset. `scratch` holds a `SYSTEM`.

    L is `products` below the diagonal, entry by entry times a weight. `weights(row, column)` gives that of an entry,
    and that of the one to its right. Row t of `inverse` is the z for which `z (I + L)` is row t of -L. Lane t finds it.
    """
    lane, system = inverse.lane, SYSTEM.at(scratch)
    for element in range(0, 8, 2):
        row, column = position(lane, element)
        entries = [Float32(0)] * 2
        if element != 4:  # which lies above the diagonal
            entries = [-weight * products[element + i] for i, weight in enumerate(weights(row, column))]
            entries = [pick(element == 2 or column + i < row, x, 0) for i, x in enumerate(entries)]
        ops.st_shared(system[row].entries[column], entries)
    cute.arch.sync_warp()

    def load(row: Int32 | int, count: int) -> list[Float32]:
        quads = (ops.ld_shared(system[row].entries[i], num=4, dtype=Float32) for i in range(0, count, 4))
        return [x for quad in quads for x in quad][:count]

    z = load(mod(lane, 16), CHUNK)
    for row in reversed(range(1, CHUNK - 1)):
        z[:row] = [x + z[row] * entry for x, entry in zip(z, load(row, row), strict=False)]
    half = narrow([pick(lane < 16, z[i], z[8 + i]) for i in range(8)])
    ops.st_shared(inverse.at(mod(lane, 16), lane // 16 * 8), half)
    cute.arch.sync_warp()


def solve(b: Square, inverse: Fragment) -> Square:
    """y, with a column a token like `b`.

    `inverse` is `stage.inverse.right_transposed(0)`, or `right(0)` to solve with the transpose of L.
    """
    return multiply(narrow(b), inverse, b)
