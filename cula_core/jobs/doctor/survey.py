"""The checks of `cula doctor` that load CuTeDSL and the plugins."""

import os
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from cula_core.binary.failure import describe
from cula_core.dispatch import log
from cula_core.dsl import build, installation, mlir, releases, target
from cula_core.dsl.installation import Finding
from cula_core.errors import BuildError, CulaError, UntestedBuildWarning
from cula_core.jobs.doctor import repairs
from cula_core.jobs.doctor.health import BackendState, Health


def survey() -> Iterator[tuple[Health, Finding | None]]:
    """Survey this process. Yield what is known before each step, with that step, and at the end."""
    health = Health()
    for step in _steps(health):
        yield health, step
    yield health, None


def _steps(health: Health) -> Iterator[Finding]:
    """Fill in `health`. Before each step that could kill the process, yield its name and its repair."""
    with _setting(health):
        log.configure(os.environ.get("CULA_LOG", ""))
    allow_untested = False
    with _setting(health):
        allow_untested = build.allow_untested()
    reinstall = installation.reinstall(installation.wheels(sys.path))
    yield repairs.for_import("Importing CuTeDSL", None)
    if not _check_build(health, allow_untested, reinstall):
        return
    yield Finding("Asking for the GPU and the target", "Check the CUDA driver, and CUTE_DSL_ARCH.")
    health.gpu = target.has_gpu()
    try:
        health.arch, health.arch_source = target.default_target()
    except Exception as error:
        advice = "Set CUTE_DSL_ARCH to a target such as sm_90a, or unset it."
        health.problems.append(Finding(f"There is no default target: {describe(error)}", advice))
    yield Finding(
        "Loading the backends", "Uninstall the plugin at fault: see the entry points `cula.backends`."
    )
    _check_backends(health)


def _check_build(health: Health, allow_untested: bool, reinstall: str) -> bool:
    """Identify the build, and say whether cula-core can use it."""
    try:
        found = build.identify()
    except BuildError as error:
        what = re.sub(r" (`cula doctor` gives|Install it with|Install one,) .*", "", str(error))
        health.problems.append(repairs.for_import(what, error))
        return False
    health.version, health.flavour = str(found.version), found.flavour
    health.cuda = ".".join(map(str, found.cuda))
    if not releases.is_supported(health.version):
        what = f"CuTeDSL {found.version} is untested: cula-core supports {releases.RANGE}."
        if not allow_untested:
            advice = "Set CULA_ALLOW_UNTESTED=1 to try it, or install a tested release:"
            health.problems.append(Finding(what, advice, reinstall))
            return False
        health.notes.append(Finding(what, "CULA_ALLOW_UNTESTED lets it through."))
    elif found.flavour != "cu12" and f"{found.version.base_version}[{found.flavour}]" not in releases.BUILDS:
        health.notes.append(
            Finding(
                f"CuTeDSL {found.version} is tested, but not in its {found.flavour} flavour.",
                f"The cu13 flavour is tested on {', '.join(releases.CU13_RELEASES)}.",
            )
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UntestedBuildWarning)
            mlir.probe()
    except BuildError as error:
        what = str(error).partition(" Install a supported release")[0]
        health.problems.append(repairs.for_import(what, error))
        return False
    return True


def _check_backends(health: Health) -> None:
    """Ask every backend about every sample of every op, on each tested target that has it."""
    from cula_core.dispatch import policy, resolver, scope
    from cula_core.spec import targets

    registry = scope.current_registry()
    for failure in registry.failures:
        advice = f"Repair, upgrade or uninstall {failure.origin.distribution}. The other backends still work."
        health.problems.append(Finding(f"The {failure}.", advice))
    with _setting(health):
        scope.current_scope()
    # Naming every backend lets those that emulate answer too.
    everyone = scope.Scope(registry, (policy.Layer(preferred=tuple(registry.backends)),))
    archs = [arch for arch in dict.fromkeys([health.arch, *targets.TESTED]) if arch is not None]
    decisions = (
        resolver.resolve(request, arch, everyone).decision
        for op in registry.ops.values()
        for request in map(op.request, op.samples)
        for arch in archs
        if arch in op.form(request).targets
    )
    accepted: dict[str, set[str]] = defaultdict(set)
    refusals: dict[str, Counter[str]] = defaultdict(Counter)
    raised: dict[str, str] = {}
    for decision in decisions:
        for candidate in decision.candidates:
            if candidate.accepted:
                accepted[candidate.backend].add(decision.op)
                continue
            refusals[candidate.backend][candidate.reason] += 1
            if candidate.reason.startswith(resolver.PREDICATE_RAISED):
                raised.setdefault(
                    candidate.backend, f"{decision.call} on {decision.arch}, {candidate.reason}"
                )
    for name, backend in registry.backends.items():
        origin, ops = registry.origins[name], len(accepted[name])
        reason = None if ops else refusals[name].most_common(1)[0][0]
        distribution = f"{origin.distribution} {origin.version}".strip()
        health.backends.append(BackendState(name, backend.priority, distribution, ops > 0, ops, reason))
        if name in raised:
            advice = f"That counts as a refusal. Repair or upgrade {origin.distribution}."
            health.problems.append(Finding(f"The backend {name!r} is faulty: for {raised[name]}.", advice))
    if not any(state.usable for state in health.backends):
        advice = "Reinstall cula-core: its backends are found through its package metadata."
        health.problems.append(Finding("No backend is usable.", advice))


@contextmanager
def _setting(health: Health) -> Iterator[None]:
    """Report a bad setting. Its error already says what to do."""
    try:
        yield
    except CulaError as error:
        health.problems.append(Finding(str(error)))
