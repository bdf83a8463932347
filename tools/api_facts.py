"""Read what each tested CuTeDSL build has, for `cula lint --build`: `python -m tools.api_facts [BUILD]...`.

It installs and reads the builds named, and any tested build that the file lacks. It keeps the others as they are.
tests/source/drift then says whether `cula_core.compat` needs a new name.
"""

import sys
from collections.abc import Sequence

from cula_core.dsl import releases
from cula_core.dsl.directories import replace_text
from cula_core.jobs.compare import worker
from cula_core.jobs.matrix.builds import BuildName, select
from cula_core.source.drift import facts
from cula_core.source.drift.survey import survey


def renew(words: Sequence[str] = ()) -> None:
    known = facts.loads(facts.FILE.read_text(encoding="utf-8")) if facts.FILE.exists() else {}
    wanted = [*words, *(build for build in releases.BUILDS if build not in known)]
    for build in select(wanted) if wanted else ():
        with worker.on(build) as child:
            name, known[name] = child.call(survey)
        print(f"{name}: {sum(map(len, known[name].values())):,} names")
    replace_text(facts.FILE, facts.dumps({name: known[name] for name in sorted(known, key=BuildName.parse)}))


if __name__ == "__main__":
    renew(sys.argv[1:])
