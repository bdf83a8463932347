import json

import pytest

IMPORT = "from cutlass._mlir.dialects import nvvm"


def notebook(*cells):
    """Each cell is code, unless it starts with `# `."""
    listed = [
        {
            "cell_type": "markdown" if cell.startswith("# ") else "code",
            "source": cell.splitlines(keepends=True),
        }
        for cell in cells
    ]
    return json.dumps({"nbformat": 4, "cells": listed}, indent=1)


def places(project, *paths):
    return [
        (each["cell"], each["line"], each["column"]) for each in project.report(*paths, status=1)["findings"]
    ]


def test_cells_share_their_names_and_keep_their_own_lines(project):
    project.write(
        "n.ipynb", "\ufeff" + notebook(f"# Title\n{IMPORT}", f"\r\n{IMPORT}\r\n", "", "x = 1\nnvvm.fmax(x)")
    )
    project.write(".ipynb_checkpoints/n-checkpoint.ipynb", notebook(IMPORT))
    assert places(project) == places(project, "n.ipynb") == [(2, 2, 36), (4, 2, 1)]
    assert "n.ipynb:cell 4:2:1: call: " in project.lint(status=1).stdout


@pytest.mark.parametrize(
    ("cell", "place"),
    [
        ("%load_ext autoreload\n! pip install \\\n  a b\nnvvm.fmax(x)", (4, 1)),
        ("if x:\n    files = !ls\npip install a\nnvvm.fmax?\nnvvm.fmax(x)", (5, 1)),
        ("%%time\nawait nvvm.fmax(x)", (2, 7)),
        ("%timeit y = nvvm.fmax(x)", (1, 13)),
        ("y = (x\n%z\n!= nvvm.fmax(x))", (3, 4)),
    ],
)
def test_ipython_syntax_is_passed_over(project, cell, place):
    project.write("n.ipynb", notebook(IMPORT, "%%bash\necho $HOME > a b", cell))
    assert places(project) == [(1, 1, 36), (3, *place)]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("", "not JSON"),
        ("[]", "format 4"),
        ('{"worksheets": []}', "format 4"),
        ('{"cells": [{"cell_type": "code", "source": 1}]}', "format 4"),
        (notebook(IMPORT, "\ndef f(:"), "line 2 of cell 2 does not parse"),
    ],
)
def test_a_broken_notebook_is_reported(project, content, reason):
    project.write("n.ipynb", content)
    assert reason in project.report(status=1)["unreadable"][0]["reason"]


def test_a_notebook_that_never_names_cutlass_may_be_in_any_language(project):
    project.write("n.ipynb", notebook("f <- function(x) { x }"))
    assert project.report(status=0)["checked"] == 1


def test_a_baseline_lets_cells_move(project):
    project.write("n.ipynb", notebook(IMPORT))
    project.lint("--baseline", "b.json", "--update-baseline", status=0)
    project.write("n.ipynb", notebook("x = 1", IMPORT, "nvvm.fmax(x)"))
    assert places(project, "--baseline", "b.json") == [(3, 1, 1)]
