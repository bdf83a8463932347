"""Carry out one call of an op inside a trace."""

from collections.abc import Mapping
from typing import Any

from cula_core.dispatch import contract, log, resolver, scope
from cula_core.dsl.inline import inside_op
from cula_core.dsl.target import target
from cula_core.dsl.trace import mark_line, vectorizing
from cula_core.errors import ArgumentError, CulaError, PluginError
from cula_core.spec import Op
from cula_core.spec.operands import kind_of, spell


def emit(op: Op[...], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Resolve a call, bring its operands to normal form and run the chosen backend."""
    current = scope.current_regime()
    request, arguments = current.registry.op(op.name).describe(args, kwargs)
    resolution = resolver.resolve(request, target(), current, vectorizing(), emitting=True)
    decision, form = resolution.decision, resolution.call.form
    log.report(decision)
    for recording in scope.recordings.get():
        recording.append(decision)
    if resolution.route is None:
        raise resolution.error()
    operands = {}
    for name, slot in form.operands.items():
        try:
            operands[name] = slot.convert(arguments[name])
        except ArgumentError as error:
            raise ArgumentError(f"ops.{decision.op}: `{name}`: {error}.") from None
    token = inside_op.set(True)
    try:
        result = resolution.route.emit(resolution.call, operands)
    except CulaError:
        raise
    except Exception as error:
        raise PluginError(
            f"The backend {decision.backend!r} failed in {decision.call} with {contract.describe(error)}. "
            f"Repair it, or bar it with CULA_BACKEND=-{decision.backend}."
        ) from error
    finally:
        inside_op.reset(token)
    if form.effect == "memory":
        mark_line()
    if form.result is None:
        return None
    if not form.result.holds(result):
        raise PluginError(
            f"The backend {decision.backend!r} returned {spell(kind_of(result))} from {decision.call}, which "
            f"gives {form.result}. Repair it, or bar it with CULA_BACKEND=-{decision.backend}."
        )
    return result


Op.dispatcher = emit
