import inspect
import re

import pytest

import cula_core
from cula_core import ops
from cula_core.binary import probe
from cula_core.dispatch.scope import current_registry
from tests.support import build

CALL_SITE = inspect.getsourcelines(probe.call)[1] + 2


def line_of(ptx, start):
    """The file and line that the PTX gives for the first instruction that begins with `start`."""
    before = re.split(rf"[\s{{;]{re.escape(start)}", ptx, maxsplit=1)[0]
    assert before != ptx
    number, line = re.findall(r"\.loc\s+(\d+) (\d+)", before)[-1]
    return re.search(rf'\.file\s+{number} "(.*?)"', ptx)[1], int(line)


@pytest.mark.parametrize("name", ["tcgen05_ld", "tcgen05_st", "mma_sync", "shfl", "atom", "cvt_tf32", "ex2"])
def test_an_instruction_belongs_to_the_line_that_called_the_op(name):
    op = current_registry().op(name)
    request = op.request(op.samples[0])
    decision = cula_core.explain(name, arch="sm_100a")
    for backend in (each.backend for each in decision.candidates if each.accepted):
        artifact = cula_core.compile(
            *probe.launcher([probe.Probe(request, probe.once)]),
            arch="sm_100a",
            backend=f"{name}={backend}",
            options="--generate-line-info",
        )
        assert artifact.decisions[0].backend == backend
        start = re.match(r"(tcgen05\.)?\w+\.", decision.instruction)[0]
        assert line_of(artifact.ptx, start) == (probe.__file__, CALL_SITE), backend


def test_inline_ptx_and_stores_belong_to_their_lines():
    def body(pointer, word):
        cula_core.inline_ptx("nanosleep.u32 $0;", word)
        ops.st_global(pointer, (word,) * 4)

    first = body.__code__.co_firstlineno
    ptx = build(body, backend="asm", options="--generate-line-info").ptx
    assert [line_of(ptx, "nanosleep")[1], line_of(ptx, "st.global")[1]] == [first + 1, first + 2]
