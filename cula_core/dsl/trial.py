"""The check that an untested release must pass: the gateway's bindings exist, and inline PTX comes out as written.

First use may be in the middle of a trace, where `cute.compile` cannot run. So this traces a kernel into a context of
its own, and has NVVM write the PTX.
"""

import re
from typing import Any

import cutlass

from cula_core.dsl import assembly, mlir
from cula_core.errors import BuildError

_KERNEL = """gpu.module @trial [#nvvm.target<chip = "sm_90">] {
  llvm.func @trial(%address: i64, %pair: i64) attributes {nvvm.kernel} { llvm.return }
}"""
# The first two delete and merge whatever has lost its side effects, as a real compile would.
_PASSES = "builtin.module(canonicalize, cse, gpu-module-to-binary{format=isa})"
# What `_trace` writes, with each register named after the parameter that it holds, or numbered as it appears.
_WRITTEN = [
    "mov.b64 {v0, v1}, trial_param_1",
    "st.global.v2.b32 [trial_param_0], {v1, v0}",
    "ld.global.b32 v2, [trial_param_0]",
    "ld.global.b32 v3, [trial_param_0]",
]
_COPY = re.compile(r"(?:ld\.param|mov)\S* (%\w+), \[?([%\w]+)\]?")
_REGISTER = re.compile(r"%\w+")


def run() -> None:
    """Raise unless ops can be emitted through `inline_ptx` on this build."""
    mlir.probe()
    ir = mlir.ir
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)  # a fork would leave its threads behind
        module = ir.Module.parse(_KERNEL)
        body = _body(_body(module.body))
        with ir.InsertionPoint.at_block_terminator(body):
            _trace(*map(cutlass.Int64, body.arguments))
        module.operation.verify()
        try:
            passes = mlir.passmanager.PassManager.parse(_PASSES)
        except (
            ValueError
        ):  # No op needs these passes, so a release may drop them. The verified trace must then do.
            return
        passes.run(module.operation)
        found = _instructions(str(module))
    if found != _WRITTEN:
        raise BuildError(f"The inline PTX `{'; '.join(_WRITTEN)}` comes out as `{'; '.join(found)}`.")


def _trace(address: Any, pair: Any) -> None:
    """Several results, operands whose order matters, and effects that nothing uses."""
    low, high = assembly.emit("mov.b64 $0, $1;", pair, outputs=[(cutlass.Int32,) * 2], pure=True)[0]
    assembly.emit("st.global.v2.b32 [$0], $1;", address, (high, low))
    for _ in range(2):
        assembly.emit("ld.global.b32 $0, [$1];", address, outputs=cutlass.Int32)


def _body(block: Any) -> Any:
    return block.operations[0].regions[0].blocks[0]


def _instructions(binary: str) -> list[str]:
    """The inline PTX in the text of a `gpu.binary`, written as `_WRITTEN` is."""
    ptx = re.sub(r"\\([\dA-F]{2})", lambda escape: chr(int(escape[1], 16)), binary)
    sources: dict[str, str] = {}
    results: dict[str, str] = {}

    def name(register: re.Match[str]) -> str:
        source = sources.get(register[0], register[0])
        return results.setdefault(source, f"v{len(results)}") if source.startswith("%") else source

    found = []
    for statement in re.findall(r"^\s*((?:mov|ld|st)\.[^;]*);", ptx, re.MULTILINE):
        statement = " ".join(statement.split())
        if copy := _COPY.fullmatch(statement):
            sources[copy[1]] = sources.get(copy[2], copy[2])
        else:
            found.append(_REGISTER.sub(name, statement))
    return found
