"""The life of a few requests, on a backend that our plugin serves and on a stock one. It runs in SGLang's process."""

import tempfile
from unittest import mock

import torch

from tests.engines import host
from tests.engines.host import DEVICE, DTYPE, distance
from tests.engines.sglang_rig import DRAFTS, PADDING, Backend, HookRegistry, Row, resolved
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
    with host.log_of("sglang") as log:
        backend = Backend(kind, flags, **settings)
        with host.on_card(arch):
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
            rings = [each for each in [backend.states.replayssm_d] if each is not None]
            o = run() if mode == "EXTEND" and not bucket else host.replayed(run, [*caches(backend), *rings])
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


def with_replayssm(kind, settings):
    """As `live`. A state is whole only where SGLang's cursor is 0, so the other slots are not compared."""
    settings = settings | {"enable_linear_replayssm": True, "settings": {"mamba_track_interval": 26}}
    stock, (ours, log), report = Backend(kind, **settings).build(), started(kind, **settings), {}
    length, whole = stock.states.replayssm_d.shape[2], 0
    steps = {"prompts": ("EXTEND", [Row(A, 0, 20), Row(B, 0, 5)])}
    steps |= {
        f"decode {i}": ("DECODE", [Row(A, 20 + i, 1), PADDING, Row(B, 5 + i, 1)]) for i in range(length + 1)
    }
    steps |= {"a slot reused": ("EXTEND", [Row(C, 0, 6)]), "and its decode": ("DECODE", [Row(C, 6, 1)])}
    ours.states.replayssm_d[C].view(torch.int8).fill_(3)  # what an earlier request might have left
    for name, step in steps.items():
        with host.our_calls() as calls:
            o = take(ours, name, *step, is_ours=True)
        errors = list(map(distance, o, take(stock, name, *step, is_ours=False)))
        for slot in (A, B):
            if not stock.backend.state_pool.replayssm_write_pos[slot]:
                errors.append(distance(ours.states.temporal[slot], stock.states.temporal[slot]))
                whole += 1
        report[name] = max(errors), calls
    return report, log, whole


def with_whole_projections():
    """How far a decode that gets Qwen3.5's two projections whole is from one that gets their parts, and the gate."""
    (parts, _), (whole, _) = started("gdn"), started("gdn")
    batch, (mixed, a, b) = whole.batch(LIFE["decodes"][1], "DECODE"), whole.inputs(2, "DECODE")
    gate = torch.randn(2, 2, 128, device=DEVICE).to(DTYPE)
    projections = torch.cat([mixed, gate.flatten(1)], 1), torch.cat([b, a], 1)
    with host.on_card():
        o, returned = whole.backend.forward_decode(whole.layer, batch, projections, *projections[1:] * 2)
    expected = torch.cat(take(parts, "", *LIFE["decodes"], is_ours=True))
    return distance(o.reshape(2, -1), expected), distance(returned, gate)


def after_a_refusal(kind):
    """How far two prompts are from stock's when our prefill refuses them, and what the plugin logs."""
    from cula_core.errors import UnsupportedError
    from cula_kernels.runtime.entry import Entry

    stock, (ours, _), step = Backend(kind).build(), started(kind), LIFE["a slot reused"]
    with mock.patch.object(Entry, "run", side_effect=UnsupportedError("no.")), host.log_of("sglang") as log:
        o = take(ours, "", *step, is_ours=False)
    errors = [*map(distance, o, take(stock, "", *step, is_ours=False))]
    return max(*errors, *map(distance, caches(ours), caches(stock))), log


def settings_that_we_change(flags):
    """For a real model's configuration, those that SGLang settles otherwise than with no flag of ours."""
    from transformers import Qwen3NextConfig

    with tempfile.TemporaryDirectory() as model:
        Qwen3NextConfig(architectures=["Qwen3NextForCausalLM"], dtype="bfloat16").save_pretrained(model)
        flags = "--random-seed", "0", *flags
        supports = "sglang.srt.arg_groups.mamba_hook._platform_supports_mamba_cache_extra_buffer"
        with host.on_card(), mock.patch(supports, return_value=True):
            stock, ours = resolved(flags, model), resolved((*flags, *OURS), model)
    return {name: x for name, x in ours.items() if x != stock[name]}, stock["mamba_radix_cache_strategy"]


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
    return {name: x if isinstance(x, bool) else x is not None for name, x in seen.items()}


def hook_what_is_not_there():
    from cula_kernels.integrations.sglang import LINEAR, hook

    with mock.patch.dict(HookRegistry._hooks):
        hook(f"{LINEAR}.kda_backend.KDAAttnBackend", "renamed", print)
