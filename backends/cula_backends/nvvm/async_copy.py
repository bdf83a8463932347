"""Tensor maps through the NVVM bindings."""

from typing import Any

from cula_backends._tensormap import FIELD_CODES
from cula_backends.nvvm._common import backend, build, member, needs
from cula_core.plugin import Call, raw


def _no_dimension_zero(call: Call) -> str | None:
    return "the binding rejects ord=0" if call.modifiers["ord"] == 0 else None


@backend.implements(refuse=lambda call: needs("tensormap_replace")(call) or _no_dimension_zero(call))
def tensormap_replace(ptr: Any, value: Any, *, field: str, ord: Any, code: Any, space: str) -> None:
    setting = None
    if code is not None:
        enum, names = FIELD_CODES[field]
        setting = raw.attribute(f"#nvvm.tensormap_{field}<{member(enum, names[code])}>")
    build(
        "tensormap_replace",
        field=member("TensormapField", field),
        addr=raw.pointer(ptr, space),
        new_value=value,
        ord=ord,
        new_value_attr=setting,
    )
