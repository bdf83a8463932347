"""Whether a backend has anything to offer on this build."""

from collections import Counter
from collections.abc import Sequence

from cula_core.dispatch import policy, resolver
from cula_core.dispatch.scope import Regime, current_registry


def why_idle(backend: str, archs: Sequence[str]) -> str | None:
    """None if `backend` accepts some op's sample on one of `archs`, and else its commonest refusal."""
    registry = current_registry()
    regime = Regime(registry, (policy.Layer(preferred=(backend,)),))
    refusals: Counter[str] = Counter()
    for op in registry.ops.values():
        if backend in registry.routes(op):
            for request in map(op.request, op.samples):
                having = op.form(request).targets
                for arch in archs if registry.backends[backend].emulates else having.intersection(archs):
                    decision = resolver.resolve(request, arch, regime).decision
                    if decision.backend == backend:
                        return None
                    refusals.update(each.reason for each in decision.candidates if each.backend == backend)
    return refusals.most_common(1)[0][0] if refusals else "it implements no op of these targets"
