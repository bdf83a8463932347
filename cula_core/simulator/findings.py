"""Turns what the runtime found in a launch into hazards with source lines."""

import ctypes
import re
from collections.abc import Collection, Iterator

from cula_core.errors import NotModelledError
from cula_core.simulator.errors import IGNORABLE_HAZARDS, Hazard
from cula_core.simulator.kernel import Kernel
from cula_core.simulator.places import line_of, place

SUSPECT = "suspect"
"""A read of unwritten shared memory. It is `uninitialised` only if the launch's result depends on it."""

_KINDS = (*IGNORABLE_HAZARDS, SUSPECT, "out-of-bounds", "deadlock", "time-limit", "not-modelled")
"""`Finding` of machine.h."""

_INSTRUCTION = re.compile(r"@(\d+)$", re.MULTILINE)


class _Finding(ctypes.Structure):
    """An item of `sim_findings` in report.c."""

    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("kind", "line", "other")),
        ("text", ctypes.c_char * 4096),
    )


def bits_of(kinds: Collection[str]) -> int:
    """As the runtime takes a set of kinds."""
    suspects = [SUSPECT] if "uninitialised" in kinds else []
    return sum(1 << _KINDS.index(each) for each in (*kinds, *suspects))


def hazards(runtime: ctypes.CDLL, kernel: Kernel, limit: float) -> Iterator[Hazard]:
    """Those of the latest launch."""
    count = ctypes.c_uint32.in_dll(runtime, "sim_finding_count").value
    statements = {step.statement.line: step.statement for step in (kernel.steps if count else ())}
    for finding in (_Finding * count).in_dll(runtime, "sim_findings"):
        kind, text = _KINDS[finding.kind], finding.text.decode(errors="replace")
        if kind == "time-limit":
            text = (
                f"a block has run for {limit:g} s of CPU time, and may never end. If it is only slow, raise "
                f"`time_limit`.\n{text}"
            )
        named = [statements[int(line)] for line in _INSTRUCTION.findall(text)]
        message = _INSTRUCTION.sub(lambda line: place(statements[int(line[1])]), text.replace("\n", "\n  "))
        if kind == "not-modelled":
            raise NotModelledError(f"The simulator does not model {message}\nRun this kernel on a GPU.")
        lines = tuple(line_of(source) for each in named for source in each.sources[:1])
        yield Hazard(kind, kernel.name, message, lines)
