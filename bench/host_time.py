"""The host's time for a call of each public kernel function. `python -m bench.host_time` prints the table.

A figure is the median over bursts of 20 calls, with a wait for the GPU between bursts, so that its queue never fills.
The calls have 8 heads of 128 in bf16, the bounded gate, and all transforms in the kernel. "New size" gives every call
a length, or for one token a sequence a batch size, other than the last call's. "Compiled" is a function that only
makes the call, under `torch.compile(fullgraph=True)`. "With backward" adds `torch.autograd.grad`, which hands the pass
to a thread of torch's and waits for it. "On one thread" is that after `set_multithreading_enabled(False)`.
"""

import sys
import time
from functools import partial
from statistics import median

import torch

import cula_kernels

HEADS, SIZE, LENGTH, BATCH, DRAFTS = 8, 128, 8192, 8, 4
BURSTS, CALLS = 21, 20
WAYS = ("repeated", "new size", "compiled", "with backward", "on one thread")
FUNCTIONS = [
    *("chunk_kda", "chunk_gated_delta_rule", "chunk_lightning_attn"),
    *("fused_recurrent_kda", "fused_recurrent_gated_delta_rule", "fused_recurrent_lightning_attn"),
    *(
        f"{family}_{kind}"
        for kind in ("prefill", "decode", "verify")
        for family in ("kda", "gdn", "lightning")
    ),
    "commit_drafts",
]
_FLAGS = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")


def _randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def _tokens(name, batch, length):
    """Those that have an axis of tokens, and the other arguments of that function's recurrence."""
    tokens = {each: _randn(batch, length, HEADS, SIZE) for each in "qkv"}
    if "lightning_attn" in name:
        return tokens, {"layer_idx": 12, "num_layers": 24}
    if "lightning" in name:
        return tokens, {"g_gamma": -torch.rand(HEADS, device="cuda")}
    channels = (SIZE,) if "kda" in name else ()
    tokens |= {"g": _randn(batch, length, HEADS, *channels), "beta": _randn(batch, length, HEADS)}
    gate = {"A_log": _randn(HEADS).float(), "dt_bias": _randn(HEADS, *channels).float().flatten()}
    return tokens, gate | dict.fromkeys(_FLAGS, True) | ({"lower_bound": -5.0} if channels else {})


def _pool(sequences):
    state = torch.zeros(BATCH, HEADS, SIZE, SIZE, device="cuda")
    return {"state": state}, {"indices": torch.arange(sequences, device="cuda").int()}


def calls_of(name, count):
    """The keywords of that many calls, each of another size than the one before."""
    if name.startswith("chunk_") or name.endswith("_prefill"):
        tokens, others = _tokens(name, 1, LENGTH)
        others |= {"cu_seqlens": torch.tensor([0, LENGTH], device="cuda").int()}
        pool, rows = _pool(1)
        others |= {"output_final_state": True} if name.startswith("chunk_") else pool | rows
        return [others | {key: x[0, i:][None] for key, x in tokens.items()} for i in range(count)]
    others, rows = _pool(BATCH)
    if name == "commit_drafts":
        rows |= {"drafts": _randn(BATCH, DRAFTS, HEADS, 3 * SIZE).float(), "counts": rows["indices"] % DRAFTS}
    else:
        tokens, gate = _tokens(name, BATCH, DRAFTS if name.endswith("_verify") else 1)
        if name.startswith("fused_"):
            others, rows = {"output_final_state": True}, {"initial_state": others["state"]}
        others, rows = others | gate, rows | tokens
    return [others | {key: x[: 1 + i % BATCH] for key, x in rows.items()} for i in range(count)]


def _with_backward(function, call):
    leaves = {
        key: x.detach().requires_grad_()
        for key, x in call.items()
        if torch.is_tensor(x) and x.is_floating_point()
    }
    forward, inputs, do = (
        partial(function, **call | leaves),
        list(leaves.values()),
        torch.randn_like(call["v"]),
    )
    return lambda: torch.autograd.grad(forward()[0], inputs, do)


def _compiled(function, call):
    torch.compiler.reset()
    return torch.compile(lambda: function(**call), fullgraph=True)


def host_us(name, way):
    """None for the backward pass of a function that has none."""
    function, count = getattr(cula_kernels, name), (BURSTS + 1) * CALLS
    if way == "new size":
        steps = [partial(function, **call) for call in calls_of(name, count)]
    elif way in WAYS[3:] and not name.startswith("chunk_"):
        return None
    else:
        make = {"repeated": lambda f, call: partial(f, **call), "compiled": _compiled}.get(
            way, _with_backward
        )
        steps = [make(function, calls_of(name, 1)[0])] * count
    times = []
    for first in range(0, count, CALLS):
        burst = steps[first : first + CALLS]
        torch.cuda.synchronize()
        with torch.autograd.set_multithreading_enabled(way != "on one thread"):
            start = time.perf_counter()
            for step in burst:
                step()
            times.append((time.perf_counter() - start) / CALLS * 1e6)
    return median(times[1:])


if __name__ == "__main__":
    print(f"| Microseconds | {' | '.join(map(str.capitalize, WAYS))} |\n{'|---' * (len(WAYS) + 1)}|")
    for name in sys.argv[1:] or FUNCTIONS:
        figures = (host_us(name, way) for way in WAYS)
        print(
            f"| `{name}` | {' | '.join('' if each is None else f'{each:.1f}' for each in figures)} |",
            flush=True,
        )
