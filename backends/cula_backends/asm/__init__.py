"""Every op on every build, as inline PTX.

A form states its own PTX, so one function serves the whole catalogue and the ops that plugins declare.
"""

from collections.abc import Mapping
from itertools import count
from typing import Any

from cula_core import inline_ptx
from cula_core.plugin import Backend, Call

backend = Backend("asm", priority=200, api=1)


@backend.implements_rest()
def emit(call: Call, operands: Mapping[str, Any]) -> Any:
    form, result = call.form, call.form.result
    values = {name: value if isinstance(value, tuple) else (value,) for name, value in operands.items()}
    tied = values.pop(form.tied) if form.tied else ()
    outputs = () if result is None or tied else (result.dtype,) * (result.count or 1)
    numbers = count()
    registers = {
        name: [f"${{{next(numbers)}}}" for _ in members]
        for name, members in {"result": outputs or tied, **values}.items()
    }
    if form.tied:
        registers[form.tied] = registers["result"]
    inputs = [member for members in values.values() for member in members]
    results = inline_ptx(
        form.render(registers), *inputs, outputs=outputs, inout=tied, pure=form.effect == "pure"
    )
    return results[0] if result is not None and result.count is None else results
