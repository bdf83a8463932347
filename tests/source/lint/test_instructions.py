"""The recogniser against the specs, both ways."""

import json
import random
import re
from collections import Counter
from itertools import count
from types import SimpleNamespace
from typing import NamedTuple

import cutlass
import pytest

from cula_core import ops
from cula_core.binary import opcodes
from cula_core.source.lint import forms, ptx
from cula_core.source.lint.instructions import CARRIED, read_constraints, recognise, serve
from cula_core.spec.operands import kind_of
from tools import lint_forms

CLASSES = {dtype.__name__: dtype for dtype in lint_forms.DTYPES}
EACH_OP = pytest.mark.parametrize("op", ops.CATALOGUE, ids=lambda op: op.name)


class Register(NamedTuple):
    text: str
    dtype: type


def letter(dtype):
    return {cutlass.Float32: "f", cutlass.Float64: "d"}.get(dtype) or {1: "b", 32: "r", 64: "l"}.get(
        dtype.width, "h"
    )


def site(form, rng):
    """The asm that a person would write for `form`, with its outputs and its inputs in a random order."""
    outputs = [("result", i, form.result) for i in range(form.result.count or 1)] if form.result else []
    inputs = [(name, i, slot) for name, slot in form.operands.items() for i in range(slot.count or 1)]
    rng.shuffle(outputs)
    rng.shuffle(inputs)
    numbers = {(name, i): number for number, (name, i, _) in enumerate(outputs + inputs)}
    registers = {}
    for name, i in sorted(numbers):
        registers.setdefault(name, []).append(f"${numbers[name, i]}")
    letters = [f"={letter(slot.dtype)}" for *_, slot in outputs]
    letters += [
        str(numbers["result", i]) if name == form.tied else letter(slot.dtype) for name, i, slot in inputs
    ]
    return form.render(registers), ",".join(letters), has_side_effects(form)


def has_side_effects(form):
    return form.effect == "effectful" or (form.effect == "memory" and form.result is None)


def emitted(call, constraints):
    """The form that the spec gives for the source of `call`, and its PTX with the site's operands."""
    letters = read_constraints(constraints)
    first = len(letters.outputs)
    inputs = {
        f"x{i}": Register(f"${first + i}", CLASSES[call.inputs.get(i) or CARRIED[each]])
        for i, each in enumerate(letters.inputs)
    }

    def kind(value):
        if isinstance(value, Register):
            return value.dtype
        return tuple(map(kind, value)) if isinstance(value, tuple) else kind_of(value)

    def texts(value):
        if isinstance(value, Register):
            return [value.text]
        return [text for each in value for text in texts(each)] if isinstance(value, tuple) else [str(value)]

    op = getattr(ops, call.op)
    described = SimpleNamespace(**{op.name: lambda *args, **kwargs: op.describe(args, kwargs, kind)})
    request, arguments = eval(call.source(list(inputs)), {"ops": described, **CLASSES, **inputs})
    form = op.form(request)
    assert (call.returns, call.returns_tuple) == (
        (form.result.dtype.__name__, form.result.count is not None) if form.result else (None, False)
    )
    registers = {name: texts(arguments[name]) for name in form.operands}
    return form, form.render(registers | {"result": [f"${output}" for output in call.outputs]})


def sample_forms(op):
    return [op.form(op.request(sample)) for sample in op.samples]


def test_the_table_is_current():
    assert forms.TABLE.read_text() == lint_forms.text(), "run `python -m tools.lint_forms`"


@EACH_OP
def test_each_sample_is_recognised_as_its_call(op):
    rng = random.Random(0)
    for form in sample_forms(op):
        template, constraints, effect = site(form, rng)
        call = recognise(template, constraints, effect)
        assert call, template
        again, text = emitted(call, constraints)
        assert (text, again.effect) == (template, form.effect)
        twins = {each.op for each in forms.forms_of(form.instruction)}
        assert call.op == op.name or {call.op, op.name} <= twins
        code = ptx.parse(template)
        assert serve(template, effect).ops or all(map(code.is_move, code.statements))


@EACH_OP
def test_each_row_of_the_table_is_a_call_with_that_ptx(op):
    entry, rng = json.loads(forms.TABLE.read_text()).get(op.name, {"rows": []}), random.Random(0)
    assert entry["rows"] or op.name == "reg_fence"
    for facts, values in entry["rows"]:
        chosen = {
            name: [rng.choice(values[name].split("|") if name in values else list(own))]
            for name, own in entry["choices"].items()
        }
        (form,) = forms._expand(op.name, [*entry["always"], *facts], chosen, lambda _: True)
        template, constraints = tabled_site(form)
        effect = form.effect == "effectful" or (form.effect == "memory" and not form.dtype("result"))
        call = recognise(template, constraints, effect)
        # No constraint letter means 8 bits, so such a form may have no exact site.
        if call or not any(form.dtype(name) in ("Int8", "Uint8") for name in ("result", *op.operands)):
            assert call, template
            assert_same(call, template, constraints, effect)


def tabled_site(form):
    code, _ = form.code
    tokens = [token for each in code.statements for operand in each.operands for token in operand]
    slots = sorted(
        {token for token in tokens if re.match(r"\$\w", token)},
        key=lambda each: ("$result" not in each, each),
    )
    names = dict(zip(slots, (f"${number}" for number in count()), strict=False))
    names |= {
        token: str(next(n for n in count() if form.allows(token[2:], n))) for token in tokens if "$=" in token
    }
    lines = [f".reg .b32 {name};" for name in code.declared]
    for each in code.statements:
        operands = (" ".join(names.get(token, token) for token in operand) for operand in each.operands)
        listed = re.sub(r"(?<=[^{\[|]) (?=[^}\]|])", ", ", " ".join(operands))
        lines.append(f"{each.opcode} {listed};")
    letters = [
        "=" * ("$result" in slot) + letter(CLASSES[form.dtype(slot[1:].partition("[")[0])]) for slot in slots
    ]
    letters += [names[slot][1:] for slot in slots if "$result" in slot and "tied" in form.facts]
    return " ".join(lines), ",".join(letters)


def assert_same(call, template, constraints, effect):
    """The call's PTX, or a spelling that its spec declares equal, is the template."""
    form, text = emitted(call, constraints)

    def plain(text):
        return [
            (opcodes.meaning(opcodes.split(each.opcode)), each.operands)
            for each in ptx.parse(text).statements
        ]

    assert has_side_effects(form) == effect
    assert plain(text) == plain(template) or form.also, (template, text)


@EACH_OP
def test_a_changed_sample_is_refused_or_gets_the_call_that_has_its_ptx(op):
    rng, answers = random.Random(0), Counter()
    for form in sample_forms(op):
        template, constraints, effect = site(form, rng)
        assert recognise(template, constraints, not effect) is None
        name, *parts = form.instruction.split(".")
        for _ in range(12 * bool(parts)):
            changed, place = list(parts), rng.randrange(len(parts))
            changed[place : place + rng.randrange(2)] = rng.sample(
                [*forms.vocabulary(name), "sat"], rng.randrange(2)
            )
            text = template.replace(form.instruction, ".".join([name, *changed]))
            call = recognise(text, constraints, effect)
            answers[bool(call)] += 1
            if call:
                assert_same(call, text, constraints, effect)
    assert answers or op.name == "reg_fence" or "." not in form.instruction


@pytest.mark.parametrize(
    ("template", "constraints", "effect", "source"),
    [
        ("cvt.rn.bf16x2.f32 $0, $1, $2;", "=r,f,f", False, "pack(b, a, fmt='bf16x2')"),
        (
            "ld.global.acquire.sys.s32 ${0}, [ ${1} ];",
            "=r, l,~{memory}",
            True,
            "ld_global(a, sem='acquire', scope='sys')",
        ),
        (
            "ld.global.nc.v2.f32 {$0,$1}, [$2];",
            "=f,=f,l",
            False,
            "ld_global(a, num=2, dtype=Float32, nc=True)",
        ),
        ("ld.global.ca.b32 $0, [$1];", "=r,l", False, "ld_global(a, cop='ca')"),
        ("red.global.max.u32 [$0], 0x10;", "l", True, "red(a, Uint32(0x10), op='max')"),
        ("max.f32 $0, $1, 0fFF800000; // -inf", "=f,f", False, "fmax(a, float('-inf'))"),
        ("lop3.b32 $0, $1, $2, $2, 0xEA;", "=r,r,r", False, "lop3(a, b, b, lut=234)"),
        ("shfl.sync.bfly.b32 $0, $1, 1, 0x1f, 0xffffffff;", "=f,f", True, "shfl(a, 1, mode='bfly')"),
        ("barrier.cta.sync.aligned 1, $0;", "r", True, "barrier_sync(1, a)"),
        ("membar.gl;", "", True, "fence('sc')"),
        ("prmt.b32 $0, $0, $1, 0x5410;", "=r,r,0", False, "prmt(b, a, 0x5410)"),
        ("", "=f,=f,1,0", True, "reg_fence((b, a))"),
        (
            "{ .reg .b16 %t; cvt.rp.satfinite.ue8m0x2.f32 %t, 0f00000000, $1; cvt.u32.u16 $0, %t; }",
            "=r,f",
            False,
            "pack(a, 0.0, fmt='ue8m0x2', rnd='rp', satfinite=True)",
        ),
    ],
)
def test_spellings_that_people_use(template, constraints, effect, source):
    assert recognise(template, constraints, effect).source("ab") == f"ops.{source}"


@pytest.mark.parametrize(
    ("template", "constraints", "effect"),
    [
        ("ld.global.b32 $0, [$1];", "=r,l", True),  # the op may merge
        ("", "=r,0", False),  # reg_fence is effectful
        ("ld.global.s32 $0, [$1];", "=l,l", False),  # it widens
        ("ld.shared.b32 $0, [$1];", "=r,l", False),
        ("ld.global.b32 $0, [$1+4];", "=r,l", False),
        ("ld.global.v2.b32 {$0, $0}, [$1];", "=r,l", False),
        ("@$1 st.global.b32 [$0], 1;", "l,b", True),
        ("ex2.approx.f32 $0, $1;", "=f,f,f", False),  # the last operand is kept alive
        ("ex2.approx.f32 $0, $0;", "=f,f", False),
        ("ex2.approx.f32 $0, $1; ex2.approx.f32 $0, $0;", "=f,f", False),
        ("ex2.approx.f32 $0, $1;", "=f,*m", False),
        ("bar.sync 16;", "", True),
        ("lop3.b32 $0, $1, $1, $1, $2;", "=r,r,n", False),
        ("shfl.sync.bfly.b32 $0, $1, 1, 30, -1;", "=r,r", True),
        ("cp.async.bulk.shared::cta.global.bulk_group [$0], [$1], $2;", "l,r,r", True),
        ("mma.sync.aligned.m16n8k8.col.row.f16.f16.f16.f16 {$0,$1}, {$2,$2}, $2, {$2,$2};", "=r,=r,r", False),
        ("{ .reg .b16 t, u; cvt.rz.ue8m0x2.f32 t, $1, $1; cvt.u32.u16 $0, u; }", "=r,f", False),
        ("{ .reg .b16 t; cvt.rz.ue8m0x2.f32 t, $1, $1; cvt.s32.s16 $0, t; }", "=r,f", False),
    ],
)  # fmt: skip
def test_near_misses_are_refused(template, constraints, effect):
    assert recognise(template, constraints, effect) is None


def test_a_shape_in_the_opcode_and_an_accumulator_in_place_reach_the_call():
    sums = ", ".join(f"${i}" for i in range(12))
    template = f"wgmma.mma_async.sync.aligned.m64n24k16.f32.f16.f16 {{{sums}}}, $12, $13, 1, 1, 1, 0, 1;"
    outputs = ["=f"] * 12
    call = recognise(template, ",".join([*outputs, "l", "l", *map(str, range(12))]), True)
    assert call.source(list("abcdefghijklmn")) == (
        "ops.wgmma_mma_async((a,), b, (c, d, e, f, g, h, i, j, k, l, m, n), "
        "n=24, atype='f16', a_from='smem', trans_b=True)"
    )
    assert recognise(template, ",".join([*outputs, "l", "l"]), True) is None
