"""A refusal that rests on a version number must be for a bug that this very build shows."""

from dataclasses import replace

from packaging.version import Version

from cula_core import ops
from cula_core.dispatch import resolver
from cula_core.dispatch.scope import current_regime
from cula_core.dsl.build import current_build
from cula_core.plugin import Backend, registered, targets
from cula_core.testing import conform

OTHER_VERSIONS = (Version("99"), Version("4.0"))


def refused_by_version():
    """For each route, the calls that it refuses here but would accept under another version number."""
    regime, found = current_regime(), {}
    for op in ops.CATALOGUE:
        for request in map(op.request, op.samples):
            arch = next(arch for arch in targets.TESTED if arch in op.form(request).targets)
            call = resolver.resolve(request, arch, regime).call
            for route in regime.registry.routes(op).values():
                if route.backend.refuse and route.backend.refuse(call):
                    continue
                elsewhere = [
                    replace(call, build=replace(call.build, version=version)) for version in OTHER_VERSIONS
                ]
                refuse = route.implementation.refuse
                if refuse and refuse(call) and not all(map(refuse, elsewhere)):
                    found.setdefault((op.name, route.backend.name, route.implementation.function), []).append(
                        call
                    )
    return found


def test_each_refusal_by_version_shows_its_bug():
    suspects = refused_by_version()
    assert suspects or not current_build().before("4.6")
    harmless = []
    for (op, backend, function), calls in suspects.items():
        forms = [call.form for call in calls]
        unguarded = Backend("unguarded", priority=900 if backend != "nvvm" else 1, api=1)
        unguarded.implements(op, refuse=lambda call, forms=forms: None if call.form in forms else "no")(
            function
        )
        with registered(unguarded):
            results = list(conform(["unguarded"], [op], {call.arch for call in calls}, coverage="forms"))
        harmless += [f"{backend}: {result.call}" for result in results if result.status == "passed"]
    assert not harmless, "\n".join(harmless)
