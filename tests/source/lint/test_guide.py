"""The parts of docs/migrating.md that are not runnable blocks: lint's output, and the table from cuLA."""

import re
import textwrap
from pathlib import Path

from cutlass import Float32, Int32, Int64, cute

from cula_core import ops
from tests.support import build

GUIDE = (Path(__file__).parents[3] / "docs/migrating.md").read_text()


def test_lint_prints_what_the_guide_shows(project):
    project.write("src/gate.py", re.search(r"<!-- not run -->\n```python\n(.*?)```", GUIDE, re.DOTALL)[1])
    shown = textwrap.dedent(re.search(r"```text\n(.*?) *```", GUIDE, re.DOTALL)[1])
    assert project.lint("src", status=1).stdout == shown


def test_each_replacement_for_a_cula_wrapper_compiles():
    calls = re.findall(r"`(ops\.\w+\(.*?\))`", GUIDE.partition("## From cuLA")[2].partition("\n## ")[0])
    assert len(calls) > 20

    def body(pointer, word):
        x, fragment = Float32(word), cute.make_rmem_tensor(4, Float32)
        fragment.fill(x)
        names = {"ops": ops, "Float32": Float32, "n": 8, "lbo": 1, "sbo": 64, "x": x, "fragment": fragment}
        names |= dict.fromkeys(
            ["taddr", "ta", "d", "idesc", "scale_out", "mbar", "smem", "word", "other"], word
        )
        names |= dict.fromkeys(["a", "b", "desc", "address"], Int64(word))
        names |= {"vec": (word,) * 8, "a4": (word,) * 4, "b2": (Int32(0),) * 2, "c4": (x,) * 4}
        names["mask"] = (0, 0xFFFFFFFF, 0, 0xFFFFFFFF)
        for call in calls:
            eval(call, names)

    artifact = build(body, arch="sm_100a", backend="asm")
    named = set(re.findall(r"ops\.(\w+)", " ".join(calls))) & {op.name for op in ops.CATALOGUE}
    assert {(each.op, each.backend) for each in artifact.decisions} == {(op, "asm") for op in named}
