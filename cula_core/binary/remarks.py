"""The compiler's remarks on spills and its warnings on synchronisation, which it prints from 4.7 on."""

import linecache
import re
from typing import TypedDict

from rich.text import Text

FIRST_RELEASE = "4.7"
# 4.7 keeps only the last list of checkers that it is given, so both options name both.
OPTIONS = "--remarks{nvvm,ptx} --warnings{nvvm,ptx}"

_HEADLINE = re.compile(r"^(error|warning|remark)(?:\[([^\]\n]*)\])?: (.*)", re.MULTILINE)
# 4.7 puts the codes of some checks in the message.
_LATE_CODE = re.compile(r"^(error|warning): \[(C\d[^\]\n]*)\]", re.MULTILINE)
_PLACE = re.compile(r"^\s*--> (.+?):(\d+)(?::\d+)?$", re.MULTILINE)
_SUGGESTION = re.compile(r"^  suggestion: (.*(?:\n {4,}\S.*)*)", re.MULTILINE)


class Remark(TypedDict):
    """`severity` is error, warning or remark. `source` is the text of `line`, where the compiler gave one."""

    severity: str
    code: str
    message: str
    file: str | None
    line: int | None
    source: str
    suggestion: str


def parse(log: str) -> list[Remark]:
    """The distinct remarks in what the compiler printed."""
    parts = _HEADLINE.split(_LATE_CODE.sub(r"\1[nvvm-diag:\2]:", Text.from_ansi(log).plain))[1:]
    remarks: list[Remark] = []
    for severity, code, message, body in zip(*(parts[i::4] for i in range(4)), strict=True):
        place, suggestion = _PLACE.search(body), _SUGGESTION.search(body)
        remark = Remark(
            severity=severity,
            code=code or "",
            message=message.strip(),
            file=place[1] if place else None,
            line=int(place[2]) if place else None,
            source=linecache.getline(place[1], int(place[2])).strip() if place else "",
            suggestion=" ".join(suggestion[1].split()) if suggestion else "",
        )
        if remark not in remarks:
            remarks.append(remark)
    return remarks


def is_hazard(remark: Remark) -> bool:
    """Whether `remark` is a finding of the synchronisation checker."""
    return remark["severity"] != "remark" and not remark["code"].startswith("ptxas")
