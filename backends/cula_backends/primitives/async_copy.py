"""Asynchronous copies through Primitives."""

from typing import Any

from cula_backends._tensormap import FIELD_CODES
from cula_backends.primitives._common import backend, member, prims, takes
from cula_core.plugin import Call, here, raw


def _rejects_dimension_zero(call: Call) -> str | None:
    if call.modifiers["ord"] == 0 and call.build.before("4.8"):
        return "in 4.7, Primitives' tensormap_replace rejects ord=0"
    return None


@backend.implements(refuse=_rejects_dimension_zero)
def tensormap_replace(ptr: Any, value: Any, *, field: str, ord: Any, code: Any, space: str) -> None:
    setting = None if code is None else member(FIELD_CODES[field][0], FIELD_CODES[field][1][code])
    # Left to itself, 4.9 follows the instruction with a load and a store that edit the map.
    alone = {"keep_oob_fetch_window": True} if takes("tensormap_replace", "keep_oob_fetch_window") else {}
    prims.tensormap_replace(
        member("TensormapField", field),
        raw.pointer(ptr, space),
        new_value=value,
        ord=ord,
        new_value_attr=setting,
        **alone,
        loc=here(),
    )
