import re
import sys

import pytest

from cula_core.binary import remarks
from cula_core.binary.artifact import compile
from cula_core.dsl.build import current_build
from cula_core.jobs.compare.measure import measure
from cula_core.jobs.compare.measurement import Job
from cula_core.jobs.subject.load import find
from tests.jobs.compare.support import TARGETS, line_of, needs_remarks


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def measured(name, policy="", arch="sm_100a"):
    result = measure(Job(f"{TARGETS}:{name}", arch=arch, policy=policy))
    assert result.error is None
    return result


def test_spills_are_told_from_a_local_array():
    spilling, indexing = measured("spilling"), measured("indexing")
    (spills,), (array,) = spilling.kernels, indexing.kernels
    assert spills["registers"] == 64
    assert spills["stack"] > 0
    assert min(spills["spill_stores"], spills["spill_loads"]) > 0
    assert array["stack"] >= 256
    assert array["spill_stores"] == array["spill_loads"] == 0
    assert any(opcode.startswith("STL") for opcode in indexing.sass_opcodes)
    if current_build().before(remarks.FIRST_RELEASE):
        assert spilling.remarks is None
        return
    (remark,) = spilling.remarks
    assert "register spills" in remark["message"]
    assert remark["file"] == str(TARGETS)
    assert line_of("def _spilling") < remark["line"] < line_of("def _indexing")
    assert "live" in remark["source"]
    assert not remarks.is_hazard(remark)
    assert ["local memory" in remark["message"] for remark in indexing.remarks] == [True]


@pytest.mark.skipif(current_build().before("4.9"), reason="older builds do not quote ptxas")
def test_spill_bytes_are_those_of_ptxas(capsys):
    compile(*find(f"{TARGETS}:spilling").load()(), arch="sm_100a", options=remarks.OPTIONS)
    said = re.search(r"(\d+) bytes spill stores, (\d+) bytes spill loads", capsys.readouterr().err)
    (kernel,) = measured("spilling").kernels
    assert (kernel["spill_stores"], kernel["spill_loads"]) == (int(said[1]), int(said[2]))


@needs_remarks
def test_an_error_of_the_checker_is_a_remark_and_costs_no_figure():
    result = measured("overrun", "primitives")
    assert result.served["mbarrier_arrive"] == {"primitives": 1}
    (error,) = (remark for remark in result.remarks if remark["severity"] == "error")
    assert error["line"] == line_of("mbarrier_arrive")
    assert remarks.is_hazard(error)
    assert all(remark["code"].startswith("nvvm-diag:C") for remark in result.remarks)
    assert result.synchronisation == {"mbarrier.arrive": 1, "mbarrier.init": 1}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_120a"])
def test_static_shared_memory_leaves_out_the_drivers_block(arch):
    assert measured("static", arch=arch).kernels[0]["shared"] == 96


def test_each_kernel_has_its_own_dynamic_shared_memory():
    assert [kernel["shared"] for kernel in measured("two_kernels").kernels] == [800, 0]


def test_shared_memory_sized_at_run_time_is_unknown():
    assert measured("sized_at_run_time").kernels[0]["shared"] is None
