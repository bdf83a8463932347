import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from cula_core.binary.child import Child, CrashError, Fork
from cula_core.errors import CulaError

either = pytest.mark.parametrize("kind", [Child, Fork])


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def soon(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def counting_then_dying():
    yield from (1, 2)
    os._exit(7)


def dying_with_a_fork_behind():
    if not os.fork():
        time.sleep(5)
    os._exit(3)


@either
def test_a_child_that_hangs_is_stopped_and_replaced(kind, monkeypatch):
    with closing(kind()) as child:
        with monkeypatch.context() as patch:
            patch.setattr("cula_core.binary.child.TIME_LIMIT", 0.1)
            with pytest.raises(CrashError, match=r"limit of 0\.1 s"):
                child.call(time.sleep, 600)
        assert child.call(abs, -3) == 3


@either
def test_an_exception_or_an_exit_costs_only_its_call(kind):
    with closing(kind()) as child:
        pid = child.call(os.getpid)
        with pytest.raises(CulaError, match="ValueError"):
            child.call(int, "x")
        with pytest.raises(CulaError, match="SystemExit: 0"):
            child.call(sys.exit, 0)
        assert child.call(os.getpid) == pid != os.getpid()
    assert not alive(pid)


def test_a_stream_delivers_what_came_before_a_death():
    items = []
    with closing(Fork()) as child, pytest.raises(CrashError, match="exit status 7"):
        items.extend(child.stream(counting_then_dying))
    assert items == [1, 2]


def test_an_abandoned_stream_does_not_answer_the_next_call():
    with closing(Fork()) as child:
        assert next(child.stream(counting_then_dying)) == 1
        assert child.call(abs, -3) == 3


def test_a_death_is_seen_while_another_process_holds_the_channel():
    with closing(Fork(limit=4)) as child, pytest.raises(CrashError, match="exit status 3"):
        child.call(dying_with_a_fork_behind)


def test_temporary_files_go_with_the_child():
    with closing(Child()) as child:
        directory = Path(child.call(tempfile.mkdtemp))
        assert directory.is_dir()
    assert not directory.exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_children_end_with_their_command(tmp_path, number):
    """The target starts a program that ignores SIGTERM. Only a command that is killed outright leaves that."""
    (tmp_path / "slow.py").write_text(
        "import os, pathlib, subprocess, time\n"
        "def example():\n"
        "    helper = subprocess.Popen(['sh', '-c', 'trap \"\" TERM; exec sleep 20'])\n"
        "    pathlib.Path('draft').write_text(f'{os.getpid()} {helper.pid}')\n"
        "    os.rename('draft', 'pids')\n"
        "    time.sleep(120)\n"
    )
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-m", "cula_core.cli", "compare", "slow.py:example"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        soon((tmp_path / "pids").exists)
        worker, helper = map(int, (tmp_path / "pids").read_text().split())
        process.send_signal(number)
        status = process.wait(30)
    soon(lambda: not alive(worker), 5)
    if number == signal.SIGTERM:
        soon(lambda: not alive(helper), 5)
        assert (status, list(scratch.iterdir())) == (143, [])
    else:
        os.kill(helper, signal.SIGKILL)
