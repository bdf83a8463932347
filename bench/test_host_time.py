"""The host's time for every public kernel function, against its targets. `host_time` has the method."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

from bench.host_time import FUNCTIONS, WAYS, host_us  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("default")]

REPEATED_US = 40
MULTIPLES = {"new size": 45 / 25, "compiled": 95 / 25, "with backward": 250 / 25, "on one thread": 250 / 25}
"""Hosts differ by half, so these are multiples of a repeated `chunk_kda`. That takes 25 us on a fast one."""
PREFILL_AT_A_NEW_SIZE = 50 / 25
CASES = [(name, way) for name in FUNCTIONS for way in WAYS if way in WAYS[:3] or name.startswith("chunk_")]


@pytest.mark.parametrize(("name", "way"), CASES)
def test_host_time(name, way):
    taken, unit = host_us(name, way), host_us("chunk_kda", "repeated")
    multiple = (
        PREFILL_AT_A_NEW_SIZE if name.endswith("_prefill") and way == "new size" else MULTIPLES.get(way)
    )
    target = REPEATED_US if multiple is None else multiple * unit
    print(f"{name}, {way}: {taken:.1f} us, against {target:.0f}")
    assert taken <= target
