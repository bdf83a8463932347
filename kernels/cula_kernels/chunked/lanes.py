"""Many sums over the lanes of a warp at once."""

from cutlass import Float32, Int32

from cula_core import ops
from cula_kernels.flow import pick


def sum_over_lanes(values: list[Float32], lane: Int32, step: int = 1) -> Float32:
    """Sum each of n values over groups of n lanes that lie `step` apart, leaving the `i`th sum in the `i`th of them.

    It takes n - 1 shuffles.
    """
    while half := len(values) // 2:
        pairs = zip(values[:half], values[half:], strict=True)
        values = [share(low, high, lane, half * step) for low, high in pairs]
    return values[0]


def share(low: Float32, high: Float32, lane: Int32, distance: int) -> Float32:
    """Of two lanes `distance` apart, the lower gets the sum of their `low` and the upper that of their `high`."""
    upper = (lane & distance) != 0
    return pick(upper, high, low) + ops.shfl(pick(upper, low, high), distance, mode="bfly")
