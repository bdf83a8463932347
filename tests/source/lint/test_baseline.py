import json

import pytest

IMPORT = "from cutlass._mlir.dialects import llvm\n"
OPTION = ("--baseline", "accepted.json")
HEAD = '{"format": "cula-lint-baseline", '


def function(name, ptx="membar.gl;"):
    return f"def {name}():\n    llvm.inline_asm(None, [], {ptx!r}, '')\n"


@pytest.fixture
def accepted(project):
    project.write("k.py", IMPORT + function("a") + function("b"))
    project.write("sub/other.py", IMPORT)
    assert "Wrote 4 private uses" in project.lint(*OPTION, "--update-baseline", status=0).stdout
    return project.root / "accepted.json"


def test_moved_reformatted_and_renamed_code_stays_accepted(project, accepted):
    moved = function("b", "  membar.gl ;") + "\n\n" + function("renamed")
    project.write("k.py", f"# new\n{IMPORT}{moved}")
    accepted.write_bytes(b"\xef\xbb\xbf" + accepted.read_bytes().replace(b"\n", b"\r\n"))
    assert project.report(*OPTION, status=0)["accepted"] == 4


def test_only_the_new_use_is_reported(project, accepted):
    project.write("k.py", IMPORT + function("copy") + function("a") + function("b"))
    assert project.places(*OPTION) == [("k.py", 3)]
    project.write("k.py", IMPORT + function("a") + function("b", "trap;"))
    project.write("new.py", IMPORT)
    assert project.places(*OPTION) == [("k.py", 5), ("new.py", 1)]


def test_a_removed_use_passes_with_a_note_and_writes_nothing(project, accepted):
    before = accepted.read_bytes()
    project.write("k.py", IMPORT + function("a"))
    assert "1 use no longer there" in project.lint(*OPTION, status=0).stdout
    assert accepted.read_bytes() == before


def test_the_setting_holds_from_any_folder(project, accepted, monkeypatch):
    project.write("pyproject.toml", '[tool.cula.lint]\nbaseline = "accepted.json"\n')
    monkeypatch.chdir("sub")
    assert project.report("other.py", status=0)["accepted"] == 1


def test_an_update_keeps_what_it_did_not_read_and_drops_deleted_files(project, accepted):
    before = accepted.read_bytes()
    project.lint("sub", *OPTION, "--update-baseline", status=0)
    project.write("k.py", "def f(:")
    project.lint(*OPTION, "--update-baseline", status=1)
    assert accepted.read_bytes() == before
    (project.root / "k.py").unlink()
    project.lint(*OPTION, "--update-baseline", status=0)
    assert list(json.loads(accepted.read_text())["files"]) == ["sub/other.py"]


@pytest.mark.parametrize("update", [(), ("--update-baseline",)])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "damaged"),
        (b"\xff\x00\x01", "damaged"),
        ("<<<<<<< HEAD\n{}", "damaged"),
        ("[]", "damaged"),
        (HEAD + '"version": 1, "files": {', "damaged"),
        (HEAD + '"version": true, "files": {}}', "damaged"),
        (HEAD + '"version": 1, "files": {"k.py": {"import x": 1}}}', "damaged"),
        (HEAD + '"version": 3}', "Upgrade cula-core"),
        ('{"version": 1, "files": {}}', "not a baseline"),
    ],
)
def test_a_bad_baseline_is_an_error_and_is_left_untouched(project, content, message, update):
    project.write("k.py", IMPORT)
    path = project.write("accepted.json", content)
    before = path.read_bytes()
    result = project.lint(*OPTION, *update, status=2)
    assert message in result.stderr
    assert "accepted.json" in result.stderr
    assert path.read_bytes() == before


def test_a_baseline_that_is_missing_or_cannot_be_written_says_what_to_do(project):
    project.write("k.py", IMPORT)
    assert "Add --update-baseline" in project.lint(*OPTION, status=2).stderr
    assert "needs --baseline" in project.lint("--update-baseline", status=2).stderr
    assert "Cannot write" in project.lint("--baseline", "no/b.json", "--update-baseline", status=2).stderr


def test_a_baseline_from_the_first_release_still_matches(project):
    source = """\
from cutlass._mlir.dialects import llvm
def f(kind, n):
    llvm.inline_asm(t, [], "{ .reg .u32 a; mov.u32 a, %laneid; mov.u32 $0, %tid.x; mov.u32 $1, %gridid; }", c)
    llvm.inline_asm(t, [], "{{ shfl.sync.{m}.b32 $0; }}".format(m="up"), c)
    llvm.inline_asm(t, [], f"{guard}ld.global.v{2 + 2}.{kind} $0, [$1];", c)
    llvm.inline_asm(t, [], {1: "trap;"}[n], c)
    llvm.inline_asm(t, [], "", c)
"""
    stored = {
        "format": "cula-lint-baseline",
        "version": 1,
        "files": {
            "k.py": {
                "asm cutlass._mlir.dialects.llvm.inline_asm": ["f"],
                "asm cutlass._mlir.dialects.llvm.inline_asm ?": ["f"],
                "asm cutlass._mlir.dialects.llvm.inline_asm ld.global.v22.?": ["f"],
                "asm cutlass._mlir.dialects.llvm.inline_asm mov.u32 %laneid mov.u32 %tid.x mov.u32": ["f"],
                "asm cutlass._mlir.dialects.llvm.inline_asm shfl.sync.?.b32": ["f"],
                "import cutlass._mlir.dialects.llvm": [""],
            }
        },
    }
    project.write("k.py", source)
    project.write("b.json", json.dumps(stored))
    report = project.report("--baseline", "b.json", status=0)
    assert (report["accepted"], report["fixed"]) == (6, 0)
    # An update of another file leaves these entries as they were, and they still count.
    project.write("other.py", IMPORT)
    project.lint("other.py", "--baseline", "b.json", "--update-baseline", status=0)
    assert json.loads((project.root / "b.json").read_text())["version"] == 2
    assert project.report("--baseline", "b.json", status=0)["accepted"] == 7
    # They accept no more than they did: not a further computed template, nor another literal one.
    project.write("k.py", source + '    llvm.inline_asm(t, [], f"exit{n};", c)\n')
    assert len(project.places("--baseline", "b.json")) == 1
    project.write("k.py", source.replace('[], "", c', '[], "exit;", c'))
    assert project.places("--baseline", "b.json") == [("k.py", 7)]


def test_a_binding_that_the_first_release_did_not_list_is_accepted(project):
    project.write("k.py", "from cutlass._mlir.dialects import nvvm\nleave = nvvm.exit\n")
    project.write(
        "b.json", HEAD + '"version": 1, "files": {"k.py": {"import cutlass._mlir.dialects.nvvm": [""]}}}'
    )
    assert project.report("--baseline", "b.json", status=0)["accepted"] == 2
