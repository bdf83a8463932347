"""A migration changes no value: random wrappers run before and after. `--programs N` runs more of them."""

import warnings

import cutlass
import pytest
from cutlass import Float32, Float64, Int32, Int64, cute

import cula_core
from cula_core import compat
from cula_core.dsl import raw
from cula_core.source.lint.search import find
from tests.source.migrate.sources import converted
from tests.source.migrate.wrappers import HEADER, Wrapper

pytestmark = [pytest.mark.gpu, pytest.mark.simulated("sm_90a")]

BATCH, LANES = 20, 32


def pytest_generate_tests(metafunc):
    if "first" in metafunc.fixturenames:
        metafunc.parametrize("first", range(0, metafunc.config.getoption("--programs"), BATCH))


def bits(result):
    value = cutlass.as_numeric(result)
    return compat.bitcast(Float64(value), Int64) if isinstance(value, cutlass.Float) else Int64(value)


def run(source, seeds):
    """For each wrapper, the class of what its caller computes, and its bits in each lane."""
    import torch

    module, classes = {}, {}
    exec(source, module)

    def body(address):
        lane = cute.arch.thread_idx()[0]
        table = cute.make_tensor(raw.cute_pointer(address, "global", Int64, 8), len(seeds) * LANES)
        for row, seed in enumerate(seeds):
            result = module[f"call{seed}"](Int32(lane - 16) * 37, Float32(lane - 16) * 0.7)
            classes[seed] = type(cutlass.as_numeric(result)).__name__
            table[row * LANES + lane] = bits(result)

    @cute.kernel
    def kernel(address: Int64):
        body(address)

    @cute.jit
    def launch(address: Int64):
        kernel(address).launch(grid=(1, 1, 1), block=(LANES, 1, 1))

    table = torch.zeros(len(seeds), LANES, dtype=torch.int64, device="cuda")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # CuTeDSL's, of constants that wrap around
        cula_core.compile(launch, Int64(0))(Int64(table.data_ptr()))
    return {seed: (classes[seed], row) for seed, row in zip(seeds, table.tolist(), strict=True)}


def differences(seeds, migrate):
    wrappers = {seed: Wrapper(seed).source for seed in seeds}
    source = "\n\n".join([HEADER, *wrappers.values()])
    before, after = run(source, seeds), run(migrate(source), seeds)
    return [
        f"{wrappers[seed]}\n{migrate(HEADER + wrappers[seed])}\n{before[seed]}\n{after[seed]}"
        for seed in seeds
        if before[seed] != after[seed]
    ]


def migrated(source):
    result = converted(source).source
    assert find(result) == []
    return result


def test_random_wrappers_give_the_same_values(first):
    found = differences(range(first, first + BATCH), migrated)
    assert not found, found[0]


def test_they_notice_a_number_that_turns_static():
    def careless(source):
        return migrated(source).replace(".ir_value()", "")

    assert differences(range(2 * BATCH), careless)
