"""What `export` leaves on disk."""

import hashlib
import json
import platform
import re
import shutil
import subprocess

import pytest

import cula_core
from cula_core import ops
from cula_core.dsl.build import current_build
from cula_core.errors import ArgumentError, UnsupportedError
from tests.support import kernel_around


def export(directory, name="power", **settings):
    target = kernel_around(lambda pointer, _: ops.st_global(pointer, [ops.ex2(ops.ex2(1.5))]))
    return cula_core.export(*target, directory=directory, name=name, **{"arch": "sm_100a"} | settings)


def test_the_manifest(tmp_path):
    written = export(f"{tmp_path}/a b/c", " power ", backend="asm")
    assert sorted(written) == sorted((tmp_path / "a b/c").iterdir())
    manifest = json.loads(written.manifest.read_text())
    with cula_core.use("asm"):
        assert manifest["fingerprint"] == cula_core.fingerprint("sm_100a")
    assert (manifest["version"], manifest["build"], manifest["target"]) == (
        1,
        str(current_build()),
        "sm_100a",
    )
    assert {(each["op"], each["backend"]) for each in manifest["decisions"]} == {
        ("ex2", "asm"),
        ("st_global", "asm"),
    }
    assert manifest["files"] == {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in written[:2]
    }


def test_a_failure_keeps_the_export_before_it(tmp_path):
    before = {path: path.read_bytes() for path in export(tmp_path)}
    with pytest.raises(UnsupportedError):
        export(tmp_path, backend="ex2=nvvm")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("name", ["", "2x", "../up", "a b", "x(){}", "é", "x" * 129])
def test_a_name_that_is_not_c(name, tmp_path):
    with pytest.raises(ArgumentError, match="cannot begin C symbols"):
        export(tmp_path, name)


def test_something_in_the_way(tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "power.h").mkdir()
    with pytest.raises(ArgumentError, match="Cannot write in"):
        export(tmp_path / "file")
    with pytest.raises(ArgumentError, match="it is a directory"):
        export(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "power.h"]


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="reads x86-64 code")
def test_the_host_code_needs_no_extension_of_this_cpu(tmp_path):
    listing = subprocess.check_output(
        ["objdump", "-d", "--no-show-raw-insn", export(tmp_path).object], text=True
    )
    called = "".join(function for function in listing.split("\n\n") if re.match(r"\w+ <power_", function))
    assert "%xmm" in called
    assert not re.search(r":\s+v\w+ ", called)
