"""Lightning's serving kernels as targets for ``cula compare``: 64 heads of 128 in bf16."""

from cutlass import BFloat16, Float32, Int32

from cula_kernels.compiled import as_target
from cula_kernels.lightning.rule import LightningRule
from cula_kernels.recurrent.decode import DecodeKernel
from cula_kernels.recurrent.form import Form
from cula_kernels.recurrent.scan import Ends, ScanKernel
from cula_kernels.speculative.verify import VerifyKernel

FORM = Form(
    LightningRule(),
    heads=64,
    value_heads=64,
    key_size=128,
    value_size=128,
    dtype=BFloat16,
    rates_dtype=Float32,
    index_dtype=Int32,
)


def example() -> tuple[object, ...]:
    return as_target(DecodeKernel(FORM))


def recurrent() -> tuple[object, ...]:
    return as_target(ScanKernel(FORM, Ends(initial=True, final=True, v_first=False)))


def verify() -> tuple[object, ...]:
    return as_target(VerifyKernel(FORM))
