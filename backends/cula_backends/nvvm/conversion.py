"""Conversions through the generated bindings."""

from typing import Any

from cutlass import Int32

from cula_backends.nvvm._common import backend, build, member
from cula_core.plugin import Call, raw, targets


@backend.implements()
def bitcast(x: Any, dtype: Any) -> Any:
    return raw.repack(x, dtype) if isinstance(x, tuple) else raw.reinterpret(x, dtype)


def _unknown_intrinsic(call: Call) -> str | None:
    affected = call.build.before("4.6") and call.build.flavour == "cu12"
    if affected and (call.modifiers["rnd"] != "rna" or call.modifiers["satfinite"]):
        return "on cu12 builds before 4.6, NVVM lowers only the plain `rna` conversion"
    if call.build.before("4.6") and call.modifiers["satfinite"] and call.arch not in targets.SM90_UP:
        return "before 4.6, NVVM cannot lower `satfinite` for targets before sm_90"
    return None


@backend.implements(refuse=_unknown_intrinsic)
def cvt_tf32(x: Any, *, rnd: str, satfinite: bool, relu: bool) -> Any:
    bits = build(
        ("convert_float_to_tf32", "cvt_float_to_tf32"),
        res=Int32.mlir_type,
        src=x,
        rnd=raw.attribute(f"#nvvm.fp_rnd_mode<{rnd}>"),
        sat=member("SaturationMode", "satfinite" if satfinite else None),
        relu=relu or None,
    )
    return Int32(bits)
