"""Random programs under each backend, against their Python reference. `--programs N` runs more of them."""

from functools import cache

import cutlass
import pytest
from cutlass import Boolean, Int32, Int64, cute

import cula_core
from cula_core.dispatch.scope import current_registry
from cula_core.dsl import raw, template
from cula_core.pytest_plugin.acceptance import why_idle
from tests.programs.program import CELLS, REGISTERS, Program, Reference, trace
from tests.programs.steps import LANES

pytestmark = [pytest.mark.gpu, pytest.mark.simulated("sm_90a", may_skip="reaches the same bindings publicly")]

# Programs to a kernel. Each has its own table in memory: a row of 64-bit slots for each lane.
BATCH = 10
GLOBAL, SHARED, CONTROL = range(len(REGISTERS), len(REGISTERS) + 6, 2)
ROW = CONTROL + 2


def pytest_generate_tests(metafunc):
    if "first" in metafunc.fixturenames:
        metafunc.parametrize("first", range(0, metafunc.config.getoption("--programs"), BATCH))


def cells(address, dtype, count=1, space="global"):
    return cute.make_tensor(
        raw.cute_pointer(address, space, dtype, dtype.width // 8), cute.make_layout(count)
    )


def run_one(program, row, shared):
    def slot(register):
        dtype = REGISTERS[register]
        return cells(row + 8 * register, Int32 if dtype is Boolean else dtype)

    def load(register):
        value = slot(register)[0]
        return value != 0 if REGISTERS[register] is Boolean else raw.reinterpret(value, REGISTERS[register])

    copies = [cells(row + 8 * SHARED, Int32, CELLS), cells(shared, Int32, CELLS, "shared")]
    if "shared" in program.spaces:
        copies[1].store(copies[0].load())
    addresses = {"global": row + 8 * GLOBAL, "shared": shared}
    control = cells(row + 8 * CONTROL, Int32)[0]
    state = trace(program.body, program.used, control, addresses, tuple(map(load, program.used)))
    for register, value in zip(program.used, state, strict=True):
        slot(register)[0] = Int32(value) if type(value) is Boolean else value
    if "shared" in program.spaces:
        copies[0].store(copies[1].load())


def launcher(programs):
    @cute.kernel
    def kernel(tables: Int64):
        lane = cute.arch.thread_idx()[0]
        shared = Int32(cute.arch.alloc_smem(Int32, 32 * CELLS, 16).toint()) + 4 * CELLS * lane
        for index in cutlass.range_constexpr(len(programs)):
            run_one(programs[index], tables + 8 * ROW * (32 * index + lane), shared)
            cute.arch.sync_warp()

    @cute.jit
    def launch(tables: Int64):
        kernel(tables).launch(grid=(1, 1, 1), block=(32, 1, 1))

    return launch


def words(state, controls):
    """The table of a program or of its reference, as 32-bit words. None is a word that may hold anything."""

    def pair(bits):
        return (None, None) if bits is None else (bits & 0xFFFFFFFF, bits >> 32)

    return [
        [
            *(word for lanes in state.registers for word in pair(lanes[lane])),
            *state.cells["global"][lane],
            *state.cells["shared"][lane],
            *(controls[lane], 0, 0, 0),
        ]
        for lane in LANES
    ]


@cache
def batch(first):
    programs = [Program(seed) for seed in range(first, first + BATCH)]
    return programs, [words(Reference(program), program.controls) for program in programs]


def faults(first, backend):
    """Run a batch. Returns each wrong program with its first wrong word, and the backends that served."""
    import torch

    programs, expected = batch(first)
    tables = (
        torch.tensor([words(program, program.controls) for program in programs]).to(torch.int32).to("cuda")
    )
    address = Int64(tables.data_ptr())
    artifact = cula_core.compile(launcher(programs), address, backend=backend)
    artifact(address)
    found = []
    for program, table, rows in zip(programs, (tables.long() & 0xFFFFFFFF).tolist(), expected, strict=True):
        wrong = (
            f"{program}\nlane {lane}, slot {i // 2}: {got:#x} for {want:#x}"
            for lane in LANES
            for i, (got, want) in enumerate(zip(table[lane], rows[lane], strict=True))
            if want not in (got, None)
        )
        found += filter(None, [next(wrong, None)])
    return found, {decision.backend for decision in artifact.decisions}


@pytest.mark.parametrize("backend", current_registry().backends)
def test_programs_compute_what_python_does(first, backend):
    if reason := why_idle(backend, ["sm_90a"]):
        pytest.skip(reason)
    found, served = faults(first, backend)
    assert not found, "\n\n".join(found)
    assert backend in served


def test_they_notice_a_result_that_shares_a_register_with_an_input(monkeypatch):
    monkeypatch.setattr(template, "instruction_count", lambda text: 1)
    assert any(faults(first, "asm")[0] for first in range(0, 4 * BATCH, BATCH))


def test_nearly_every_word_is_known_and_many_change():
    programs, expected = batch(0)
    before = [word for program in programs for row in words(program, program.controls) for word in row]
    after = [word for rows in expected for row in rows for word in row]
    changed = sum(new not in (old, None) for old, new in zip(before, after, strict=True))
    assert changed > 5 * after.count(None)
    assert changed > 3 * 32 * BATCH
