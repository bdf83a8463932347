import codecs
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from cula_core.cli.app import app
from tests.support import python

BEFORE = """\
# {note}
from cutlass._mlir.dialects import llvm


def stop(é):
    llvm.inline_asm(None, [], "trap;", "", has_side_effects=True)  # ¡alto!
"""
AFTER = """\
# {note}
from cula_core import inline_ptx


def stop(é):
    inline_ptx("trap;")  # ¡alto!
"""
UNSAFE = "from cutlass._mlir import ir\nfrom cutlass._mlir.dialects import llvm\n\nllvm.alloca(a, b, c)\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text=BEFORE):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


def migrate(*arguments, status=0):
    result = CliRunner().invoke(app, ["migrate", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n", 3).encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.format(note="coding: latin-1").encode("latin-1"),
        lambda text: text.replace("    ", "\t").rstrip().encode(),
    ],
    ids=["plain", "CRLF", "mixed", "BOM", "latin-1", "tabs and no last newline"],
)
def test_a_file_keeps_its_encoding_line_ends_and_mode(encode):
    file = write("a.py", encode(BEFORE))
    file.chmod(0o751)
    assert migrate(".").stdout == "Converted 2 of 2 private uses in 1 file; none left. Read 1 file.\n"
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (encode(AFTER), 0o751)
    written = file.stat().st_ino
    assert migrate(".").stdout == "No private uses. Read 1 file.\n"
    assert (file.stat().st_ino, os.listdir()) == (written, ["a.py"])  # noqa: PTH208


def test_new_lines_end_as_their_neighbours_do():
    file = write("a.py", BEFORE.replace("llvm\n", "llvm\nimport os\n").replace("\n", "\r\n"))
    migrate("a.py")
    assert file.read_bytes() == AFTER.replace("from", "import os\nfrom").replace("\n", "\r\n").encode()


def test_a_diff_writes_nothing_and_applies_with_git():
    file = write("a.py", BEFORE.rstrip())
    result = migrate("--diff", ".")
    assert (file.read_text(), result.stderr[:20]) == (BEFORE.rstrip(), "Would convert 2 of 2")
    subprocess.run(["git", "apply"], input=result.stdout_bytes, check=True)
    assert file.read_text() == AFTER.rstrip()


def test_what_is_left_is_listed_at_its_line_in_the_file_as_it_now_is():
    write("a.py", UNSAFE)
    assert [
        each["line"] for each in json.loads(migrate("--diff", "--json", ".", status=1).stdout)["left"]
    ] == [2, 4]
    assert migrate(".", status=1).stdout.splitlines()[:2] == [
        "a.py:1: left: cutlass._mlir.dialects.llvm: `llvm.alloca` still needs it",
        "a.py:3: left: cutlass._mlir.dialects.llvm.alloca: "
        "it has no public counterpart that is known to give the same code",
    ]


def test_json():
    write("a.py")
    assert json.loads(migrate("--json", "a.py").stdout) == {
        "version": 1,
        "ok": True,
        "changed": ["a.py"],
        "converted": [
            {"file": "a.py", "line": 2, "kind": "import", "name": "cutlass._mlir.dialects.llvm"},
            {"file": "a.py", "line": 6, "kind": "asm", "name": "cutlass._mlir.dialects.llvm.inline_asm"},
        ],
        "left": [],
        "failed": [],
        "read": 1,
        "allowed": 0,
    }


def test_ops_only_when_asked():
    file = write("a.py", BEFORE.replace("trap", "griddepcontrol.wait"))
    assert "ops." not in migrate("--diff", ".").stdout
    migrate("--ops", ".")
    assert 'ops.griddepcontrol("wait")' in file.read_text()


def test_a_file_that_does_not_parse_is_reported_and_the_rest_go_on():
    broken, good = write("a.py", BEFORE + "def (\n"), write("b.py")
    assert "a.py:7: not migrated: it does not parse" in migrate(".", status=1).stdout
    assert (broken.read_text(), good.read_text()) == (BEFORE + "def (\n", AFTER)


def test_a_failed_write_leaves_the_old_file_whole(monkeypatch):
    file = write("a.py")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert "a.py:1: not migrated: No space left on device" in migrate(".", status=1).stdout
    assert (file.read_text(), list(Path().iterdir())) == (BEFORE, [file])


def test_a_link_stays_a_link():
    file = write("a.py")
    Path("b.py").symlink_to(file)
    migrate(".")
    assert (Path("b.py").is_symlink(), file.read_text()) == (True, AFTER)


def test_a_link_that_leads_outside_is_followed_only_if_it_is_named():
    file = write("a.py")
    Path("src").mkdir()
    Path("src/b.py").symlink_to("../a.py")
    assert "src/b.py:1: not migrated: it is a link to" in migrate("src", status=1).stdout
    assert file.read_text() == BEFORE
    migrate("src/b.py")
    assert file.read_text() == AFTER


def test_a_read_only_file_stays_even_for_root():
    file = write("a.py")
    file.chmod(0o444)
    assert "a.py:1: not migrated: it is read-only" in migrate(".", status=1).stdout
    assert file.read_text() == BEFORE


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_keeps_its_owner():
    os.chown(file := write("a.py"), 1234, 5678)
    migrate(".")
    assert (file.read_text(), file.stat().st_uid, file.stat().st_gid) == (AFTER, 1234, 5678)


@pytest.mark.parametrize("path", [".", "a.ipynb"])
def test_a_notebooks_uses_are_listed_and_stay(path):
    content = json.dumps({"cells": [{"cell_type": "code", "source": BEFORE}]})
    file = write("a.ipynb", content)
    assert migrate(path, status=1).stdout.count("it is in cell 1 of a notebook") == 2
    assert file.read_text() == content


@pytest.mark.parametrize(
    "user",
    [
        "from .a import llvm",
        "from pkg.a import *\nllvm.fence()",
        "a.llvm.fence()",
        "import pkg.a as c\nc.llvm.fence()",
        "from . import a\nx = a.llvm",
        "from pkg import a as c\ngetattr(c, 'llvm')",
        "c = importlib.import_module('pkg.a')\nc.llvm",
        "from .a import (  # (the dialect)\n    llvm,\n)",
        "from .middle import llvm",
        "patch('pkg.a.llvm')",
    ],
)
def test_an_import_that_another_file_takes_stays(user):
    file, _, _ = write("a.py"), write("b.py", user), write("middle.py", "from .a import *")
    assert "other code may take `llvm`" in migrate(".", status=1).stdout
    assert "import llvm" in file.read_text()


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("a.py", {"b.py": "from .util import inline_ptx\nfrom .a import *\n"}),
        ("pkg/__init__.py", {"pkg/inline_ptx.py": ""}),
    ],
)
def test_a_new_import_hides_none_of_the_librarys_own_names(name, others):
    Path(name).parent.mkdir(exist_ok=True)
    file = write(name)
    for other, content in others.items():
        write(other, content)
    migrate(".")
    assert "import inline_ptx as cula_inline_ptx" in file.read_text()


def test_a_later_star_import_cannot_replace_a_new_name():
    file = write("a.py", BEFORE + "from .util import *\n")
    migrate(".")
    assert "import inline_ptx as cula_inline_ptx" in file.read_text()


def test_the_diff_of_a_file_with_a_link_to_it_applies():
    file = write("a.py")
    Path("old_name.py").symlink_to("a.py")
    subprocess.run(["git", "apply", "-"], input=migrate("--diff", ".").stdout, text=True, check=True)
    assert file.read_text() == AFTER


def test_an_allowed_file_is_not_touched():
    file, _ = write("a.py"), write("pyproject.toml", '[tool.cula.lint]\nallow = ["a.py"]\n')
    assert "1 more allowed" in migrate(".").stdout
    assert file.read_text() == BEFORE


@pytest.mark.parametrize(("path", "cause"), [("missing", "does not exist"), (".", "No Python file")])
def test_a_bad_path_is_a_usage_error(path, cause):
    assert cause in migrate(path, status=2).stderr


def test_it_imports_neither_the_library_nor_cutedsl():
    file = write("pathspec.py", f"raise SystemExit(7)\n{BEFORE}")
    done = python(
        "import sys; sys.path.remove(''); sys.modules['cutlass'] = None; sys.argv[1:] = ['migrate', '.']\n"
        "from cula_core.cli import main; main()",
        PYTHONPATH=os.pathsep.join(filter(None, sys.path)),
    )
    assert done.returncode == 0, done.stderr
    assert file.read_text().endswith(AFTER)
