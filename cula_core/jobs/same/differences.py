"""How two digests of a target differ, and what neither can tell."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from cula_core.jobs.check.entry import moved
from cula_core.jobs.compare.measurement import OPAQUE, Step
from cula_core.jobs.same.digest import Digest

_KERNELS_ONLY = (
    "The kernels in the digest are as they were. But it was saved in format version 1, which holds no launches, "
    "host code or calls. Save it again from the old source, or pass that source as --before DIRECTORY."
)


def differences(before: Digest, after: Digest) -> Iterator[str]:
    """A line for each kernel and each fact of a step that is not as it was. Order counts, and names do not."""
    if before.steps is None or after.steps is None:
        yield from _lost_kernels(before, after)
        return
    for index, (old, new) in enumerate(zip_longest(before.kernels, after.kernels)):
        if change := _kernel_change(old, new):
            yield f"{_title(index, new or old)}: {change}"
    yield from _step_changes(before.steps, after.steps)


def unknowns(*digests: Digest) -> list[str]:
    """Why these digests could be equal although the targets do different things."""
    if any(each.steps is None for each in digests):
        return [_KERNELS_ONLY]
    lines = (
        f"{_heading(index, step)}: {reason}"
        for each in digests
        for index, step in enumerate(each.steps or ())
        for reason in step["unknown"]
    )
    return list(dict.fromkeys(lines))


def _kernel_change(old: dict[str, Any] | None, new: dict[str, Any] | None) -> str:
    if old is None or new is None:
        return "not compiled before" if old is None else "no longer compiled"
    figures = ", ".join(f"{name} {before} -> {after}" for name, before, after in moved(old, new))
    return figures or ("other code, with the same figures" if old["digest"] != new["digest"] else "")


def _lost_kernels(before: Digest, after: Digest) -> Iterator[str]:
    """Version 1 left compiles out, so only a kernel that it has and the target lacks proves a difference."""
    kept = {(each["digest"], each["shared"]) for each in after.kernels}
    for index, (old, new) in enumerate(zip_longest(before.kernels, after.kernels)):
        if old is not None and (old["digest"], old["shared"]) not in kept:
            yield f"{_title(index, old)}: {_kernel_change(old, new)}"


def _step_changes(before: Sequence[Step], after: Sequence[Step]) -> Iterator[str]:
    for index, (old, new) in enumerate(zip_longest(before, after)):
        if old is None or new is None or old["kind"] != new["kind"]:
            yield f"step {index} was {_action(old)}, and is now {_action(new)}"
            return  # the steps that follow are out of line
        for label in old["facts"] | new["facts"]:
            was, now = (each["facts"].get(label, "none") for each in (old, new))
            if was != now:
                change = "is not as it was" if OPAQUE in was + now else f"{was} -> {now}"
                yield f"{_heading(index, new)}: {label} {change}"


def _action(step: Step | None) -> str:
    if step is None:
        return "the end"
    return f"a {step['kind']} of {step['name']}" if step["name"] else f"the {step['kind']}"


def _heading(index: int, step: Step) -> str:
    return f"step {index} ({_action(step)})"


def _title(index: int, kernel: dict[str, Any]) -> str:
    return f"kernel {index} ({kernel['name'].removeprefix('kernel_cutlass_')[:48]})"
