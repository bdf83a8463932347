"""Turn what a target did into plain data: a step for each compile and each call, with all that decides its effect."""

import hashlib
import re
from collections.abc import Mapping, Sequence

from cula_core.binary import cubin
from cula_core.dsl.host_code import gpu_binaries
from cula_core.jobs.compare.compiled import Compiled
from cula_core.jobs.compare.measurement import OPAQUE, Step
from cula_core.jobs.subject.arguments import Argument
from cula_core.jobs.subject.capture import Call, Compile, Event, Other


def steps(
    events: Sequence[Event], compiled: Mapping[Compile, Compiled], first_kernel: Mapping[Compile, int]
) -> list[Step]:
    """`first_kernel` says where each compile's kernels start among the measurement's."""
    numbers = {event: number for number, event in enumerate(events) if isinstance(event, Compile)}
    found = []
    for event in events:
        if isinstance(event, Compile):
            found.append(_compile(compiled[event], first_kernel[event]))
        elif isinstance(event, Call):
            function = {"function": f"that of step {numbers[event.function]}"}
            found.append(_step("call", _name(event.function), function, "argument", event.arguments))
        else:
            found.append(_other(event))
    return found


def _compile(compiled: Compiled, first_kernel: int) -> Step:
    numbers = {kernel.figures["name"]: first_kernel + index for index, kernel in enumerate(compiled.kernels)}
    facts = {"kernels": ", ".join(map(str, numbers.values()))}
    for name, number in numbers.items():
        entry = compiled.module.entries[name]
        facts[f"directives of kernel {number}"] = entry.directives
        parameters = (re.sub(r"^\.param |[\w$]+_param_\d+", "", each) for each in entry.parameters)
        facts[f"parameters of kernel {number}"] = ", ".join(map(str.strip, parameters))
    for index, launch in enumerate(compiled.launches):
        facts[f"kernel of launch {index}"] = str(numbers[launch.kernel])
        for name in ("grid", "block", "cluster"):
            facts[f"{name} of launch {index}"] = f"({', '.join(getattr(launch, name))})"
        facts[f"shared memory of launch {index}"] = launch.shared
    if numbers:
        facts["target"] = next(each.rest for each in compiled.module.directives if each.opcode == ".target")
        facts["linking"] = OPAQUE + hashlib.sha256(cubin.links(compiled.artifact.cubin)).hexdigest()[:32]
    facts["host code"] = OPAQUE + compiled.host_digest
    step = _step("compile", _name(compiled.compile), facts, "default of argument", compiled.compile.defaults)
    if len(gpu_binaries(compiled.artifact.function)) > bool(numbers):
        step["unknown"].append("it holds a GPU binary that CuTeDSL does not show")
    return step


def _other(event: Other) -> Step:
    if event.kind == "unseen":
        return Step(kind="compile", name=event.name, facts={}, unknown=["it gives no cubin to read"])
    if event.kind == "result":
        return _step("result", "", {}, "tensor", event.arguments)
    return _step("Triton launch", event.name, {"source": OPAQUE + event.digest}, "argument", event.arguments)


def _step(kind: str, name: str, facts: dict[str, str], label: str, arguments: Sequence[Argument]) -> Step:
    unknown = []
    for each in arguments:
        facts[f"{label} {each.place}"] = each.value
        if each.memory:
            facts[f"memory of {label} {each.place}"] = each.memory
        if each.unknown:
            unknown.append(f"{label} {each.place} is {each.value}")
    return Step(kind=kind, name=name, facts=facts, unknown=unknown)


def _name(compile: Compile) -> str:
    return compile.signature.function.__qualname__
