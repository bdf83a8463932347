"""`compare --run`: what a target computes under one policy, and whether that agrees with another's."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import inf, isfinite, isnan
from typing import Literal

ULPS = 8
"""Two tensors are close if they differ by at most this many units in the last place of the largest finite value."""

Verdict = Literal["identical", "close", "different", "failed"]


@dataclass(frozen=True)
class Tensor:
    """`name` is the type and shape, and `numbers` the elements as float64. `epsilon` is 0 for exact types."""

    name: str
    digest: bytes
    numbers: bytes
    epsilon: float

    @classmethod
    def of(cls, name: str, raw: bytes, numbers: bytes, epsilon: float) -> "Tensor":
        return cls(name, hashlib.sha256(raw).digest(), numbers, epsilon)


@dataclass(frozen=True)
class Outcome:
    """The tensors after one run of a target on `device`, or the `error` that ended it."""

    device: str = ""
    tensors: list[Tensor] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class Agreement:
    """How one run's values stand to those of `baseline`, the first run that succeeded."""

    label: str
    baseline: str | None
    device: str
    verdict: Verdict
    details: list[str]


def agreements(outcomes: Sequence[tuple[str, Outcome]]) -> list[Agreement]:
    """One for each labelled outcome."""
    name, baseline = next(((label, each) for label, each in outcomes if not each.error), (None, Outcome()))
    return [Agreement(label, name, each.device, *_judge(baseline, each)) for label, each in outcomes]


def _judge(baseline: Outcome, other: Outcome) -> tuple[Verdict, list[str]]:
    if other.error:
        return "failed", [other.error]
    ours, theirs = ([tensor.name for tensor in each.tensors] for each in (other, baseline))
    if ours != theirs:
        return "different", [f"its tensors are {', '.join(ours)}, not {', '.join(theirs)}"]
    changes = list(_changes(baseline.tensors, other.tensors))
    verdict: Verdict = "identical" if not changes else "close" if all(c for c, _ in changes) else "different"
    return verdict, [text for _, text in changes]


def _changes(olds: list[Tensor], news: list[Tensor]) -> Iterator[tuple[bool, str]]:
    """For each tensor whose bits differ: whether it is close, and a description."""
    for index, (old, new) in enumerate(zip(olds, news, strict=True)):
        if old.digest != new.digest:
            a, b = array("d", old.numbers), array("d", new.numbers)
            gaps = [abs(x - y) for x, y in zip(a, b, strict=True) if x != y and not (isnan(x) and isnan(y))]
            gap = max((inf if isnan(each) else each for each in gaps), default=0)
            limit = ULPS * old.epsilon * max(map(abs, filter(isfinite, a)), default=0)
            text = f"tensor {index} ({old.name}): {len(gaps)} of {len(a)} values differ, by up to {gap:.3g}"
            yield bool(old.epsilon and gap <= limit), text
