"""Choose the backend for a call, before anything is emitted: a trace has no rollback."""

from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType

from cula_core.dispatch import contract, log, policy
from cula_core.dispatch.backend import Backend, Call
from cula_core.dispatch.decision import Candidate, Decision
from cula_core.dispatch.route import Route
from cula_core.dispatch.scope import Scope
from cula_core.dsl.build import current_build
from cula_core.errors import UnsupportedError
from cula_core.spec import targets
from cula_core.spec.op import Request

PREDICATE_RAISED = "its predicate raised"

_warned_of: set[str] = set()


@dataclass(frozen=True)
class Resolution:
    """A decision, and the route that carries it out or else the way out for the user."""

    decision: Decision
    call: Call
    route: Route | None
    advice: str

    def error(self) -> UnsupportedError:
        decision = self.decision
        return UnsupportedError(
            f"Cannot emit ops.{decision.call} for {decision.arch}: {decision.reason}.{self.advice}"
        )


@lru_cache(maxsize=1 << 14)
def resolve(request: Request, arch: str, scope: Scope) -> Resolution:
    """Ask every backend about `request`, and pick one as the policy says."""
    call = _call(request, arch)
    plan = policy.plan(scope.layers, call.op)
    backends, routes = scope.registry.backends, scope.registry.routes(request.op)
    refusals = {name: _refusal(backend, routes.get(name), call, plan) for name, backend in backends.items()}
    unloaded = {
        name: f"it did not load from {failure.origin.distribution}: {failure.reason}"
        for name, failure in scope.registry.unloaded.items()
    }
    refusals.update(unloaded)
    rest = [plan.forced] if plan.forced else [name for name in backends if name not in plan.barred]
    chosen = next((name for name in (*plan.preferred, *rest) if refusals[name] is None), None)
    candidates = tuple(
        Candidate(name, backend.priority, refusals[name] is None, refusals[name] or _fate(name, chosen, plan))
        for name, backend in backends.items()
    ) + tuple(Candidate(name, 0, False, reason) for name, reason in unloaded.items())
    reason, advice = (_why(chosen, plan, refusals), "") if chosen else _why_not(call, plan, candidates)
    forced = plan.forced is not None and chosen in (plan.forced, None)
    decision = Decision(
        call.op, chosen, arch, forced, candidates, str(request), call.form.instruction, reason
    )
    return Resolution(decision, call, routes[chosen] if chosen else None, advice)


def _call(request: Request, arch: str) -> Call:
    op = request.op
    form = op.form(request)
    modifiers = {name: value for name, value in request.arguments.items() if name not in op.operands}
    modifiers.update(form.inferred)
    types = {
        name: slot.dtype if slot.count is None else (slot.dtype,) * slot.count
        for name, slot in form.operands.items()
    }
    # Every backend gets this one object, so none may change it for the others.
    return Call(op.name, arch, current_build(), MappingProxyType(modifiers), MappingProxyType(types), form)


def _refusal(backend: Backend, route: Route | None, call: Call, plan: policy.Plan) -> str | None:
    if backend.emulates:
        if backend.name not in (*plan.preferred, plan.forced):
            return "it emulates, so it serves only where a policy names it"
    elif call.arch not in call.form.targets:
        return f"{call.arch} has no {call.form.instruction}"
    if route is None:
        return f"it does not implement {call.op}"
    try:
        return route.refusal(call)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        reason = f"{PREDICATE_RAISED} {contract.describe(error)}"
        if backend.name not in _warned_of:
            _warned_of.add(backend.name)
            log.warn(f"The backend {backend.name!r} is passed over for {call.op} on {call.arch}: {reason}.")
        return reason


def _fate(name: str, chosen: str | None, plan: policy.Plan) -> str:
    """What became of a backend that accepted."""
    if name == chosen:
        return "chosen"
    if name in plan.barred:
        return "accepts, but the policy bars it"
    if chosen in plan.preferred:
        return f"accepts, but the policy prefers {chosen}"
    if plan.forced:
        return f"accepts, but the policy forces {plan.forced}"
    return f"accepts, but {chosen} ranks higher"


def _why(chosen: str, plan: policy.Plan, refusals: dict[str, str | None]) -> str:
    if chosen in plan.preferred:
        reason, passed = "preferred", plan.preferred[: plan.preferred.index(chosen)]
    else:
        reason, passed = "forced" if plan.forced else "highest priority that accepts", plan.preferred
    return "; ".join([reason, *(f"fell back from {name}: {refusals[name]}" for name in passed)])


def _why_not(call: Call, plan: policy.Plan, candidates: tuple[Candidate, ...]) -> tuple[str, str]:
    """The reason that nothing serves `call`, and the way out."""
    if call.arch not in call.form.targets:
        return (
            f"{call.arch} has no {call.form.instruction}",
            f" It exists on {', '.join(targets.ordered(call.form.targets))}. Compile for one of those, or "
            "choose another form with cula_core.supports().",
        )
    able = " or ".join(candidate.backend for candidate in candidates if candidate.accepted)
    if plan.forced:
        refusal = next(candidate.reason for candidate in candidates if candidate.backend == plan.forced)
        reason = f"the policy forces {plan.forced}, which refuses: {refusal}"
        return (
            reason,
            f" Force {able} instead, or stop forcing it." if able else " No other backend accepts it.",
        )
    listing = "".join(f"\n  {candidate.backend}: {candidate.reason}" for candidate in candidates)
    if able:
        return "the policy bars every backend that accepts it", f" Allow {able}.{listing}"
    return "no backend accepts it", f" `cula doctor` shows which backends are installed.{listing}"
