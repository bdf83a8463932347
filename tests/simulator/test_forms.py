"""The simulator has a translation for every sample form of every op. tests/ops judges the values."""

import subprocess

import pytest

import cula_core
from cula_core import ops
from cula_core.binary import probe, ptx
from cula_core.simulator import native
from cula_core.simulator.kernel import read_kernel
from cula_core.simulator.translate import to_c
from tests.simulator import support  # noqa: F401

REQUESTS = [op.request(sample) for op in ops.CATALOGUE for sample in op.samples]
ARCHS, BATCH = ("sm_100a", "sm_120a", "sm_90a"), 60


def home(request):
    return next(arch for arch in ARCHS if arch in request.op.form(request).targets)


@pytest.mark.parametrize("arch", ARCHS)
def test_every_form_becomes_valid_c(arch):
    """All but the forms of PTX 9, which only cu13 builds compile."""
    requests = [each for each in REQUESTS if home(each) == arch and each.op.form(each).isa < (9, 0)]
    sources = []
    for first in range(0, len(requests), BATCH):
        launcher = probe.launcher([probe.Probe(each, probe.once) for each in requests[first : first + BATCH]])
        module = ptx.read(cula_core.compile(*launcher, arch=arch, backend="asm").ptx)
        sources += [to_c(read_kernel(module, name)) for name in module.entries]
    assert len(sources) == len(requests) > 0
    renamed = (
        f"#define kernel kernel{at}\n#define prepare prepare{at}\n{each}" for at, each in enumerate(sources)
    )
    command = [native.compiler(), "-fsyntax-only", "-w", f"-I{native.RUNTIME}", "-xc", "-"]
    done = subprocess.run(command, input="\n".join(renamed), text=True, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr[:2000]
