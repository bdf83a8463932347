import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from cula_core.errors import ArgumentError
from cula_core.jobs.check import baseline
from cula_core.jobs.check.entry import Figures, Key, changes
from cula_core.jobs.compare.measurement import Measurement

KERNEL = {"registers": 40, "spill_stores": 0, "spill_loads": 0, "stack": 0, "shared": 8, "instructions": 100}
FIGURES = Figures([KERNEL], {}, {"ex2": "asm"}, {"barrier.sync": 2}, {"STG.E.128": 2})
OLD, NEW = (Key('my "kernels"/é.py:example', "sm_90a", build) for build in ("4.4.2", "4.7.1[cu13]"))


def having(**figures):
    return replace(FIGURES, kernels=[KERNEL | figures])


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "figures.toml"
    baseline.update(path, {OLD: replace(FIGURES, warnings=None), NEW: FIGURES})
    return path


@pytest.mark.parametrize(
    ("new", "verdicts"),
    [
        (FIGURES, []),
        (having(registers=41), ["regression"]),
        (having(registers=39, spill_stores=4), ["regression", "improvement"]),
        (having(shared=16), ["regression"]),
        (having(instructions=102), ["note"]),
        (having(instructions=103), ["regression"]),
        (replace(FIGURES, kernels=[KERNEL] * 2), ["regression"]),
        (replace(FIGURES, synchronisation={"barrier.sync": 1}), ["regression"]),
        (replace(FIGURES, opcodes={"STG.E.128": 1}), ["improvement"]),
        (replace(FIGURES, opcodes={}), ["regression"]),
        (replace(FIGURES, warnings={"nvvm-diag:C11": 1}), ["regression"]),
        (replace(FIGURES, backends={"ex2": "cute"}), ["note"]),
    ],
)
def test_what_counts_as_a_regression(new, verdicts):
    assert [change.verdict for change in changes(FIGURES, new, 2)] == verdicts


def test_only_opcodes_that_were_selected_are_saved():
    sass = ["HFMA2 R, -RZ, RZ, 0, 0", "@P HFMA2 R, R, R, R", "IADD3 R, R, R, RZ", "LDC R, c[0x0][0x0]", ".L:"]
    assert Figures.of(Measurement("", "", sass=sass)).opcodes == {"HFMA2": 1}


def test_an_update_changes_only_its_own_line(file):
    before = file.read_text().replace("[[entry]]", "# tuned by hand\n[[entry]]")
    file.write_text(before)
    file.chmod(0o640)
    link = file.with_name("link.toml")
    link.symlink_to(file)
    baseline.update(link, {NEW: having(registers=48)})
    assert file.read_text() == "registers = 48".join(before.rsplit("registers = 40", 1))
    assert file.stat().st_mode & 0o777 == 0o640
    assert sorted(file.parent.iterdir()) == [file, link]


def test_a_file_as_windows_saves_it(file):
    clean = baseline.read(file)
    assert list(clean) == [OLD, NEW]
    text = file.read_text().replace("4.7.1[cu13]", " 4.7.1-CU13").replace("sm_90a", "SM_90A")
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert baseline.read(file) == clean


def test_concurrent_updates_all_arrive(file):
    keys = [OLD._replace(target=f"kernel{n}:example") for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda key: baseline.update(file, {key: replace(FIGURES, kernels=[KERNEL] * 2)}), keys))
    assert set(baseline.read(file)) == {OLD, NEW, *keys}


def test_a_full_disk_leaves_the_file_as_it_was(file, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = file.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ArgumentError, match="No space left"):
        baseline.update(file, {NEW: having(registers=48)})
    assert file.read_bytes() == before
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data.replace(b"version = 1", b"version = 2\nnovelty = 1"), "version 2.*Upgrade"),
        (lambda data: b"", "lacks `version = 1`"),
        (lambda data: data[:-9], "damaged.*line"),
        (lambda data: data[: data.rindex(b"opcodes")], "entry 2 lacks `opcodes`"),
        (lambda data: b"<<<<<<< HEAD\n" + data, "damaged.*line 1"),
        (lambda data: b"\xff\x00" + data, "damaged"),
        (lambda data: data.replace(b"= 40", b'= "40"'), "`registers` in a kernel of entry 1 is '40'"),
        (lambda data: data.replace(b"warnings", b"warning"), "unknown key `warning`"),
        (lambda data: data.replace(b"4.7.1[cu13]", b"4.4.2"), "entry 2 repeats"),
        (lambda data: data.replace(b"4.4.2", b"old"), "damaged.*'old'"),
        (lambda data: b"version = 1\nentry = []", r"not written as \[\[entry\]\]"),
        (lambda data: data + b"#" * baseline.MAX_BYTES, "limit of 8 MiB"),
    ],
)
def test_a_bad_file_is_explained_and_left_untouched(file, damage, message):
    file.write_bytes(damaged := damage(file.read_bytes()))
    with pytest.raises(ArgumentError, match=message):
        baseline.update(file, {NEW: having(registers=48)})
    assert file.read_bytes() == damaged
