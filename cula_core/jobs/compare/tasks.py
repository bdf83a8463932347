"""What a `Child` is asked to do. The process that asks imports this too, so CuTeDSL loads only on a call."""

from collections.abc import Sequence
from typing import NamedTuple

from cula_core.dsl.build import current_build
from cula_core.jobs.compare.measurement import Job, Measurement


def build() -> str:
    """The name of the CuTeDSL build."""
    return str(current_build())


def policies(texts: Sequence[str] | None) -> list[str]:
    """The distinct policies among `texts`, each in its one spelling. None stands for each backend in turn."""
    from cula_core.dispatch import policy, scope

    registry = scope.current_regime().registry
    written = registry.backends if texts is None else texts
    return list(dict.fromkeys(str(policy.parse(text, registry, "--backend")) for text in written))


def arch(text: str) -> str:
    """The one spelling of an architecture."""
    from cula_core.dsl.target import canonical

    return canonical(text)


class Identity(NamedTuple):
    """A target's name, the architecture that it compiles for, and whether only a default chose that."""

    name: str
    arch: str
    guessed: bool


def identify(target: str, words: tuple[str, ...], arch: str | None) -> Identity:
    """What `target` names. None of its code runs."""
    from cula_core.jobs.subject.load import find

    subject = find(target, words, arch)
    return Identity(subject.name, subject.arch, subject.guessed)


def measure(job: Job) -> Measurement:
    from cula_core.jobs.compare.measure import measure

    return measure(job)
