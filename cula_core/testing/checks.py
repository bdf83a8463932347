"""The kernels of a conformance case, and what their PTX must show."""

import random
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import cutlass

from cula_core.binary import probe
from cula_core.binary.probe import Probe
from cula_core.spec import Form, Slot
from cula_core.spec.op import Request
from cula_core.testing.context import Context, contexts, turns
from cula_core.testing.evaluate import Event, Machine, spelled

# The value of the kernels' first parameter. Results are stored from there on, and the marker lies past them.
_OUT = 0x7000_0000
_MARKER = 0x4000
_FLOAT_LAYOUTS = {"Float16": "<e", "Float32": "<f", "Float64": "<d"}

Values = dict[str, list[int]]


def probes(request: Request) -> list[Probe]:
    """The kernels of one case: with runtime operands, with constants, showing its effects, and in each context."""
    around = [context.trace for context in contexts(request.op.form(request))]
    return [Probe(request, body) for body in (probe.once, _with_constants, _showing_effects, *around)]


def faults(request: Request, bodies: list[str]) -> Iterator[str]:
    """What is wrong with the PTX `bodies` of those kernels."""
    form = request.op.form(request)
    runtime, constants, effects, *in_context = bodies
    for seed in (0, 1):
        if fault := _call_fault(form, runtime, _values(form, seed), _values(form, seed), may_fold=False):
            yield f"with runtime operands, {fault}"
            return
    if fault := _call_fault(form, constants, _values(form, 3), _values(form, 0), form.effect == "pure"):
        yield f"with constant operands, {fault}"
    if fault := _effect_fault(form, effects):
        yield f"it is declared {form.effect}, but {fault}"
        return
    for context, body in zip(contexts(form), in_context, strict=True):
        if fault := _context_fault(form, context, body):
            yield f"{context.name}, {fault}"


def _with_constants(request: Request, operands: dict[str, Any], out: Any) -> None:
    form = request.op.form(request)
    constants = [
        _constant(bits, form.operands[name]) for name, each in _values(form, 3).items() for bits in each
    ]
    probe.once(request, Probe(request, probe.once).operands(constants), out)


def _showing_effects(request: Request, operands: dict[str, Any], out: Any) -> None:
    """Call the op, copy a word of memory and call it again. Only a plain access's results are used."""
    form = request.op.form(request)
    first = probe.call(request, operands)
    shared = any((slot.space or "").startswith("shared") for slot in form.operands.values())
    space, marker = ("shared", cutlass.Int32(out) + _MARKER) if shared else ("global", out + _MARKER)
    cells = probe.cells(marker, space, cutlass.Int32, 2)
    cells[0] = cells[1]
    second = probe.call(request, operands)
    if form.effect == "memory":
        probe.store((*first, *second), out)


def _call_fault(form: Form, body: str, values: Values, parameters: Values, may_fold: bool) -> str | None:
    events, stores, _ = _observe(form, body, parameters)
    expectations = [_expect(replace(form, ptx=ptx), values) for ptx in (form.ptx, *form.also)]
    if (sorted(events), stores) in [(sorted(wanted), results) for wanted, results in expectations]:
        return None
    wanted, results = expectations[0]
    if may_fold and wanted and not events and stores.keys() == results.keys():
        return None
    problems = []
    if lost := _lost(values, events, wanted):
        problems.append(f"the instruction does not get {', '.join(lost)}")
    if sorted(event.opcode for event in events) != sorted(event.opcode for event in wanted):
        shown = [", ".join(event.opcode for event in each) or "no instruction" for each in (events, wanted)]
        problems.append(f"the PTX has {shown[0]} where the form is {shown[1]}")
    elif pairs := [pair for pair in zip(sorted(events), sorted(wanted), strict=True) if pair[0] != pair[1]]:
        problems.append("the operands differ: the PTX has {} where the form is {}".format(*pairs[0]))
    return "; ".join(problems) or "the results are not those of the instruction, in its order"


def _lost(values: Values, events: list[Event], wanted: list[Event]) -> list[str]:
    """The operands that the form's instruction is given, and the kernel's is not."""
    roots = {event.opcode.partition(".")[0] for event in wanted}
    found = [event for event in events if event.opcode.lstrip("@").partition(".")[0] in roots]
    missing = {bits for event in wanted for bits in event.inputs} - {
        bits for event in found for bits in event.inputs
    }
    return [f"`{name}`" for name, each in values.items() if found and missing.intersection(each)]


def _effect_fault(form: Form, body: str) -> str | None:
    values = _values(form, 0)
    events, _, before_marker = _observe(form, body, values)
    if form.effect == "pure":
        return f"{events[0].opcode} stays when nothing uses its result" if events else None
    each = len(_expect(form, values)[0])
    if len(events) != 2 * each:
        return f"two calls left {len(events)} instructions"
    return None if before_marker == each else "it moved across a store to memory"


def _context_fault(form: Form, context: Context, body: str) -> str | None:
    form = replace(
        form, composite=True
    )  # the loop counts its turns with instructions that may be the form's own
    values = _values(form, 1)
    scalars = [bits for each in values.values() for bits in each]
    events, stores, _ = _observe(form, body, values, branches=True)
    for ptx in (form.ptx, *form.also):
        wanted: list[Any] = []
        results = context.start(form, scalars, lambda _: 0)
        for _ in range(turns(_OUT) if context.loops else 1):
            dealt = form.deal(context.operands(scalars, results))
            operands = {name: list(x) if isinstance(x, tuple) else [x] for name, x in dealt.items()}
            happened, stored = _expect(replace(form, ptx=ptx), operands)
            wanted, results = wanted + happened, list(stored.values())
        alike = {"effectful": sorted(events) == sorted(wanted), "memory": set(events) == set(wanted)}
        if alike.get(form.effect, True) and stores == dict(enumerate(results)):
            return None
    if form.effect == "pure" and len(set(context.parameters)) < len(scalars):
        if wanted and {event.opcode for event in wanted}.isdisjoint(event.opcode for event in events):
            return None  # folded, as the maximum of x and x may be
    if form.effect == "effectful" and len(events) != len(wanted):
        return f"it happens {len(events)} times, not {len(wanted)}"
    return "it gets other operands or gives other results. Does it write a result before it has read every operand?"


def _observe(
    form: Form, body: str, values: Values, branches: bool = False
) -> tuple[list[Event], dict[int, int], int | None]:
    """A kernel's events, its stored results by index, and the number of events before its marker's store."""
    machine = _machine(form, [_OUT, *(bits for each in values.values() for bits in each)])
    if branches:
        # An instruction that updates its result in place, as wgmma does, has it among its inputs.
        in_place = form.tied is not None and f"${form.tied}" not in form.ptx
        machine.follow(body, writes=form.result is not None and not in_place)
    else:
        machine.run(body)
    events: list[Event] = []
    stores, before_marker = {}, None
    for event in machine.events:
        offset = event.inputs[0] - _OUT if event.opcode.startswith(("ld.", "st.")) else -1
        if 0 <= offset < _MARKER:
            bits = sum(word << 32 * i for i, word in enumerate(event.inputs[1:]))
            stores[offset // probe.RESULT_STRIDE] = bits
        elif offset == _MARKER:
            before_marker = len(events)
        elif offset != _MARKER + probe.RESULT_STRIDE:
            events.append(event)
    return events, stores, before_marker


def _expect(form: Form, values: Values) -> tuple[list[Event], dict[int, int]]:
    """The events and results of the form's own PTX."""
    machine, registers = _machine(form, []), {}
    slots = {**form.operands, **({"result": form.result} if form.result and not form.tied else {})}
    for name, slot in slots.items():
        registers[name] = [f"%{name}_{i}_" for i in range(slot.count or 1)]
        machine.widths.update(dict.fromkeys(registers[name], slot.dtype.width))
        machine.registers.update(zip(registers[name], values.get(name, ()), strict=False))
    if form.tied:
        registers["result"] = registers[form.tied]
    machine.run(form.render(registers))
    return machine.events, dict(enumerate(map(machine.read, registers.get("result", ()))))


def _machine(form: Form, parameters: list[int]) -> Machine:
    return Machine(parameters, keep="" if form.composite else spelled(form.instruction))


def _values(form: Form, seed: int) -> Values:
    """Distinct bits for each register of each operand. A Boolean is true for odd seeds."""
    generator = random.Random(seed)
    return {
        name: [_value(slot, generator, seed) for _ in range(slot.count or 1)]
        for name, slot in form.operands.items()
    }


def _value(slot: Slot, generator: random.Random, seed: int) -> int:
    width: int = slot.dtype.width
    if slot.allowed is not None:
        return generator.choice(slot.allowed)
    if width == 1:
        return seed % 2
    # The top bits are 001, so each half is a positive, normal number in every floating-point format.
    bits = generator.getrandbits(width)
    for top in range(16, width + 1, 16):
        bits = bits & ~(7 << top - 3) | 1 << top - 3
    return bits & ~0x3FF if slot.space else bits


def _constant(bits: int, slot: Slot) -> Any:
    """What a user would write for these bits: a Python number, or a DSL constant where that needs a type."""
    dtype = slot.dtype
    if dtype is cutlass.Boolean:
        return bool(bits)
    if dtype is cutlass.BFloat16:
        return dtype(_constant(bits << 16, Slot(cutlass.Float32)))
    if layout := _FLOAT_LAYOUTS.get(dtype.__name__):
        number = struct.unpack(layout, bits.to_bytes(dtype.width // 8, "little"))[0]
    else:
        number = bits
    return number if dtype in (cutlass.Int32, cutlass.Float32) and not slot.space else dtype(number)
