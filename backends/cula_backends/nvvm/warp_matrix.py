"""Warp matrix instructions through the NVVM bindings."""

from functools import partial
from typing import Any

from cula_backends import _mma
from cula_backends.nvvm._common import backend, build, member
from cula_core.plugin import Call

backend.declines("movmatrix", because="there is no binding for it before 4.7")


def _no_fp8(call: Call) -> str | None:
    if (
        call.modifiers["atype"] in ("e4m3", "e5m2")
        and call.build.before("4.6")
        and call.build.flavour == "cu12"
    ):
        return "on cu12 builds before 4.6, NVVM cannot lower mma_sync on fp8"
    return None


@backend.implements(refuse=_no_fp8)
def mma_sync(a: Any, b: Any, c: Any, *, shape: str, atype: str, btype: Any, ctype: str) -> tuple[Any, ...]:
    return _mma.mma_sync(partial(_mma_sync, shape, atype, btype or atype), a, b, c, atype, ctype)


def _mma_sync(shape: str, atype: str, btype: str, result_type: Any, a: Any, b: Any, c: Any) -> Any:
    return build(
        "mma_sync",
        res=result_type,
        shape=_mma.shape_attribute(shape),
        layout_a=member("MMALayout", "row"),
        layout_b=member("MMALayout", "col"),
        operand_a=a,
        operand_b=b,
        operand_c=c,
        multiplicand_a_ptx_type=member("MMATypes", atype),
        multiplicand_b_ptx_type=member("MMATypes", btype),
    )
