"""A backend that serves one of cula-core's ops and declares one of its own."""

from cutlass import Float32, Int32

from cula_core import inline_ptx
from cula_core.plugin import Backend, Call, Form, Operand, Sample, mnemonic, scalar, targets

backend = Backend("example", priority=500, api=1)


def hopper_only(call: Call) -> str | None:
    return None if call.arch == "sm_90a" else "it is written for sm_90a only"


@backend.implements(refuse=hopper_only)
def ex2(x: Float32, *, ftz: bool = False) -> Float32:
    instruction = mnemonic("ex2.approx", ftz and "ftz", "f32")
    return inline_ptx(f"{instruction} $0, $1;", x, outputs=Float32, pure=True)


@backend.declares(Sample(Int32))
def brev(x: Operand) -> Form:
    """Reverse the bits of a word."""
    return Form(
        "brev.b32 $result, $x;", {"x": scalar(Int32)}, scalar(Int32), targets=targets.ALL, effect="pure"
    )
