"""What a `Child` is asked to do. The process that asks imports this too, so CuTeDSL loads only on a call."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from cula_core.compare.measurement import Measurement
from cula_core.dsl.build import current_build

if TYPE_CHECKING:
    from cula_core.subject.load import Subject


def build() -> str:
    """The name of the CuTeDSL build."""
    return str(current_build())


def policies(texts: Sequence[str] | None) -> list[str]:
    """The distinct policies among `texts`, each in its one spelling. None stands for each backend in turn."""
    from cula_core.dispatch import policy, scope

    registry = scope.current_scope().registry
    written = registry.backends if texts is None else texts
    return list(dict.fromkeys(str(policy.parse(text, registry, "--backend")) for text in written))


def arch(text: str) -> str:
    """The one spelling of an architecture."""
    from cula_core.dsl.target import canonical

    return canonical(text)


def identify(target: str, words: tuple[str, ...], arch: str | None) -> tuple[str, str]:
    """Load a target, and return its name and the architecture that it compiles for."""
    subject = load(target, words, arch)
    return subject.name, subject.arch


def measure(target: str, words: tuple[str, ...], arch: str | None, policy: str, options: str) -> Measurement:
    """Compile a target under `policy`."""
    from cula_core.compare.measure import measure

    return measure(load(target, words, arch), policy, options)


@cache
def load(target: str, words: tuple[str, ...], arch: str | None) -> "Subject":
    from cula_core.subject.load import load

    return load(target, words, arch)
