"""The life of a few requests, on a backend that our plugin serves and on a stock one. It runs in SGLang's process."""

from unittest import mock

import torch

from tests.engines import host
from tests.engines.host import DEVICE, DTYPE, distance
from tests.engines.sglang_rig import DRAFTS, PADDING, Backend, HookRegistry, Row
from tests.kernels.layer_cases import norm

OURS = ("--linear-attn-backend", "cula")
A, B, C, CACHED = 1, 2, 3, 6
TREE = [1, -1, 3, -1], [-1, 2, -1, -1]
"""Each token's first child and next sibling: 1 and 2 compete, and 3 follows 2."""

LIFE = {
    "two prompts": ("EXTEND", [Row(A, 0, 70, track=(70, CACHED)), Row(B, 0, 5)]),
    "a prefix-cache hit beside decodes": ("EXTEND", [Row(C, 64, 9), Row(A, 70, 1), Row(B, 5, 1)]),
    "decodes beside padding": ("DECODE", [Row(C, 73, 1), Row(A, 71, 1), PADDING]),
    "drafts, some rejected": (
        "TARGET_VERIFY",
        [Row(A, 72, DRAFTS), Row(B, 6, DRAFTS), PADDING._replace(new=DRAFTS)],
    ),
    "a slot reused": ("EXTEND", [Row(C, 0, 6), Row(A, 74, 2)]),
    "decodes": ("DECODE", [Row(B, 9, 1), Row(C, 6, 1)]),
}


def started(kind, flags=OURS, arch="sm_90a", **settings):
    """A backend after SGLang's start-up, and what the plugin logged."""
    backend = Backend(kind, flags, **settings)
    with host.log_of("sglang") as log, host.on_card(arch):
        backend.build()
    return backend, log


def caches(backend):
    return backend.states.temporal, backend.states.conv[0]


def take(backend, name, mode, rows, is_ours, bucket=0):
    """The outputs of each of a step's requests."""
    for states in caches(backend):
        if "hit" in name:
            states[C] = states[CACHED]
        if "reused" in name:
            states[C] = 0
    batch = backend.batch(rows, mode, TREE if backend.topk > 1 else None, bucket)
    lengths = [row.new for row in rows]
    inputs = backend.inputs(bucket or sum(lengths), mode)

    def run():
        return backend.forward(batch, [each.clone() for each in inputs])

    if is_ours:
        with host.on_card():
            o = run() if mode == "EXTEND" and not bucket else host.replayed(run, caches(backend))
    else:
        o = run()
    if mode == "TARGET_VERIFY":
        with host.posing_for_triton():
            backend.commit([1, 3, -1])
    return [part for part, row in zip(o[: sum(lengths)].split(lengths), rows, strict=True) if row.slot]


def live(kind, settings, flags=OURS):
    """For each step, the furthest that an output or a slot is from stock, and our functions that ran. And the log."""
    stock, (ours, log), report = Backend(kind, **settings).build(), started(kind, flags, **settings), {}
    for name, step in LIFE.items():
        with host.our_calls() as calls:
            o = take(ours, name, *step, is_ours=True)
        errors = list(map(distance, o, take(stock, name, *step, is_ours=False)))
        for a, b in zip(caches(ours), caches(stock), strict=True):
            errors += map(distance, a[1:], b[1:])
        report[name] = max(errors), calls
    assert caches(stock)[0][[A, B, C, CACHED]].flatten(1).any(1).all()
    return report, log


def in_a_prefill_graph(kind):
    """How far the two prompts are from stock's, when ours take them on a graph's padded tables. And what ran."""
    settings = {"settings": {"mamba_radix_cache_strategy": "extra_buffer"}}
    stock, (ours, _), (mode, rows) = (
        Backend(kind, **settings).build(),
        started(kind, **settings),
        LIFE["two prompts"],
    )
    with host.our_calls() as calls:
        o = take(ours, "", mode, rows, is_ours=True, bucket=128)
    errors = list(map(distance, o, take(stock, "", mode, rows, is_ours=False, bucket=128)))
    assert stock.states.temporal[CACHED].any()
    return max(*errors, *map(distance, ours.states.temporal[1:], stock.states.temporal[1:])), calls


def with_the_norms_gate():
    """How far a decode that is offered the gate is from stock's and then the norm, and whether it took the offer."""
    stock, (ours, _) = Backend("kda", lower_bound=-5.0).build(), started("kda", lower_bound=-5.0)
    gate, weight = torch.randn(2, 256, device=DEVICE).to(DTYPE), torch.randn(128, device=DEVICE)
    vars(ours.layer).update(_k3_onorm_gate=gate, _k3_fused_decode_args=(*[None] * 5, weight, 1e-3))
    o, plain = (torch.cat(take(each, "", *LIFE["decodes"], is_ours=each is ours)) for each in (ours, stock))
    expected = norm(plain.view(2, 2, 128), gate.view(2, 2, 128), weight, None, "sigmoid", 1e-3)
    return distance(o, expected.flatten(1)), ours.layer._k3_onorm_consumed


def start_up(kind, flags, arch, settings):
    """What the plugin logs, and our functions that run in a prefill and a decode."""
    backend, log = started(kind, flags, arch, **settings)
    with host.our_calls() as calls:
        for name in ("a slot reused", "decodes"):
            take(backend, name, *LIFE[name], is_ours=True)
    return log, calls


def start_up_of_release(version):
    with mock.patch("sglang.__version__", version):
        return start_up("gdn", OURS, "sm_90a", {})


def keywords_of_prefill(kind, settings):
    from cula_kernels.runtime.entry import Entry

    (backend, _), seen, run = started(kind, settings=settings), {}, Entry.run

    def noting(entry, values):
        seen.update(zip(entry.names, values, strict=True))
        return run(entry, values)

    with mock.patch.object(Entry, "run", noting):
        take(backend, "", *LIFE["a slot reused"], is_ours=True)
    return {name: x for name, x in seen.items() if isinstance(x, bool)}


def hook_what_is_not_there():
    from cula_kernels.integrations.sglang import LINEAR, hook

    with mock.patch.dict(HookRegistry._hooks):
        hook(f"{LINEAR}.kda_backend.KDAAttnBackend", "renamed", print)
