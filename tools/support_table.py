"""Write docs/support-table.md from the kit's stored results: `python -m tools.support_table [OP]...`.

The kit runs only for the ops named, and for the cases that the store lacks: those of a new op, sample or build.
"""

import argparse
import gzip
import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from cula_core import ops
from cula_core.dispatch.scope import current_registry
from cula_core.dsl import releases
from cula_core.jobs.matrix import report, tables
from cula_core.jobs.matrix.builds import BuildName
from cula_core.jobs.matrix.report import Report
from cula_core.jobs.matrix.run import Selection, run_kit
from cula_core.spec import targets

STORE = Path(__file__).with_name("support_table.json.gz")
PAGE = Path(__file__).parent.parent / "docs" / "support-table.md"
BACKENDS = ["cute", "primitives", "asm", "nvvm"]
ORIGIN = (
    "What `cula matrix --build generations --coverage forms` finds: one build for each generation of the bindings, "
    "and each form on one architecture that has it. So the architectures are those tried, and the "
    "[op reference](ops/README.md) lists all that have an op. `python -m tools.support_table` writes this page."
)


def stored() -> Report:
    return report.from_dict(json.loads(gzip.decompress(STORE.read_bytes()))) if STORE.exists() else Report()


def page(found: Report) -> str:
    return tables.markdown(found, ORIGIN)


def lacking(found: Report, build: str) -> list[str]:
    """The ops for which `found` does not have one case a sample on `build`."""
    cases: Counter[str] = Counter()
    for cell in found.cells:
        if (cell.build, cell.backend) == (build, "asm"):
            cases[cell.op] += cell.cases
    return [op.name for op in ops.CATALOGUE if cases[op.name] != len(op.samples)]


def renewed(old: Report, new: Report) -> Report:
    """`old` with the results of `new` in place of its own, and without builds and ops that have left."""
    rerun, names = {(cell.build, cell.op) for cell in new.cells}, {op.name for op in ops.CATALOGUE}
    cells = [*(cell for cell in old.cells if (cell.build, cell.op) not in rerun), *new.cells]
    cells = [c for c in cells if c.build in releases.GENERATIONS and c.op in names and c.backend in BACKENDS]
    cells.sort(
        key=lambda cell: (BuildName.parse(cell.build), cell.op, cell.arch, BACKENDS.index(cell.backend))
    )
    return Report(cells, {build: new.problems.get(build, []) for build in releases.GENERATIONS})


def renew(names: Sequence[str], given: Path | None) -> None:
    found = renewed(stored(), report.load(given) if given else Report())
    named = [current_registry().op(name).name for name in names]
    for build in releases.GENERATIONS:
        if wanted := sorted({*named, *lacking(found, build)}):
            print(f"{build}: running the kit on {len(wanted)} of the ops", flush=True)
            selection = Selection(wanted, BACKENDS, list(targets.TESTED), "forms")
            found = renewed(found, run_kit(BuildName.parse(build), selection, (), lambda _: None))
        if found.findings:
            sys.exit("\n".join([*found.findings, "The kit fails, so the table stays as it is."]))
    STORE.write_bytes(gzip.compress(json.dumps(found.to_dict()).encode(), mtime=0))
    PAGE.write_text(page(found), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tools.support_table", description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help="an op whose routes changed")
    parser.add_argument(
        "--from", dest="given", type=Path, help="a report of `cula matrix --coverage forms --json`"
    )
    arguments = parser.parse_args()
    renew(arguments.ops, arguments.given)
