"""Entries on disk: whole or missing, whatever happens to their writers."""

import signal
import time

import pytest

from cula_core.binary.store import Entry
from tests.support import python

PAYLOAD = b"\x7fELF\n" + bytes(range(256))


@pytest.fixture
def entry(tmp_path):
    return Entry(tmp_path / "new" / "cache", "key")


def test_an_entry_reads_back_and_has_a_version(entry):
    assert entry.read() is None
    entry.write(PAYLOAD)
    assert entry.read() == PAYLOAD
    assert entry.path.read_bytes().startswith(b'{"version": 1, ')
    assert list(entry.directory.iterdir()) == [entry.path]


def test_an_entry_that_release_0_1_wrote_reads_back(entry):
    entry.directory.mkdir(parents=True)
    (entry.directory / "key.kernel").write_bytes(
        b'{"version": 1, "sha256": "18a0fae4a52a090d661f100c5d91ad771b6d2689f960a412a4da83b0faf22370"}\ncode\n'
    )
    assert entry.read() == b"code\n"


def test_no_truncation_and_no_changed_byte_passes(entry):
    entry.write(PAYLOAD)
    whole = entry.path.read_bytes()
    for i in range(len(whole)):
        for spoilt in (whole[:i], whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]):
            entry.path.write_bytes(spoilt)
            assert entry.read() is None


def test_an_entry_under_another_name_is_missing(entry):
    other = Entry(entry.directory, "other")
    entry.write(PAYLOAD)
    entry.path.rename(other.path)
    assert other.read() is None


def test_a_writer_killed_midway_leaves_no_entry_and_no_lock(entry):
    """A limit on the size of files has the kernel kill the writer in the middle of its write."""
    killed = python(f"""
import pathlib, resource, signal
from cula_core.binary.store import Entry
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
entry = Entry(pathlib.Path({str(entry.directory)!r}), "key")
with entry.turn():
    entry.write(bytes(1 << 20))
""")
    assert killed.returncode == -signal.SIGXFSZ
    assert [each.stat().st_size for each in entry.directory.glob("*.part")] == [4096]
    assert entry.read() is None
    with entry.turn(patience=0):
        assert not list(entry.directory.glob("*.part")), "only the holder of the lock sweeps"
        entry.write(PAYLOAD)
    assert entry.read() == PAYLOAD


def test_a_holder_that_hangs_only_delays_the_others(entry):
    with entry.turn():
        start = time.monotonic()
        with entry.turn(patience=0.2):
            entry.write(PAYLOAD)
        assert time.monotonic() - start >= 0.2
    assert entry.read() == PAYLOAD
