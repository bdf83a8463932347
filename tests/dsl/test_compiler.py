import pytest

from cula_core import inline_ptx
from cula_core.errors import CompileError
from tests.support import build, python

FORKING = """
import os, signal, threading, time
from tests.support import build

tracing = threading.Event()
thread = threading.Thread(target=build, args=[lambda *_: (tracing.set(), time.sleep(0.5))])
thread.start()
tracing.wait()
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(0 if build(lambda *_: None).kernels else 1)
print(os.waitpid(child, 0)[1], len(build(lambda *_: None).kernels))
"""


def test_an_error_has_each_of_ptxas_causes_whole():
    names = [f"misspelt_instruction_{letter * 30}" for letter in "abcdefgh"]
    with pytest.raises(CompileError) as error:
        build(lambda pointer, word: [inline_ptx(f"{name}.u32 $0;", word) for name in names])
    assert all(f"known instruction: '{name}'" in str(error.value) for name in names)
    assert "llvm" not in str(error.value)


def test_a_fork_during_a_compile_leaves_both_processes_able_to_compile():
    done = python(FORKING)
    assert done.stdout.split() == ["0", "1"], done.stderr
