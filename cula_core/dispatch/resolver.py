"""Choose the backend for a call, before anything is emitted: a trace has no rollback."""

from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType

from cula_core.dispatch import contract, log, policy
from cula_core.dispatch.backend import Backend, Call
from cula_core.dispatch.decision import Candidate, Decision
from cula_core.dispatch.registry import Registry
from cula_core.dispatch.route import REHEARSAL_FAILED, Route
from cula_core.dispatch.scope import Regime
from cula_core.dsl.build import current_build
from cula_core.dsl.trace import LEAVE_THE_LOOP
from cula_core.errors import UnsupportedError
from cula_core.spec import targets
from cula_core.spec.op import Request

PREDICATE_RAISED = "its predicate raised"

_warned_of: set[str] = set()


@dataclass
class _Answer:
    """What one backend says of a call. `because` is the reason for a priority that is the route's own."""

    priority: int
    refusal: str | None
    because: str | None = None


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
def resolve(
    request: Request, arch: str, regime: Regime, vectorized: bool = False, *, emitting: bool = False
) -> Resolution:
    """Ask every backend about `request`, and pick one as the policy says.

    When `emitting`, routes are rehearsed only until one serves. An answer to a question rehearses them all.
    """
    call = _call(request, arch, vectorized)
    plan = policy.plan(regime.layers, call.op)
    routes = regime.registry.routes(request.op)
    answers = {
        name: _answer(backend, routes.get(name), call, plan)
        for name, backend in regime.registry.backends.items()
    }
    if not call.build.tested:
        _distrust_own_routes(answers, regime.registry)
    ranked = sorted(answers, key=lambda name: (-answers[name].priority, name))
    for name, failure in regime.registry.unloaded.items():
        answers[name] = _Answer(0, f"it did not load from {failure.origin.distribution}: {failure.reason}")
    allowed = [
        *plan.preferred,
        *([plan.forced] if plan.forced else [n for n in ranked if n not in plan.barred]),
    ]
    chosen = None
    for name in dict.fromkeys([*allowed, *ranked]):
        if answers[name].refusal is None and not (emitting and chosen):
            answers[name].refusal = _rehearse(routes[name], call, emitting)
            if answers[name].refusal is None and name in allowed:
                chosen = chosen or name
    candidates = tuple(
        _candidate(name, answers[name], chosen, plan) for name in (*ranked, *regime.registry.unloaded)
    )
    reason, advice = (_why(chosen, plan, answers), "") if chosen else _why_not(call, plan, candidates)
    if chosen and not call.build.tested:
        reason += f"; CuTeDSL {call.build.version} is untested, so asm ranks above cula-core's other backends"
    forced = plan.forced is not None and chosen in (plan.forced, None)
    decision = Decision(
        call.op, chosen, arch, forced, candidates, str(request), call.form.instruction, reason
    )
    return Resolution(decision, call, routes[chosen] if chosen else None, advice)


def _call(request: Request, arch: str, vectorized: bool) -> Call:
    op = request.op
    form = op.form(request)
    modifiers = {name: value for name, value in request.arguments.items() if name not in op.operands}
    modifiers.update(form.inferred)
    types = {
        name: slot.dtype if slot.count is None else (slot.dtype,) * slot.count
        for name, slot in form.operands.items()
    }
    # Every backend gets this one object, so none may change it for the others.
    return Call(
        op.name, arch, current_build(), MappingProxyType(modifiers), MappingProxyType(types), form, vectorized
    )


def _absence(call: Call) -> tuple[str, str] | None:
    """Why the target or the build has no such instruction, and the way out."""
    form, build, instead = call.form, call.build, "or choose another form with cula_core.supports()."
    if call.arch not in form.targets:
        return (
            f"{call.arch} has no {form.instruction}",
            f" It exists on {', '.join(targets.ordered(form.targets))}. Compile for one of those, {instead}",
        )
    if form.isa > build.isa:
        needed, present = ("{}.{}".format(*isa) for isa in (form.isa, build.isa))
        return (
            f"{form.instruction} needs PTX {needed}, and this build writes {present}",
            f" Install a recent nvidia-cutlass-dsl[cu13], {instead}",
        )
    return None


def _answer(backend: Backend, route: Route | None, call: Call, plan: policy.Plan) -> _Answer:
    if backend.emulates:
        if backend.name not in (*plan.preferred, plan.forced):
            return _Answer(backend.priority, "it emulates, so it serves only where a policy names it")
    elif absence := _absence(call):
        return _Answer(backend.priority, absence[0])
    if route is None:
        return _Answer(backend.priority, f"it does not implement {call.op}")
    try:
        if refusal := route.refusal(call):
            return _Answer(backend.priority, refusal)
        priority, because = route.rank(call)
        return _Answer(priority, None, because)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        reason = f"{PREDICATE_RAISED} {contract.describe(error)}"
        _warn(backend.name, backend, call, reason)
        return _Answer(backend.priority, reason)


def _distrust_own_routes(answers: dict[str, _Answer], registry: Registry) -> None:
    """Rank our other backends below `asm`. The check of an untested release covers only inline PTX."""
    if "asm" not in answers:
        return
    below = answers["asm"].priority - 1
    for name, answer in answers.items():
        if name != "asm" and registry.origins[name].distribution == "cula-core" and answer.priority > below:
            answer.priority, answer.because = below, "nobody has tested it on this release"


def _rehearse(route: Route, call: Call, on_target: bool) -> str | None:
    reason = route.rehearse(call, on_target)
    if reason and reason.startswith(REHEARSAL_FAILED):
        _warn(f"{route.backend.name} {call.op}", route.backend, call, reason)
    return reason


def _warn(key: str, backend: Backend, call: Call, reason: str) -> None:
    if key not in _warned_of:
        _warned_of.add(key)
        log.warn(f"The backend {backend.name!r} is passed over for {call.op} on {call.arch}: {reason}.")


def _candidate(name: str, answer: _Answer, chosen: str | None, plan: policy.Plan) -> Candidate:
    ranking = (
        f"; this route has priority {answer.priority} because {answer.because}" if answer.because else ""
    )
    reason = answer.refusal or _fate(name, chosen, plan) + ranking
    return Candidate(name, answer.priority, answer.refusal is None, reason)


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


def _why(chosen: str, plan: policy.Plan, answers: dict[str, _Answer]) -> str:
    if chosen in plan.preferred:
        reason, passed = "preferred", plan.preferred[: plan.preferred.index(chosen)]
    else:
        reason, passed = "forced" if plan.forced else "highest priority that accepts", plan.preferred
    return "; ".join([reason, *(f"fell back from {name}: {answers[name].refusal}" for name in passed)])


def _why_not(call: Call, plan: policy.Plan, candidates: tuple[Candidate, ...]) -> tuple[str, str]:
    """The reason that nothing serves `call`, and the way out."""
    if absence := _absence(call):
        return absence
    able = " or ".join(candidate.backend for candidate in candidates if candidate.accepted)
    listing = "".join(f"\n  {candidate.backend}: {candidate.reason}" for candidate in candidates)
    if call.vectorized and not able:
        return "no backend can serve it inside a vectorised loop", f" {LEAVE_THE_LOOP}{listing}"
    if plan.forced:
        refusal = next(candidate.reason for candidate in candidates if candidate.backend == plan.forced)
        reason = f"the policy forces {plan.forced}, which refuses: {refusal}"
        return (
            reason,
            f" Force {able} instead, or stop forcing it." if able else " No other backend accepts it.",
        )
    if able:
        return "the policy bars every backend that accepts it", f" Allow {able}.{listing}"
    return "no backend accepts it", f" `cula doctor` shows which backends are installed.{listing}"
