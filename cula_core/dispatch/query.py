"""Ask what a call would resolve to, without emitting it."""

from typing import Any

from cula_core.dispatch import resolver, scope
from cula_core.dispatch.decision import Decision
from cula_core.dsl.target import target
from cula_core.dsl.trace import vectorizing
from cula_core.errors import ArgumentError
from cula_core.spec import Op, Sample
from cula_core.spec.op import Request


def explain(op: str | Op[...], /, *operand_types: Any, arch: str | None = None, **modifiers: Any) -> Decision:
    """The decision for a call of `op`, under the policy in force.

    An operand is given as its class: `Float32`, `(Int32,) * 4` for a register group, or `cute.Pointer`. What
    is omitted comes from the op's nearest sample. Inside a trace, `arch` defaults to the compile's target.
    """
    request = complete(op, operand_types, modifiers)
    return resolver.resolve(request, target(arch), scope.current_regime(), vectorizing()).decision


def supports(op: str | Op[...], /, *operand_types: Any, arch: str | None = None, **modifiers: Any) -> bool:
    """Whether some backend serves this call, so that a kernel can choose a form while it is traced."""
    return explain(op, *operand_types, arch=arch, **modifiers).backend is not None


def complete(op: str | Op[...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
    """The request for these arguments, with what they omit taken from the first sample that suits them."""
    spec = scope.current_registry().op(op.name if isinstance(op, Op) else op)
    try:
        given = spec.signature.bind_partial(*args, **kwargs).arguments
    except TypeError as error:
        raise ArgumentError(f"ops.{spec.name}: {error}. It takes {spec.usage}.") from None
    if not given:
        return spec.request(spec.samples[0])
    required = {name for name, p in spec.signature.parameters.items() if p.default is p.empty}
    errors = []
    for sample in spec.samples:
        example = spec.request(sample).arguments
        try:
            request = spec.request(Sample(**{name: example[name] for name in required} | given))
            spec.form(request)
        except ArgumentError as error:
            errors.append(error)
        else:
            return request
    raise errors[0]
