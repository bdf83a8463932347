"""`compile`: `cute.compile` with a target, a policy and everything there is to inspect."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cula_core.binary import cubin as cubins
from cula_core.dispatch.decision import Decision
from cula_core.dispatch.scope import record, use
from cula_core.dsl.compiler import compile_to_binary
from cula_core.dsl.target import has_gpu, target
from cula_core.errors import UnsupportedError


@dataclass(frozen=True, eq=False)
class Artifact:
    """A compiled function. `function` is CuTeDSL's own object, and calling the artifact calls that."""

    arch: str
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    decisions: tuple[Decision, ...] = field(repr=False)
    function: Any = field(repr=False)

    @cached_property
    def kernels(self) -> tuple[cubins.Kernel, ...]:
        """The kernels that the function launches."""
        return cubins.kernels(self.cubin)

    @property
    def registers(self) -> int:
        """Registers per thread, of the kernel that uses the most."""
        return max(kernel.registers for kernel in self.kernels)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not has_gpu():
            raise UnsupportedError("Cannot launch: there is no CUDA device. `.ptx` and `.cubin` need none.")
        return self.function(*args, **kwargs)


def compile(
    fn: Any, *args: Any, arch: str | None = None, backend: str | None = None, options: str = ""
) -> Artifact:
    """Compile the `@cute.jit` function `fn` for `args`. Needs no GPU, and is safe to call from threads.

    `backend` is a policy, as for `use`. `options` go to `cute.compile`, after any that `fn` carries as its
    `compile_options`.
    """
    arch, options = target(arch), f"{getattr(fn, 'compile_options', '')} {options}".strip()
    with use(backend or ""), record() as decisions:
        function, ptx, cubin = compile_to_binary(fn, args, arch, options)
    return Artifact(arch, ptx, cubin, tuple(decisions), function)
