"""Write docs/ops/ from the specs: one page a family, and an index.

python tools/reference.py                 after a change to a spec
python tools/reference.py REPORT.xml...   also record what these runs of `pytest tests/ops --junitxml` checked
"""

import inspect
import json
import sys
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree

from cula_core import ops
from cula_core.jobs.matrix.tables import Table
from cula_core.spec import Form, Op, targets
from cula_core.spec.op import choices
from cula_core.spec.operands import spell

FOLDER = Path(__file__).parent.parent / "docs" / "ops"
EXECUTED = FOLDER / "executed.json"
NOTICE = "<!-- Written by tools/reference.py from the specs. Do not edit. -->\n\n"

# For each op, the builds that ran it, and for each build the backends.
Runs = dict[str, dict[str, list[str]]]
# The file's keys, for runs on an H100 and on the simulator, and the property by which a test reports each.
PROPERTIES = {"ops": "executed", "simulated": "simulated"}


def pages() -> dict[str, str]:
    """The text of each page, by file name."""
    record = json.loads(EXECUTED.read_text())
    families: dict[str, list[Op[...]]] = defaultdict(list)
    for op in sorted(ops.CATALOGUE, key=lambda op: (op.family, op.name)):
        families[op.family].append(op)
    written = {f"{family}.md": _family(family, members) for family, members in families.items()}
    index = _index(families, record["ops"], record["simulated"])
    return {name: NOTICE + text for name, text in {"README.md": index, **written}.items()}


def record(reports: list[Path]) -> None:
    """For the builds in these JUnit reports, replace the record of each kind of run with the tests that passed."""
    cases = [case for report in reports for case in ElementTree.parse(report).iter("testcase")]
    passed = [case for case in cases if not any(each.tag in ("failure", "error", "skipped") for each in case)]
    old, sections = json.loads(EXECUTED.read_text()), []
    for key, name in PROPERTIES.items():
        found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for case in passed:
            for entry in case.iterfind(f"properties/property[@name='{name}']"):
                op, build, backend = entry.attrib["value"].split()
                found[op][build].add(backend)
        reported = {build for builds in found.values() for build in builds}
        for op, builds in old[key].items():
            for build in builds.keys() - reported:
                found[op][build] = set(builds[build])
        lines = [
            f'    "{op}": ' + json.dumps({build: sorted(names) for build, names in sorted(builds.items())})
            for op, builds in sorted(found.items())
        ]
        sections.append(f'  "{key}": {{\n' + ",\n".join(lines) + "\n  }")
    EXECUTED.write_text('{\n  "version": 1,\n' + ",\n".join(sections) + "\n}\n")


def _index(families: dict[str, list[Op[...]]], executed: Runs, simulated: Runs) -> str:
    def checked(op: str) -> str:
        where, runs = ("H100", executed) if op in executed else ("simulated", simulated)
        builds = "; ".join(f"{build}: {', '.join(names)}" for build, names in runs.get(op, {}).items())
        return f"{where} ({builds})" if builds else "compiled only"

    tables = [
        Table(
            f"[{_title(family)}]({family}.md)",
            ["op", "summary", "values checked"],
            [[f"[`{op.name}`]({family}.md#{op.name})", _summary(op), checked(op.name)] for op in members],
        ).markdown()
        for family, members in families.items()
    ]
    counts = Counter(checked(op.name).split()[0] for op in ops.CATALOGUE)
    return (
        f"# Op reference\n\n`pytest tests/ops` checks the ops' values against independent references, under the "
        f"builds and backends below. Of the {len(ops.CATALOGUE)} ops, {counts['H100']} were executed on an H100, "
        f"{counts['simulated']} more were [simulated](../simulator.md), and "
        f"{counts['compiled'] or 'none'} were compiled only. No form that sm_90a lacks has run on a card. "
        "[Writing kernels](../usage.md) has the rules that all ops share. "
        "Each op's table shows some of its forms; `cula explain` answers for any.\n\n"
    ) + "\n".join(tables)


def _family(family: str, members: list[Op[...]]) -> str:
    introduction = inspect.getdoc(sys.modules[members[0].spec.__module__])
    return f"# {_title(family)}\n\n{introduction}\n\n" + "\n".join(map(_op, members))


def _op(op: Op[...]) -> str:
    text = f"## {op.name}\n\n```python\nops.{op.name}{op.usage}\n```\n\n{inspect.getdoc(op.spec)}\n\n"
    listed = {
        name: choices(hint) for name, hint in op.hints.items() if name not in op.operands and hint is not bool
    }
    if lines := [
        f"- `{name}`: {', '.join(f'`{spell(v)}`' for v in values)}\n"
        for name, values in listed.items()
        if values
    ]:
        text += "".join(lines) + "\n"
    forms = [op.form(op.request(sample)) for sample in op.samples]
    rows = dict.fromkeys((_syntax(form), _targets(form) + _isa(form), form.effect) for form in forms)
    return text + Table("", ["PTX", "targets", "effect"], list(map(list, rows))).markdown().removeprefix(
        "## \n\n"
    )


def _syntax(form: Form) -> str:
    return f"`{form.ptx.replace('$', '')}`" if form.ptx else "none"


def _targets(form: Form) -> str:
    """The targets in few words. `sm_100f/a` stands for both suffixes."""
    if form.targets == targets.ALL:
        return "all"
    known = targets.ordered(targets.ALL)
    first = targets.ordered(form.targets)[0]
    if set(known[known.index(first) :]) == form.targets:
        return f"{first} and later"
    return ", ".join(
        arch + ("/a" if arch.endswith("f") and f"{arch[:-1]}a" in form.targets else "")
        for arch in targets.ordered(form.targets)
        if not (arch.endswith("a") and f"{arch[:-1]}f" in form.targets)
    )


def _isa(form: Form) -> str:
    """Every build has PTX 8; only cu13 builds have 9."""
    return "; PTX {}.{}".format(*form.isa) if form.isa >= (9, 0) else ""


def _summary(op: Op[...]) -> str:
    return " ".join((inspect.getdoc(op.spec) or "").split()).partition(". ")[0].removesuffix(".")


def _title(family: str) -> str:
    return family.replace("_", " ").capitalize()


if __name__ == "__main__":
    if sys.argv[1:]:
        record([Path(name) for name in sys.argv[1:]])
    for name, page in pages().items():
        (FOLDER / name).write_text(page)
