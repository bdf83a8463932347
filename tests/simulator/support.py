"""Small kernels on the simulator. Importing this skips a test module where the simulator cannot run."""

# ruff: noqa: E402

import re
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from cutlass import Int32, Int64, cute

import cula_core
from cula_core import ops
from cula_core.binary import ptx
from cula_core.simulator import SimulationError, binaries, native

try:
    native.compiler()
except SimulationError as error:
    pytest.skip(str(error), allow_module_level=True)

WORDS = 4096


def run(body, arch="sm_90a", *, threads=64, blocks=1, cluster=1, shared=16 << 10, backend="asm", **settings):
    """What `body(thread, shared, data)` returns in each thread. `data` is the address of the words 0, 1, 2, ..."""
    launch = {"threads": threads, "blocks": blocks, "cluster": cluster, "shared": shared, "backend": backend}
    return compiled(body, arch, **launch)(**settings)


def compiled(
    body, arch="sm_90a", *, threads=64, blocks=1, cluster=1, shared=16 << 10, backend="asm", **options
):
    """`run` as a function of `simulate`'s settings, which compiles only once. `options` are the launch's."""

    @cute.kernel
    def kernel(data: Int64, out: Int64):
        thread = cute.arch.thread_idx()[0]
        result = body(thread, Int32(cute.arch.get_dyn_smem(Int32, 1024).toint()), data)
        ops.st_global(out + 4 * (thread + threads * cute.arch.block_idx()[0]), result)

    options |= {"cluster": (cluster, 1, 1)} if cluster > 1 else {}

    @cute.jit
    def launch(data: Int64, out: Int64):
        kernel(data, out).launch(grid=(blocks, 1, 1), block=(threads, 1, 1), smem=shared, **options)

    function = cache(lambda: cula_core.compile(launch, Int64(0), Int64(0), backend=backend))

    def rerun(**settings):
        with cula_core.simulate(arch, **settings):
            data = torch.arange(WORDS, dtype=torch.int32, device="cuda")
            out = torch.zeros(blocks * threads, dtype=torch.int32, device="cuda")
            function()(data.data_ptr(), out.data_ptr())
            return out.tolist()

    return rerun


@contextmanager
def without(opcode):
    """In this block kernels lack the instructions that start with `opcode`."""

    def altered(address):
        text = original(address)
        lines = text.split("\n")
        for each in ptx.statements(text):
            if each.kind == "instruction" and each.opcode.startswith(opcode):
                pattern = rf"(@!?%?\w+\s+)?{re.escape(each.opcode)}[^;]*;"
                lines[each.line - 1] = re.sub(pattern, "", lines[each.line - 1])
        return "\n".join(lines)

    original = binaries.ptx_at
    with patch.object(binaries, "ptx_at", altered):
        yield
