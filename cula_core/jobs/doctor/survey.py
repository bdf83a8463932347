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
from cula_core.dsl.settings import switch
from cula_core.errors import ArgumentError, BuildError, CulaError, UntestedBuildWarning
from cula_core.jobs.doctor import repairs
from cula_core.jobs.doctor.health import BackendState, Health

_GET_TESTED = "Install a tested release:"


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
    with _setting(health):
        switch(build.ALLOW, default=False)
    yield repairs.for_import("Importing CuTeDSL", None)
    if not (found := _identify(health)):
        return
    yield Finding(f"Checking CuTeDSL {found.version}", _GET_TESTED, _reinstall())
    warnings.simplefilter("ignore", UntestedBuildWarning)  # it becomes a note
    if not (_check_tested(health, found) if found.tested else _check_untested(health, found)):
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


def _identify(health: Health) -> build.Build | None:
    try:
        found = build.identify()
    except BuildError as error:
        health.problems.append(_repair(error))
        return None
    health.version, health.flavour, health.tested = str(found.version), found.flavour, found.tested
    health.cuda = ".".join(map(str, found.cuda))
    return found


def _check_tested(health: Health, found: build.Build) -> bool:
    """Whether cula-core can use this installation of a tested release."""
    if found.flavour != "cu12" and f"{found.version.base_version}[{found.flavour}]" not in releases.BUILDS:
        health.notes.append(
            Finding(
                f"CuTeDSL {found.version} is tested, but not in its {found.flavour} flavour.",
                f"The cu13 flavour is tested on {', '.join(releases.CU13_RELEASES)}.",
            )
        )
    try:
        mlir.probe()
    except BuildError as error:
        health.problems.append(_repair(error))
        return False
    return True


def _check_untested(health: Health, found: build.Build) -> bool:
    """Whether cula-core can use this untested release."""
    try:
        objection = build.objection(found)
    except ArgumentError:  # the setting, which is a problem already
        return False
    if objection:
        health.problems.append(Finding(objection, _GET_TESTED, _reinstall()))
        return False
    if switch(build.ALLOW, default=False):
        kernels = f"{build.ALLOW}=1 lets cula_kernels run on it too."
    else:
        kernels = f"cula_kernels refuses to run on it, unless {build.ALLOW}=1."
    health.notes.append(Finding(build.caution(found), kernels))
    return True


def _repair(error: BuildError) -> Finding:
    """`error`, with a repair for this environment in place of its own advice."""
    what = re.sub(r" (`cula doctor` gives|Install it with|For a tested release,) .*", "", str(error))
    return repairs.for_import(what, error)


def _reinstall() -> str:
    return installation.reinstall(installation.wheels(sys.path))


def _check_backends(health: Health) -> None:
    """Ask every backend about every sample of every op, on each tested target that has it."""
    from cula_core.dispatch import policy, resolver, scope
    from cula_core.spec import targets

    registry = scope.current_registry()
    for failure in registry.failures:
        advice = f"Repair, upgrade or uninstall {failure.origin.distribution}. The other backends still work."
        health.problems.append(Finding(f"The {failure}.", advice))
    with _setting(health):
        scope.current_regime()
    # Naming every backend lets those that emulate answer too.
    everyone = scope.Regime(registry, (policy.Layer(preferred=tuple(registry.backends)),))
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
