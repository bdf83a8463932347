"""A throwaway kernel to trace into. A trace has no rollback, so this is how a route is tried."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from cula_core.dsl import mlir, trace

_KERNEL = """gpu.module @rehearsal {{ func.func @kernel(%count: index{parameters}) {{
  scf.for %i = %count to %count step %count {{ }} {attributes}
  return
}} }}"""


class Rehearsal:
    """What is traced goes into a loop's body. `arguments` are run-time scalars to trace with."""

    def __init__(self, dtypes: Sequence[Any], vectorized: bool) -> None:
        self._module = mlir.ir.Module.parse(
            _KERNEL.format(
                parameters="".join(f", %a{i}: {dtype.mlir_type}" for i, dtype in enumerate(dtypes)),
                attributes=f"{{{trace.VECTORIZE} = true}}" if vectorized else "",
            )
        )
        self.arguments = [dtype(self._function.arguments[1 + i]) for i, dtype in enumerate(dtypes)]

    @property
    def body(self) -> Any:
        """The loop's block, found anew each time: on 4.4, running a pass invalidates the handles."""
        return _last_block(self._function)

    @property
    def _function(self) -> Any:
        return _last_block(_last_block(self._module.body))

    def operations(self) -> list[str]:
        """The names of the operations in the loop's body."""
        return [each.operation.name for each in self.body.operations][:-1]

    def verify(self) -> None:
        """Raise unless each operation got operands and attributes of the kinds that it takes."""
        self._module.operation.verify()

    def impure_operations(self) -> list[str]:
        """What CuTeDSL's vectoriser rejects. MLIR hoists exactly the rest, since nothing depends on the index."""
        hoist = mlir.passmanager.PassManager.parse("builtin.module(loop-invariant-code-motion)")
        hoist.run(self._module.operation)
        return self.operations()


@contextmanager
def rehearsing(dtypes: Sequence[Any], vectorized: bool) -> Iterator[Rehearsal]:
    """Trace into a throwaway kernel that has one argument of each of `dtypes`."""
    with mlir.ir.Context.current if trace.tracing() else _own_context(), mlir.ir.Location.unknown():
        rehearsal = Rehearsal(dtypes, vectorized)
        with mlir.ir.InsertionPoint.at_block_terminator(rehearsal.body):
            yield rehearsal


@cache
def _own_context() -> Any:
    context = mlir.ir.Context()
    context.enable_multithreading(False)  # a fork would leave its threads behind
    return context


def _last_block(block: Any) -> Any:
    """The body of the last operation in `block` that has one."""
    return [each for each in block.operations if len(each.regions)][-1].regions[0].blocks[0]
