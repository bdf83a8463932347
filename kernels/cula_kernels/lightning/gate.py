"""Lightning's gate, which is the same for all of a head's tokens and channels.

A call gives each head's log-decay as `g_gamma`, or, as fla does, a slope: head h then has h times that.
"""

from cutlass import Float32, Int32


def layer_slope(layer_idx: int, num_layers: int, heads: int) -> float:
    """fla's slope for a layer's place in the model."""
    return float(-8 * (1 - layer_idx / num_layers)) / heads


def log_decay(head: Int32, slope: Float32 | None, rate: Float32 | None) -> Float32:
    """`rate` is the head's entry of `g_gamma`. What a call does not give is None or zero."""
    if slope is None:
        return rate
    return slope * Float32(head) if rate is None else slope * Float32(head) + rate
