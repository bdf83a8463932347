"""How much of a library `cula lint` has advice for. docs/lint.md gives the method and the figures.

It reads the installed flashinfer-python and never imports it, so `pip install --no-deps` is enough.
"""

import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

from cula_core.source.finding import Finding
from cula_core.source.lint.report import lint

TARGET_SHARE = 0.9


def outcome(finding: Finding) -> str:
    """One class for each asm call in the source. Those that start with `named` count towards the target."""
    advice, caveats = finding.advice, dict(finding.advice.notes)
    if not all(each.startswith("ops.") for each in advice.replacements):
        return f"not named: {next(iter(caveats), 'empty')}"
    if advice.call:
        return "named: one exact call"
    return f"named: {next((each for each in ('computed', 'pure') if each in caveats), 'each instruction')}"


def test_ops_name_flashinfers_asm_sites():
    spec = find_spec("flashinfer")
    if spec is None:
        pytest.skip("needs flashinfer-python")
    start = time.perf_counter()
    report = lint([Path(spec.origin).parent])
    seconds = time.perf_counter() - start
    sites = Counter(outcome(each) for _, each in report.findings if each.kind == "asm")
    calls = Counter(bool(each.advice.replacements) for _, each in report.findings if each.kind == "call")
    named = sum(number for name, number in sites.items() if name.startswith("named"))
    print(f"\n{len(report.findings)} uses in {report.checked} files, {seconds:.0f} s")
    for name, number in sorted(sites.items()):
        print(f"{number:5} {number / sites.total():6.1%}  {name}")
    print(f"ops name {named} of {sites.total()} asm sites: {named / sites.total():.1%}")
    print(f"{calls[True]} of {calls.total()} other calls have a replacement")
    assert not report.unreadable
    assert named >= TARGET_SHARE * sites.total()
