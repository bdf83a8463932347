"""Lightning token by token: its rule for the decode, sequence and verify kernels, and those kernels as targets."""

from dataclasses import dataclass

from cutlass import BFloat16, Float32, Int32

from cula_kernels.device.math import exp
from cula_kernels.lightning.gate import log_decay
from cula_kernels.recurrent.decode import DecodeKernel
from cula_kernels.recurrent.sequence import Ends, SequenceKernel
from cula_kernels.recurrent.share import Share
from cula_kernels.recurrent.step import Prepared, TokenTensors, Transform
from cula_kernels.recurrent.variant import Variant
from cula_kernels.speculative.verify import VerifyKernel


@dataclass(frozen=True)
class LightningTokenRule:
    """The call's rates are `g_gamma`. Without them, its constant is the gate's slope."""

    def transform(self, share: Share, inputs: TokenTensors, head: Int32) -> Transform:
        slope, rate = (inputs.constant, None) if inputs.rates is None else (None, inputs.rates[head])
        g = log_decay(head, slope, rate)
        return lambda token: Prepared(token.q, token.k, (exp(g),) * len(token.k), ())


EXAMPLE = Variant(
    LightningTokenRule(),
    heads=64,
    value_heads=64,
    key_size=128,
    value_size=128,
    dtype=BFloat16,
    rates_dtype=Float32,
    index_dtype=Int32,
)
"""What the targets below compile: 64 heads of 128 in bf16."""


def example() -> tuple[object, ...]:
    return DecodeKernel(EXAMPLE, either_axis=False).as_target()


def recurrent() -> tuple[object, ...]:
    return SequenceKernel(EXAMPLE, Ends(initial=True, final=True, v_first=False)).as_target()


def verify() -> tuple[object, ...]:
    return VerifyKernel(EXAMPLE).as_target()
