"""Gated DeltaNet token by token: its rule for the decode, sequence and verify kernels, and those kernels as targets."""

from dataclasses import dataclass, replace
from typing import Any

from cutlass import BFloat16, Float32, Int32

from cula_kernels.device.math import Floats
from cula_kernels.kda import decode as kda
from cula_kernels.layer.definition import ConvolutionForm, NormForm
from cula_kernels.recurrent.decode import DecodeKernel
from cula_kernels.recurrent.fused import FusedDecodeKernel
from cula_kernels.recurrent.sequence import Ends, SequenceKernel
from cula_kernels.recurrent.share import Share
from cula_kernels.recurrent.step import TokenTensors
from cula_kernels.recurrent.variant import JournalForm, PoolForm
from cula_kernels.speculative.verify import VerifyKernel


@dataclass(frozen=True)
class GdnTokenRule(kda.KdaTokenRule):
    def load_biases(self, share: Share, inputs: TokenTensors, head: Int32) -> Floats:
        biases: Any = inputs.dt_bias
        return (biases[head].to(Float32),)


EXAMPLE = replace(
    kda.EXAMPLE,
    rule=GdnTokenRule("softplus", l2norm=True, beta_ceiling=1),
    heads=16,
    value_heads=32,
    g_per_channel=False,
)
"""What the targets below compile: 16 heads of q and k and 32 of v, all of 128 in bf16, with every input transform."""


def example() -> tuple[object, ...]:
    return DecodeKernel(EXAMPLE, either_axis=False).as_target()


def fused() -> tuple[object, ...]:
    convolution, norm = ConvolutionForm(4, 3, BFloat16, BFloat16), NormForm("silu", BFloat16, BFloat16, 128)
    return FusedDecodeKernel(EXAMPLE, convolution, norm).as_target()


def journalled() -> tuple[object, ...]:
    """Decode on a bf16 pool that has a journal."""
    journal = JournalForm(*EXAMPLE.state_shape, group=2, by_channel=False, is_narrow=True, takes_drafts=True)
    return FusedDecodeKernel(
        replace(EXAMPLE, pool=PoolForm(BFloat16, journal=journal)), None, None
    ).as_target()


def recurrent() -> tuple[object, ...]:
    return SequenceKernel(EXAMPLE, Ends(initial=True, final=True, v_first=False)).as_target()


def verify() -> tuple[object, ...]:
    """Of packed tokens that form trees."""
    return VerifyKernel(EXAMPLE, Int32, Int32).as_target()
