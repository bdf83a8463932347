"""What rounding the convolved q and k takes from a token's own product `q . k`, for the recurrence to add back.

A head that forgets fast gives little but `(q . k) v`. A norm makes that nearly `sign(q . k) v`, which is steep where
the product cancels. So that product needs more bits than its factors have.

The *excess* is fp32 `[B, T, H, K / 32]`, a term for each 32 channels. Sixteen lanes work one out: eight hold those
channels of q, and the others those of k.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Final

from cutlass import BFloat16, Float32, Int32, Numeric, cute

from cula_core import ops
from cula_kernels.device.flow import pick, when
from cula_kernels.device.math import QUAD, Floats, minus, mod, narrow, sum_over_lanes, times, widen
from cula_kernels.layer.pieces import address_in
from cula_kernels.layer.runs import STEP, TokenRun

TERM_CHANNELS: Final = QUAD * STEP
"""Their lanes are as many as a step's tokens, so each lane ends with the sum of one token."""


def paired_channel(place: Int32, key_channels: int) -> Int32:
    """The channel that takes a place in the order of the lanes. q and k each have `key_channels`, and v's stay put."""
    term = place // TERM_CHANNELS
    paired = (term & 1) * key_channels + (term >> 1) * TERM_CHANNELS + mod(place, TERM_CHANNELS)
    channel: Int32 = pick(place < 2 * key_channels, paired, place)
    return channel


def own_excess(quad: Floats, dtype: type[Numeric]) -> Float32:
    """A lane's share, to first order. Results in fp32 are rounded to bf16 before a recurrence reads them."""
    dtype = BFloat16 if dtype is Float32 else dtype
    words = narrow(quad, dtype)
    others = widen([ops.shfl(word, STEP, mode="bfly") for word in words], dtype)
    return reduce(add, times(minus(quad, widen(words, dtype)), others))


def store_excess(
    excess: cute.Tensor, run: TokenRun, channel: Int32, first: Int32, shares: Sequence[Float32]
) -> None:
    """Of the step's tokens from `first` on. The lanes that hold q store it."""
    thread, term = cute.arch.thread_idx()[0], channel // TERM_CHANNELS
    half, token = sum_over_lanes(list(shares), thread), first + mod(thread, STEP)
    whole = half + ops.shfl(half, STEP, mode="bfly")
    address = address_in(excess, run.batch, run.start + token, 0, term)
    is_wanted = (token < run.stop) & (term < excess.shape[2] * excess.shape[3])
    when(is_wanted, lambda: ops.st_global(address, whole))
