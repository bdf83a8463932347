"""Read one compile of a target's: the figures of its kernels, their launches, and its host code."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from cula_core.binary import cubin, host, launches, ptx, sass
from cula_core.jobs.compare.measurement import KernelFigures
from cula_core.jobs.subject import arguments
from cula_core.jobs.subject.arguments import Argument
from cula_core.jobs.subject.capture import Compile
from cula_core.jobs.subject.memory import Memory


class Kernel(NamedTuple):
    figures: KernelFigures
    code: bytes
    sass: str
    ptx_opcodes: Counter[str]


class Compiled:
    """`calls` holds the arguments of each call of the function."""

    def __init__(self, compile: Compile, calls: Sequence[list[Argument]]) -> None:
        self.compile, self.artifact, self._calls = compile, compile.artifact, calls
        self._host = str(self.artifact.function.ir_module)
        self.module = ptx.read(self.artifact.ptx)
        self.launches = launches.read(self._host, list(self.module.entries))

    @cached_property
    def kernels(self) -> list[Kernel]:
        """In launch order, which is the only one that all builds share."""
        return list(self._kernels()) if self.artifact.cubin else []

    @cached_property
    def host_digest(self) -> str:
        return host.digest(self._host, self.artifact.function.function_name, list(self.module.entries))

    def _kernels(self) -> Iterator[Kernel]:
        data, listings = (
            cubin.data(self.artifact.cubin),
            sass.by_kernel(sass.disassemble(self.artifact.cubin)),
        )
        by_name = {kernel.name: kernel for kernel in self.artifact.kernels}
        for name, dynamic in launches.dynamic_shared(self._host, list(self.module.entries)).items():
            kernel, listing = by_name[name], listings[name]
            stores, loads = sass.spills(listing)
            figures = KernelFigures(
                name=name,
                registers=kernel.registers,
                spill_stores=stores,
                spill_loads=loads,
                stack=kernel.stack,
                shared=None if dynamic is None else kernel.shared + dynamic,
                computed_shared=self._computed_shared(kernel) if dynamic is None else None,
                instructions=sass.opcodes(listing).total(),
                digest=hashlib.sha256(kernel.code + data).hexdigest(),
            )
            yield Kernel(figures, kernel.code, listing, ptx.opcodes(self.module.entries[name].body))

    def _computed_shared(self, kernel: cubin.Kernel) -> str:
        """How the host code computes a kernel's shared memory, and from what."""
        own = [each for each in self.launches if each.kernel == kernel.name]
        formula = " or ".join(dict.fromkeys(each.shared for each in own))
        used = {int(index) for index in re.findall(r"argument (\d+)", formula)}
        outer = all(each.function == self.artifact.function.function_name for each in own)
        if not (own and outer) or launches.UNREADABLE in formula:
            formula, used = f"host code {self.host_digest[:16]}", set()
        values = dict.fromkeys(
            ", ".join(self._values(call, used)) for call in self._calls or [self._examples]
        )
        return (
            f"{f'{kernel.shared} + ' if kernel.shared else ''}{formula} for {' and '.join(values) or 'any'}"
        )

    def _values(self, call: list[Argument], used: set[int]) -> list[str]:
        """What a call gives to those parameters of the host code, or to all if they cannot be told apart."""
        passed = [each.value for each in call if each.is_passed]
        name = self.artifact.function.function_name
        count = next(len(each.parameters) for each in host.items(self._host) if each.name == name)
        return [passed[index] for index in sorted(used)] if used and count == len(passed) else passed

    @property
    def _examples(self) -> list[Argument]:
        return arguments.describe(list(self.compile.signature.examples.values()), Memory(contents=False))
