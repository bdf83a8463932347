import pytest

import cula_core
from cula_core.binary import dropped, probe, ptx, sass
from cula_core.dispatch.scope import current_registry


@pytest.mark.parametrize("name", [name for name in dropped.BECOMES if name != "setmaxnreg"])
def test_an_instruction_that_is_kept_is_recognised(name):
    """The kernel of a probe has no register bound, so the tests of `cula check` cover setmaxnreg."""
    requests = (op.request(sample) for op in current_registry().ops.values() for sample in op.samples)
    forms = ((request, request.op.form(request)) for request in requests)
    request = next(
        request
        for request, form in forms
        if "sm_100a" in form.targets and f"{form.instruction}.".startswith(f"{name}.")
    )
    artifact = cula_core.compile(*probe.launcher([probe.Probe(request, probe.once)]), arch="sm_100a")
    asked = ptx.opcodes(ptx.statements(artifact.ptx))
    assert dropped.find(asked, sass.opcodes(sass.disassemble(artifact.cubin))) == {}
    assert dropped.find(asked, ["EXIT"]) == {name: 1}
