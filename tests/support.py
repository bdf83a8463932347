"""Small kernels and child processes for tests."""

import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import cutlass
from cutlass import cute

import cula_core
from cula_core.binary.ptx import kernel_bodies
from cula_core.dispatch import fingerprint, resolver
from cula_core.dispatch.scope import current_registry
from cula_core.dsl import build as loaded
from cula_core.dsl import mlir, raw
from cula_core.plugin import registered
from cula_core.testing.evaluate import Machine


def kernel_around(body, threads=128):
    """`(jit_function, *arguments)` of a kernel that runs `body(pointer, word)`, with a Float32 pointer."""

    @cute.kernel
    def kernel(pointer: cute.Pointer, word: cutlass.Int32):
        body(pointer, word)

    @cute.jit
    def launch(pointer: cute.Pointer, word: cutlass.Int32):
        kernel(pointer, word).launch(grid=(1, 1, 1), block=(threads, 1, 1))

    pointer = cute.runtime.make_ptr(cutlass.Float32, 0, raw.address_space("global"), assumed_align=16)
    return launch, pointer, cutlass.Int32(0)


def build(body, arch="sm_90a", **settings):
    return cula_core.compile(*kernel_around(body), arch=arch, **settings)


def served(artifact):
    """The (op, backend) pairs that a compile used."""
    return {(decision.op, decision.backend) for decision in artifact.decisions}


def inputs_of(instruction, body, value=0, arch="sm_100a"):
    """What each such instruction gets in the PTX of `body(x)`, where the runtime `x` is `value`."""

    @cute.kernel
    def kernel(x: cutlass.Int32):
        body(x)

    @cute.jit
    def host(x: cutlass.Int32):
        kernel(x).launch(grid=(1, 1, 1), block=(32, 1, 1))

    machine = Machine([value])
    machine.run(*kernel_bodies(cula_core.compile(host, cutlass.Int32(0), arch=arch).ptx).values())
    return [event.inputs for event in machine.events if instruction in event.opcode]


def emulator_available():
    """A context in which the emulator is a backend, whether or not it is installed."""
    from cula_emulate import backend

    return nullcontext() if backend.name in current_registry().backends else registered(backend)


@contextmanager
def posing_as(version):
    """A context in which this CuTeDSL has another version number, and has not been used yet."""

    def forget():
        for remembering in (
            loaded.identify,
            loaded._admit,
            loaded.warn_once,
            mlir._load,
            resolver.resolve,
            fingerprint._fingerprint,
        ):
            remembering.cache_clear()

    with patch.object(cutlass, "__version__", version):
        forget()
        try:
            yield
        finally:
            forget()


def python(code, **variables):
    """Run `code` in a fresh interpreter."""
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
