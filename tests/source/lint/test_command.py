import os
from pathlib import Path

import pytest

from cula_core.source import scan
from tests.support import python

ROOT = Path(__file__).parents[3]
PRIVATE = "import cutlass._mlir\n"


def test_text_and_json_give_the_place_and_the_replacement(project):
    project.write("[b]k.py", "from cutlass._mlir.dialects import nvvm\ndef f():\n    nvvm.shfl_sync(x)\n")
    assert project.lint(status=1).stdout.splitlines() == [
        "[b]k.py:1:36: import: cutlass._mlir.dialects.nvvm",
        "[b]k.py:3:5: call: cutlass._mlir.dialects.nvvm.shfl_sync -> ops.shfl",
        "2 private uses in 1 file. Checked 1 file.",
    ]
    assert project.report(status=1)["findings"][1] == {
        "file": "[b]k.py",
        "line": 3,
        "column": 5,
        "kind": "call",
        "name": "cutlass._mlir.dialects.nvvm.shfl_sync",
        "scope": "f",
        "instructions": [],
        "replacements": ["ops.shfl"],
    }


def test_this_repository_needs_only_its_gateway_allowed(project):
    report = project.report(ROOT, status=0)
    assert report["allowed"] == 1
    project.write("mlir.py", (ROOT / "cula_core/dsl/mlir.py").read_text())
    assert len(project.places()) == 2


def test_it_runs_nothing_that_it_reads_and_needs_no_cutedsl(project):
    project.write("k.py", f"open('ran', 'w')\n{PRIVATE}")
    done = python("import sys; sys.modules['cutlass'] = None; from cula_core.cli import app; app(['lint'])")
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.startswith("k.py:2:")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "content",
    [b"x = 1\ndef f(:\n", b"\0", b"x = '\xff'", b"# coding: hex\n", b"x = " + b"-" * 9000 + b"1", None],
)
def test_a_file_that_cannot_be_read_is_reported_and_the_rest_go_on(project, content):
    os.mkfifo("a.py") if content is None else project.write("a.py", content)
    assert "a.py:" in project.lint(status=1).stdout
    project.write("b.py", PRIVATE)
    report = project.report(status=1)
    assert [[each["file"] for each in report[key]] for key in ("unreadable", "findings")] == [
        ["a.py"],
        ["b.py"],
    ]


def test_a_huge_file_is_refused(project):
    os.truncate(project.write("a.py", ""), scan.MOST_BYTES + 1)
    assert "larger than 16 MiB" in project.lint(status=1).stdout


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfimport cutlass\r\n\r\ncutlass._mlir\r\n",
        b"import cutlass\r\x0c\rcutlass._mlir\r",
        b"# coding: latin-1\nimport cutlass as \xe9\n\xe9._mlir\n",
    ],
)
def test_encodings_and_line_ends(project, content):
    project.write("k.py", content)
    assert project.places() == [("k.py", 3)]


def test_folders_skip_what_is_not_the_projects_own_unless_it_is_named(project):
    others = [".tox/a.py", "env/b.py", "build/c.py", "src/made_d.py"]
    for name in [*others, "src/k.py", "src/made_kept.pyi", "src/notes.txt"]:
        project.write(name, PRIVATE)
    project.write("env/pyvenv.cfg", "")
    project.write(".git/HEAD", "")
    project.write(".gitignore", "build/\nmade_*\n")
    project.write("src/.gitignore", "!made_kept.pyi\n")
    Path("src/loop").symlink_to(project.root)
    own = [("src/k.py", 1), ("src/made_kept.pyi", 1)]
    assert project.places() == project.places("src", "src/k.py") == own
    assert project.places(".tox", "env", "build", "src/made_d.py") == [(name, 1) for name in others]


@pytest.mark.parametrize(
    "line",
    [
        b"!",
        b"\\",
        b"src\\",
        b"[z-a]",
        b"[[:digit:]]",
        b"[",
        b"\xff\0",
        b"x\x0csrc",
        b"src/**/",
        b"*" * 50 + b"x",
        b"*a" * 20 + b"x",
    ],
)
def test_any_line_of_a_gitignore_leaves_the_others_working(project, line):
    kept = f"src/{'a' * 60}.py"
    project.write(kept, PRIVATE)
    project.write("made.py", PRIVATE)
    project.write(".gitignore", line + b"\r\nmade.py\r\n")
    assert project.places() == [(kept, 1)]


def test_several_processes_give_the_same_report(project):
    for index in range(6):
        project.write(f"k{index}.py", "\n" * index + PRIVATE)
    code = "from cula_core.source import scan; scan._FILES_PER_PROCESS = 1; from cula_core.cli import app"
    assert python(f"{code}; app(['lint'])").stdout == project.lint(status=1).stdout


def test_a_path_with_nothing_to_check_is_a_usage_error(project):
    assert "nowhere does not exist" in project.lint("nowhere", status=2).stderr
    assert "no Python file" in project.lint(status=2).stderr


@pytest.mark.parametrize(
    "setting",
    [
        'allow = ["src/old/k.py"]',
        'allow = "src/old"',
        'Allow = [" ./src/**/k.py "]',
        'allow = ["*.py", "!new.py"]',
    ],
)
def test_the_allow_list_holds_from_any_folder(project, monkeypatch, setting):
    project.write("pyproject.toml", f"\ufeff[tool.cula.lint]\r\n{setting}\r\n")
    project.write("src/pyproject.toml", "{{ a template }}")
    project.write("src/old/k.py", PRIVATE)
    project.write("src/new.py", PRIVATE)
    assert project.places() == [("src/new.py", 1)]
    monkeypatch.chdir("src/old")
    assert project.report("k.py", status=0)["allowed"] == 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("alow = []", "Did you mean 'allow'"),
        ("allow = [1]", "list of patterns"),
        ("allow = ['!']", "as in .gitignore"),
        ("allow = ['[z-a]']", "as in .gitignore"),
        ("baseline = true", "file name"),
        ("allow = [", "Cannot read"),
    ],
)
def test_a_bad_setting_is_a_usage_error(project, setting, message):
    project.write("pyproject.toml", f"[tool.cula.lint]\n{setting}\n")
    project.write("k.py", "")
    error = project.lint(status=2).stderr
    assert message in error
    assert "pyproject.toml" in error
