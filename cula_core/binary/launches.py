"""Read the dynamic shared memory of each launch. Only the host code has it, as LLVM-dialect text."""

import re
from collections.abc import Sequence

_DEFINITION = re.compile(r"\s*(%\w+) = (.*)")
_STORE = re.compile(r"\s*llvm\.store (%\w+), (%\w+)")
_LAUNCH = re.compile(r"llvm\.call @_cudaLaunchKernelEx\(%\w+, (%\w+)")
# The field `dynamicSmemBytes` of a `cudaLaunchConfig_t`.
_FIELD = re.compile(r"llvm\.getelementptr %\w+\[0, 2\] .*struct<\(array<3 x i32>, array<3 x i32>, i64,")
_CONSTANT = re.compile(r"llvm\.mlir\.constant\((\d+) :")
_LOAD = re.compile(r"llvm\.load (%\w+)")


def dynamic_shared(host: str, kernels: Sequence[str]) -> dict[str, int | None]:
    """The most bytes that `host` launches each kernel with, in launch order. None is not a constant."""
    values: dict[str, str] = {}
    size: int | None = None
    sizes: dict[str, int | None] = {}
    for line in host.splitlines():
        if line.lstrip().startswith("llvm.func"):
            values.clear()
        elif (store := _STORE.match(line)) and _FIELD.match(values.get(store[2], "")):
            size = int(constant[1]) if (constant := _CONSTANT.match(values.get(store[1], ""))) else None
        elif launch := _LAUNCH.search(line):
            load = _LOAD.match(values.get(launch[1], ""))
            for kernel in kernels:
                if load and f"_{kernel} :" in values.get(load[1], ""):
                    most = sizes.get(kernel, 0)
                    sizes[kernel] = None if most is None or size is None else max(most, size)
            size = None
        elif definition := _DEFINITION.match(line):
            values[definition[1]] = definition[2]
    return sizes | {kernel: None for kernel in kernels if kernel not in sizes}
