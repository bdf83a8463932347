import pytest

from cula_core import ops
from cula_core.testing import conform


@pytest.mark.parametrize("family", sorted({op.family for op in ops.CATALOGUE}))
def test_every_backend_passes_or_refuses_every_form(family):
    results = list(conform(ops=[op.name for op in ops.CATALOGUE if op.family == family], coverage="forms"))
    assert [str(result) for result in results if result.status == "failed"] == []
    others = [result for result in results if result.backend == "asm" and result.status != "passed"]
    assert [str(result) for result in others if "PTX 9" not in result.reason] == []
