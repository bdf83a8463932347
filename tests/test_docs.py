"""Each page's Python blocks, joined into one file and run. `<!-- not run -->` leaves the next block out.

The pages of the kernels need a GPU or the simulator, and run in `kernels/test_docs_examples.py`. The tutorial is
followed step by step in `test_docs_tutorial.py`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cula_core.plugin
import cula_core.testing

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(
    r"^(?P<marker> *<!-- not run -->\s*?\n)?(?P<indent> *)```(?:python|py)\b.*\n(?P<code>(?s:.*?))^(?P=indent)```",
    re.MULTILINE,
)


def program(page):
    """The blocks that run, each on the lines that it has in the page, so that a traceback points there."""
    source = ""
    for block in BLOCK.finditer(page):
        if not block["marker"]:
            source += "\n" * (page.count("\n", 0, block.start("code")) - source.count("\n"))
            source += re.sub(f"(?m)^{block['indent']}", "", block["code"])
    return source


PROGRAMS = {path.name: program(path.read_text()) for path in sorted(ROOT.glob("docs/*.md"))}
KERNEL_PAGES = [f"{name}.md" for name in ("prefill", "training", "gdn", "kernels", "layer", "serving")]
RUN_ELSEWHERE = {*KERNEL_PAGES, "parallel.md", "fla.md", "blackwell.md", "tutorial.md"}
NEEDS = {
    "caching.md": ["tvm_ffi"],
    "precompile.md": ["torch", "tvm_ffi"],
    "recurrences.md": ["torch", "tvm_ffi"],
    "simulator.md": ["torch", "tvm_ffi"],
}


@pytest.mark.parametrize(
    "page", [name for name, source in PROGRAMS.items() if source and name not in RUN_ELSEWHERE]
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    for module in NEEDS.get(page, []):
        pytest.importorskip(module, reason="needs the `torch` extra", exc_type=ImportError)
    # CuTeDSL reads a kernel's source, so it has to be in a file.
    script = tmp_path / f"{page.replace('.', '_')}.py"
    script.write_text(PROGRAMS[page])
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "backends/emulate"), prepend=os.pathsep)
    monkeypatch.setenv("CULA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CULA_CACHE")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", sorted(RUN_ELSEWHERE))
def test_every_example_of_the_kernels_and_the_tutorial_runs(page):
    assert PROGRAMS[page]
    assert "<!-- not run -->" not in (ROOT / "docs" / page).read_text()


def test_only_unmarked_python_blocks_run_and_they_keep_their_lines():
    page = "```python\na\n```\n<!-- not run -->\n```python\nb\n```\n```sh\nc\n```\n  ```python\n  d\n  ```\n"
    assert program(page) == "\na\n" + "\n" * 9 + "d\n"


@pytest.mark.parametrize("file", ["pyproject.toml", "cula_example.py", "tests/test_kernel.py"])
def test_the_plugin_guide_shows_the_example_as_it_is(file):
    assert (ROOT / "examples/cula-example" / file).read_text() in (ROOT / "docs/plugins.md").read_text()


@pytest.mark.parametrize("module", [cula_core.plugin, cula_core.plugin.raw, cula_core.testing])
def test_the_plugin_guide_names_the_whole_api(module):
    prose = re.sub(r"(?s)```.*?```", "", (ROOT / "docs/plugins.md").read_text())
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose))))
    assert set(module.__all__) <= named
