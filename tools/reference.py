"""Write docs/ops/ from the specs: one page a family, and an index.

python tools/reference.py                 after a change to a spec
python tools/reference.py REPORT.xml...   also record what these GPU runs of `pytest tests/ops --junitxml` executed
"""

import inspect
import json
import sys
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from cula_core import ops
from cula_core.matrix.tables import Table
from cula_core.spec import Form, Op, targets
from cula_core.spec.op import choices
from cula_core.spec.operands import spell

FOLDER = Path(__file__).parent.parent / "docs" / "ops"
EXECUTED = FOLDER / "executed.json"
NOTICE = "<!-- Written by tools/reference.py from the specs. Do not edit. -->\n\n"

# For each op, the builds that ran it on a GPU, and for each build the backends.
Executed = dict[str, dict[str, list[str]]]


def pages() -> dict[str, str]:
    """The text of each page, by file name."""
    executed: Executed = json.loads(EXECUTED.read_text())["ops"]
    families: dict[str, list[Op[...]]] = defaultdict(list)
    for op in sorted(ops.CATALOGUE, key=lambda op: (op.family, op.name)):
        families[op.family].append(op)
    written = {f"{family}.md": _family(family, members) for family, members in families.items()}
    return {
        name: NOTICE + text for name, text in {"README.md": _index(families, executed), **written}.items()
    }


def record(reports: list[Path]) -> None:
    """For the builds in these JUnit reports, replace the record of executed ops with the tests that passed."""
    found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for report in reports:
        for case in ElementTree.parse(report).iter("testcase"):
            if not any(child.tag in ("failure", "error", "skipped") for child in case):
                for entry in case.iterfind("properties/property[@name='executed']"):
                    op, build, backend = entry.attrib["value"].split()
                    found[op][build].add(backend)
    reported = {build for builds in found.values() for build in builds}
    for op, builds in json.loads(EXECUTED.read_text())["ops"].items():
        for build in builds.keys() - reported:
            found[op][build] = set(builds[build])
    lines = [
        f'    "{op}": ' + json.dumps({build: sorted(names) for build, names in sorted(builds.items())})
        for op, builds in sorted(found.items())
    ]
    EXECUTED.write_text('{\n  "version": 1,\n  "ops": {\n' + ",\n".join(lines) + "\n  }\n}\n")


def _index(families: dict[str, list[Op[...]]], executed: Executed) -> str:
    tables = [
        Table(
            f"[{_title(family)}]({family}.md)",
            ["op", "summary", "executed on an H100"],
            [
                [f"[`{op.name}`]({family}.md#{op.name})", _summary(op), _runs(executed.get(op.name, {}))]
                for op in members
            ],
        ).markdown()
        for family, members in families.items()
    ]
    count = sum(op.name in executed for op in ops.CATALOGUE)
    return (
        f"# Op reference\n\nOf the {len(ops.CATALOGUE)} ops, {count} were executed on an H100 against independent "
        "references (`pytest tests/ops`), under the builds and backends below. The others are compiled, not run. "
        "So is every form that sm_90a lacks. [Writing kernels](../usage.md) has the rules that all ops share. "
        "Each op's table shows some of its forms; `cula explain` answers for any.\n\n"
    ) + "\n".join(tables)


def _runs(builds: dict[str, list[str]]) -> str:
    return "; ".join(f"{build}: {', '.join(names)}" for build, names in builds.items()) or "compiled, not run"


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
