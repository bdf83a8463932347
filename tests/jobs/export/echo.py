"""Exports a function that hands every value it reads to a kernel, and calls it from C with CUDA left out."""

import subprocess

import cutlass
from cutlass import Int64, cute

CUDA = r"""
#include <stdint.h>
#include <stdio.h>
extern int values;
int _cudaLaunchKernelEx(void **configuration, void *kernel, int64_t **arguments) {
  printf("%lld", (long long)configuration[4]); /* the stream */
  for (int i = 0; i < values; i++) printf(" %lld", (long long)*arguments[i]);
  return 0;
}
int _cudaGetDeviceCount(int *count) { *count = 2; return 0; }
int _cudaDeviceGetAttribute(int *value) { *value = 1 << 16; return 0; }
int _cuKernelGetAttribute(int *value) { *value = 0; return 0; }
int _cudaGetDevice(int *device) { *device = 0; return 0; }
""" + "".join(
    f"int _cuda{name}(void) {{ return 0; }}\n"
    for name in (
        *("LibraryLoadData", "LibraryGetKernel", "LibraryUnload"),
        *("FuncSetAttribute", "KernelSetAttributeForDevice"),
    )
)
PROGRAM = """
#include "echo.h"
#include "echo.h"
int values = {count};
int main(void) {{
  echo_Kernel_Module_t module;
  {declarations}
  return echo_Kernel_Module_Load(&module)
      || cute_dsl_echo_wrapper(&module, {arguments}, (struct CUstream_st *)77)
      || echo_Kernel_Module_Unload(&module);
}}
"""


def read(argument):
    """Every run-time value in `argument`, as Int64. Floats are multiplied by 4."""
    if isinstance(argument, (list, tuple)):
        return [value for each in argument for value in read(each)]
    if isinstance(argument, cute.Tensor):
        # `.shape` cuts 64-bit extents to 32.
        shape = [cute.size(argument, [axis]) for axis in range(cute.rank(argument))]
        dynamic = [size for size in (*shape, *argument.stride) if not isinstance(size, int)]
        return read([argument.iterator, *dynamic])
    if isinstance(argument, cute.Pointer):
        return [Int64(argument.toint())]
    if isinstance(argument, cutlass.Float):
        return [Int64(cutlass.Float32(argument) * 4)]
    return [] if argument is None else [Int64(argument)]


def keep(values):
    for value in values:
        cute.printf("%lld", value)


@cute.kernel
def kernel(values):
    keep(values)


@cute.jit
def echo(first, default, stream):
    """`default` is a C keyword."""
    kernel(tuple(read([first, default]))).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)


def call(directory, declarations, arguments, count):
    """The `count` values that reach the kernel when C passes `arguments`."""
    (directory / "cuda.c").write_text(CUDA)
    (directory / "main.c").write_text(
        PROGRAM.format(count=count, declarations=declarations, arguments=arguments)
    )
    strict = ["-Wall", "-Wextra", "-Werror"]
    for command in (
        ["gcc", "-std=c99", "-pedantic", *strict, "-c", "main.c"],
        ["g++", "-x", "c++", *strict, "-fsyntax-only", "echo.h"],
        ["gcc", "main.o", "cuda.c", "echo.o", "-o", "main"],
        ["./main"],
    ):
        done = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
    stream, *values = map(int, done.stdout.split())
    assert stream == 77
    return values
