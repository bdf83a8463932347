import hashlib
from base64 import urlsafe_b64encode

import pytest

from cula_core.dsl import installation, installer

BASE = {"dsl/same.py": "same", "dsl/a.py": "cu12 a", "dsl/b.so": "cu12 b", "dsl/own.py": "own"}
CU13 = {"dsl/same.py": "same", "dsl/a.py": "cu13 a", "dsl/b.so": "cu13 b"}


def install(site, suffix, version, files):
    name = f"nvidia-cutlass-dsl{suffix}"
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    (site / "dsl").mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    rows = [f"{info.name}/RECORD,,", "dsl/__pycache__/a.pyc,,"]
    for path, text in files.items():
        (site / path).write_text(text)
        digest = urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=").decode()
        rows.append(f"{path},sha256={digest},{len(text)}")
    (info / "RECORD").write_text("\r\n".join(rows))


def check(*sites):
    return installation.check(installation.wheels(list(map(str, sites))))


@pytest.fixture
def site(tmp_path):
    """A sound 4.5.3[cu13]: two wheels own the same paths, and the cu13 one wrote last."""
    install(tmp_path, "", "4.5.3", {})
    install(tmp_path, "-libs-base", "4.5.3", BASE)
    install(tmp_path, "-libs-cu13", "4.5.3", CU13)
    return tmp_path


def test_shared_paths_from_one_wheel_are_sound(site):
    assert len(installation.wheels([str(site)])) == 3
    assert check(site) == ([], [])


def test_a_mix_of_two_wheels(site):
    (site / "dsl/a.py").write_text(BASE["dsl/a.py"])
    (problem,), _ = check(site)
    assert "mix of two wheels' files" in problem.what
    assert "1 from nvidia-cutlass-dsl-libs-base 4.5.3 and 1 from nvidia-cutlass-dsl-libs-cu13" in problem.what
    assert problem.command.endswith("--no-deps nvidia-cutlass-dsl-libs-cu13==4.5.3")


def test_a_wholly_overwritten_cu13_wheel_is_a_note(site):
    for path, text in BASE.items():
        (site / path).write_text(text)
    problems, (note,) = check(site)
    assert problems == []
    assert "the build is cu12" in note.what


def test_missing_and_edited_files(site):
    (site / "dsl/own.py").unlink()
    (site / "dsl/same.py").write_text("edited")
    (missing, edited), _ = check(site)
    assert f"missing or unreadable: 1, such as {site / 'dsl/own.py'}" in missing.what
    assert f"installed them: 1, such as {site / 'dsl/same.py'}" in edited.what


def test_a_wheel_left_behind_by_an_upgrade(tmp_path):
    install(tmp_path, "-libs-cu13", "4.5.2", CU13)
    install(tmp_path, "", "4.5.3", {})
    install(tmp_path, "-libs-base", "4.5.3", BASE)
    (problem,), notes = check(tmp_path)
    assert "different versions" in problem.what
    assert problem.command.endswith(f"libs-cu13 && {installer.install('nvidia-cutlass-dsl==4.5.3')}")
    assert notes == []


def test_a_shadowed_installation_does_not_count(site):
    install(site / "system", "-libs-base", "4.4.2", BASE)
    assert check(site, site / "system", site) == ([], [])
