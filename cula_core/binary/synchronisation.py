"""Count barriers, fences, elections and waits. This reads PTX, since some fences leave no trace in SASS."""

import re
from collections import Counter
from collections.abc import Mapping

KINDS = {
    "barriers": re.compile(r"bar|mbarrier|cp\.async\.mbarrier|tcgen05\.commit"),
    "fences": re.compile(r"membar|(\w+\.)?fence|tensormap\.cp_fenceproxy"),
    "elections": re.compile(r"elect"),
    "waits": re.compile(r"griddepcontrol|tcgen05\.wait|.*\.(wait_group|wait_all|commit_group)"),
}

# The modifiers that an instruction has whether or not they are written.
_IMPLIED = {
    "barrier": {"cta", "aligned"},
    "mbarrier": {"b64", "shared", "shared::cta", "cta", "acquire", "release"},
    "fence": {"acq_rel"},
    "tcgen05": {"b64", "sync", "aligned", "shared::cluster"},
}


def kind(opcode: str) -> str | None:
    """The key in `KINDS` of a PTX opcode, if it synchronises."""
    return next((name for name, pattern in KINDS.items() if pattern.match(opcode)), None)


def count(opcodes: Mapping[str, int]) -> dict[str, int]:
    """Those of the PTX `opcodes` that synchronise, with the spellings of each instruction merged."""
    counts: Counter[str] = Counter()
    for opcode, times in opcodes.items():
        if kind(opcode):
            stem, *modifiers = re.sub(r"^bar\.(?!warp)", "barrier.", opcode).split(".")
            counts[".".join([stem, *(m for m in modifiers if m not in _IMPLIED.get(stem, ()))])] += times
    return dict(sorted(counts.items()))
