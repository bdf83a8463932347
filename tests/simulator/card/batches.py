"""Runs many forms of instructions in one kernel, with a thread for each case."""

import re

import numpy as np

from tests.simulator.card.machines import HEADER, on_card
from tests.simulator.card.operands import CASES, bits, operands

THREADS = 128
_KERNEL = """.visible .entry form(.param .u64 given, .param .u64 taken, .param .u64 scratch) {{
.shared .align 128 .b8 cells[{cells}];
.reg .b64 inputs, outputs, slot, wide;
.reg .b32 cell, thread, index, flag;
mov.u32 thread, %tid.x;
mov.u32 index, %ctaid.x;
mad.lo.u32 index, index, {threads}, thread;
mov.u32 cell, cells;
mad.lo.u32 cell, thread, 16, cell;
ld.param.u64 wide, [given];
mad.wide.u32 inputs, index, 8, wide;
ld.param.u64 wide, [taken];
mad.wide.u32 outputs, index, 8, wide;
ld.param.u64 wide, [scratch];
mad.wide.u32 slot, index, 16, wide;
{body}
ret;
}}
"""


def sources(form):
    return sorted(set(re.findall(r"\b[a-j]_\w+", form)))


def results(form):
    return sorted(set(re.findall(r"\b[w-z]_\w+", form)))


def values_of(source):
    return operands(source[2:], ord(source[0]) - ord("a"))


def kernel(forms):
    """A result that a form leaves unwritten is 0."""
    names = sources(" ".join(forms))
    lines = [_declare(name) for name in names + results(" ".join(forms))]
    lines += [_load(name, row) for row, name in enumerate(names)]
    row = 0
    for form in forms:
        lines += [f"mov.{_type(name)} {name}, 0;" for name in results(form)]
        lines.append(form if form.endswith("}") and form.startswith("{") else f"{form};")
        for name in results(form):
            lines.append(_store(name, row))
            row += 1
    return HEADER + _KERNEL.format(cells=16 * THREADS, threads=THREADS, body="\n".join(lines))


def run(forms, launch):
    """For each form, the bits of its results: a row for each result, and a column for each case."""
    counts = [len(results(form)) for form in forms]
    given = np.stack([values_of(name) for name in sources(" ".join(forms))])
    taken, scratch = np.zeros((sum(counts), CASES), np.uint64), np.zeros(2 * CASES, np.uint64)
    with on_card(given) as first, on_card(taken) as second, on_card(scratch) as third:
        arguments = [np.array([each], np.uint64) for each in (first, second, third)]
        launch(kernel(forms), CASES // THREADS, THREADS, arguments)
    return dict(zip(forms, np.split(taken, np.cumsum(counts)[:-1]), strict=True))


def _type(name):
    return "pred" if name.endswith("_pred") else f"b{bits(name[2:])}"


def _declare(name):
    return f".reg .{_type(name)} {name};"


def _load(name, row):
    at = f"[inputs+{8 * CASES * row}]"
    if _type(name) == "pred":
        return f"ld.global.b32 flag, {at}; setp.ne.b32 {name}, flag, 0;"
    return f"ld.global.{_type(name)} {name}, {at};"


def _store(name, row):
    at = f"[outputs+{8 * CASES * row}]"
    if _type(name) == "pred":
        return f"selp.b32 flag, 1, 0, {name}; st.global.b32 {at}, flag;"
    return f"st.global.{_type(name)} {at}, {name};"
