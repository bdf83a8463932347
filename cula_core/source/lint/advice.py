"""What to write in place of a private use. It names an op only if that op has the form."""

import re
from collections.abc import Iterable, Sequence
from functools import cache

from cula_core.source.analysis.strings import HOLE
from cula_core.source.finding import Advice, Caveat
from cula_core.source.lint import ptx
from cula_core.source.lint.bindings import INLINE_ASM, ops_of
from cula_core.source.lint.equivalents import equivalent
from cula_core.source.lint.instructions import CARRIED, OpCall, read_constraints, recognise, serve
from cula_core.source.private import DIALECTS

INLINE_PTX = "cula_core.inline_ptx"

_MOST_LISTED = 4


@cache
def for_name(name: str, *, is_called: bool) -> Advice:
    """The advice for a use of the private `name` that is not inline asm."""
    binding = name.removeprefix(DIALECTS)
    if public := equivalent(binding) or tuple(f"ops.{op}" for op in ops_of(binding)):
        return Advice(public)
    if not is_called:
        return Advice()
    if binding.startswith("nvvm.") or binding in INLINE_ASM:
        return Advice((INLINE_PTX,))
    return Advice(
        notes=(("no-equivalent", "no public equivalent is known: keep it in one file, and allow that"),)
    )


def for_asm(templates: Sequence[str], constraints: Sequence[str], effects: Sequence[bool]) -> Advice:
    """The advice for an asm site, given each value that its template, its constraints and its flag may have."""
    if len(templates) == len(constraints) == len(effects) == 1:
        if call := recognise(templates[0], constraints[0], effects[0]):
            return Advice((f"ops.{call.op}",), _shown(call, constraints[0]))
    served = [serve(template, effect) for template in templates for effect in effects]
    if lacking := [opcode for each in served for opcode in each.lacking]:
        known = [opcode for opcode in lacking if opcode.strip(HOLE)]
        return _inline(
            "lacking", f"no op has {listed(known)} in this form" if known else "the template is computed"
        )
    if other := [opcode for each in served for opcode in each.other_effect]:
        if len(effects) > 1:
            return _inline("effect", "its side effects are computed, and an op's are fixed")
        problem = "may merge, and this asm has" if effects[0] else "is kept in place, and this asm has no"
        return _inline("effect", f"the op for {listed(other)} {problem} side effects")
    ops = tuple(dict.fromkeys(f"ops.{op}" for each in served for op in each.ops))
    if not ops:
        return Advice(
            (INLINE_PTX,), notes=(("moves", "it only moves bits"),) * any(map(str.strip, templates))
        )
    statements = [each for template in templates for each in ptx.parse(template).statements]
    notes: list[tuple[Caveat, str]] = []
    if any(HOLE in each.opcode + "".join(map("".join, each.operands)) for each in statements):
        notes.append(("computed", "if it takes the computed values"))
    if True in effects and all(each.pure for each in served):
        notes.append(("pure", "the same values, but pure, so free to move or merge"))
    if any("@" in each.lead for each in statements):
        notes.append(("guarded", "with an `if` for each guard"))
    return Advice(ops, notes=tuple(notes))


def listed(opcodes: Iterable[str]) -> str:
    """The first few distinct opcodes, and how many more there are."""
    distinct = list(dict.fromkeys(opcodes))
    rest = len(distinct) - _MOST_LISTED
    return ", ".join(distinct[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def _inline(caveat: Caveat, reason: str) -> Advice:
    return Advice((INLINE_PTX,), notes=((caveat, reason),))


def _shown(call: OpCall, constraints: str) -> str:
    """`call` as an assignment, with the operands numbered as in the template."""
    letters = read_constraints(constraints)
    assert letters is not None
    inputs = []
    for index, letter in enumerate(letters.inputs):
        operand, usual = f"${len(letters.outputs) + index}", CARRIED.get(letter, "")
        dtype = call.inputs.get(index, usual)
        if dtype != usual:
            converts = not re.search("Float", dtype + usual)
            operand = f"{dtype}({operand})" if converts else f"ops.bitcast({operand}, {dtype})"
        inputs.append(operand)
    results = ", ".join(f"${output}" for output in call.outputs)
    if call.returns_tuple and len(call.outputs) == 1:
        results = f"({results},)"
    return f"{results}{results and ' = '}{call.source(inputs)}"
