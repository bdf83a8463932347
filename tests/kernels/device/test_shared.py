import pytest

import cula_core
from cula_kernels.device.shared import Array, Struct, shared_capacity
from tests.support import build


def test_fields_lie_end_to_end():
    layout = Struct(tile=100, barriers=Array(3, Struct(full=8, empty=8)), table=Array(2, Array(4, 4)))
    fields = layout.at(1000)
    assert (fields.tile, fields.barriers[2].empty, fields.table[1][3]) == (1000, 1140, 1176)
    assert layout.size == 180


@pytest.mark.parametrize(("arch", "kib"), [("sm_80", 163), ("sm_89", 99), ("sm_90a", 227), ("sm_120a", 99)])
def test_the_capacity_is_that_of_the_compile_in_progress(arch, kib):
    seen = []
    build(lambda *_: seen.append((cula_core.current_arch(), shared_capacity())), arch=arch)
    assert seen == [(arch, kib << 10)]
