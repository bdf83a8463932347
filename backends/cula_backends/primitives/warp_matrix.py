"""Warp matrix instructions through Primitives."""

from functools import partial
from typing import Any

from cula_backends import _mma
from cula_backends.primitives._common import backend, member, prims
from cula_core.plugin import here

backend.declines(
    "movmatrix", because="the primitive, where it exists, stays in the PTX when its result is unused"
)


@backend.implements()
def mma_sync(a: Any, b: Any, c: Any, *, shape: str, atype: str, btype: Any, ctype: str) -> tuple[Any, ...]:
    return _mma.mma_sync(partial(_mma_sync, shape, atype, btype or atype), a, b, c, atype, ctype)


def _mma_sync(shape: str, atype: str, btype: str, result_type: Any, *fragments: Any) -> Any:
    return prims.mma_sync(
        result_type,
        _mma.extents(shape),
        prims.MMALayout.ROW,
        prims.MMALayout.COL,
        *fragments,
        multiplicand_a_ptx_type=member("MMAType", atype),
        multiplicand_b_ptx_type=member("MMAType", btype),
        loc=here(),
    )
