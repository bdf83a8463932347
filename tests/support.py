"""Small kernels and child processes for tests."""

import os
import subprocess
import sys

import cutlass
from cutlass import cute

import cula_core
from cula_core.dsl import raw


def kernel_around(body):
    """`(jit_function, *arguments)` of a kernel that runs `body(pointer, word)`, with a Float32 pointer."""

    @cute.kernel
    def kernel(pointer: cute.Pointer, word: cutlass.Int32):
        body(pointer, word)

    @cute.jit
    def launch(pointer: cute.Pointer, word: cutlass.Int32):
        kernel(pointer, word).launch(grid=(1, 1, 1), block=(128, 1, 1))

    pointer = cute.runtime.make_ptr(cutlass.Float32, 0, raw.address_space("global"), assumed_align=16)
    return launch, pointer, cutlass.Int32(0)


def build(body, arch="sm_90a", **settings):
    return cula_core.compile(*kernel_around(body), arch=arch, **settings)


def served(artifact):
    """The (op, backend) pairs that a compile used."""
    return {(decision.op, decision.backend) for decision in artifact.decisions}


def python(code, **variables):
    """Run `code` in a fresh interpreter."""
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
