"""A hazard fails the command and the test, however the program hides it, unless it is dismissed."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import cula_core
from cula_core.simulator import HazardError, dismiss

scripts = pytest.importorskip("tests.simulator.scripts")
launch = scripts.launch
SEARCHING = os.environ | {"PYTHONPATH": str(Path(scripts.__file__).parent)}

PRELUDE = """
import atexit, contextlib, multiprocessing, os, sys, threading
import pytest, torch
import cula_core
from cula_core.simulator import HazardError, dismiss
from scripts import launch

def caught():
    with contextlib.suppress(Exception):
        launch()

def dismissed():
    try:
        launch()
    except HazardError as error:
        dismiss(error)

def beside(worker):
    worker.start()
    worker.join()
"""


def test_a_block_raises_what_another_thread_met_but_not_what_its_own_caught():
    with cula_core.simulate(), suppress(HazardError):
        launch()
    with pytest.raises(HazardError, match="race"), cula_core.simulate(), ThreadPoolExecutor() as pool:
        pool.submit(launch)
    with cula_core.simulate(), ThreadPoolExecutor() as pool:
        dismiss(pool.submit(launch).exception())


def simulate(folder, script, *options):
    (folder / "program.py").write_text(PRELUDE + script)
    command = [sys.executable, "-m", "cula_core.cli", "simulate", "program.py", *options]
    return subprocess.run(command, cwd=folder, env=SEARCHING, capture_output=True, text=True, check=False)


HIDING = """
def in_a_block():
    with cula_core.simulate("sm_90a"), contextlib.suppress(Exception): launch()  # hidden
def in_a_thread(): launch()  # hidden
def in_a_fork(): launch()  # hidden
def in_a_new_process(): launch()  # hidden
def at_exit(): launch()  # hidden

if __name__ == "__main__":
    launch(racy=False)
    with contextlib.suppress(BaseException): launch()  # hidden
    dismissed()
    in_a_block()
    beside(threading.Thread(target=in_a_thread))
    beside(multiprocessing.get_context("fork").Process(target=in_a_fork))
    beside(multiprocessing.get_context("spawn").Process(target=in_a_new_process))
    atexit.register(os._exit, 0)
    atexit.register(at_exit)
    sys.exit(0)
"""


def test_the_command_reports_every_hidden_hazard(tmp_path):
    done = simulate(tmp_path, HIDING, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, len(report["launches"])) == (1, 1), done.stderr
    assert [each["kind"] for each in report["hazards"]] == ["race"]
    lines = (PRELUDE + HIDING).splitlines()
    named = sorted(map(int, re.findall(r"Called from .*program.py:(\d+)", report["error"])))
    assert named == [number for number, line in enumerate(lines, 1) if line.endswith("# hidden")]


def test_the_command_passes_a_dismissed_hazard(tmp_path):
    done = simulate(tmp_path, "dismissed()\nlaunch(racy=False)\nos._exit(0)")
    assert (done.returncode, done.stderr) == (0, "cula: 1 launch on a simulated sm_90a, and no hazard.\n")


def test_the_command_says_when_it_did_not_look_for_everything(tmp_path):
    done = simulate(tmp_path, "launch()", "--ignore", "race,uninitialised")
    assert done.returncode == 0
    assert done.stderr.endswith("and no hazard but for any that the settings ignore or waive.\n")


def test_the_command_reports_a_crash(tmp_path):
    done = simulate(tmp_path, "launch(racy=False)\nos.abort()")
    assert done.returncode == 1
    assert re.search(
        r'program.py", line \d+.*cula: program.py was ended by a signal: Abort', done.stderr, re.S
    )


USERS_TESTS = """
assert torch.cuda.get_device_capability() == (10, 0)

def test_passes_clean():
    launch(racy=False)

def test_fails_plainly():
    launch()

@pytest.mark.cula_simulate("sm_80", ignore="all")
def test_passes_with_its_own_settings():
    launch()

def test_fails_caught():
    caught()

def test_fails_in_a_thread():
    beside(threading.Thread(target=caught))

def test_fails_in_a_fork():
    beside(multiprocessing.get_context("fork").Process(target=caught))

def test_fails_before_a_skip():
    caught()
    pytest.skip("no reason")

def test_fails_expecting_anything():
    with pytest.raises(Exception):
        launch()

def test_passes_expecting_it():
    with pytest.raises(HazardError, match="race") as raised:
        launch()
    assert raised.value.hazards

def test_passes_dismissed():
    dismissed()

@pytest.mark.xfail(raises=HazardError)
def test_known():
    launch()
"""


def test_the_pytest_option(tmp_path):
    (tmp_path / "test_user.py").write_text(PRELUDE + USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-rf", "--cula-simulate=sm_100a"]
    done = subprocess.run(command, cwd=tmp_path, env=SEARCHING, capture_output=True, text=True, check=False)
    assert "6 failed, 4 passed, 1 xfailed" in done.stdout, done.stdout + done.stderr
    assert re.findall(r"FAILED \S+::(\w+)", done.stdout) == re.findall(r"test_fails\w+", USERS_TESTS)
    assert "race: nothing orders" in done.stdout
    assert "cula_core/simulator/" not in done.stdout
