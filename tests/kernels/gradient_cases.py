"""The gradients of a prefill call, and autograd through the float64 recurrence to judge them."""

import torch

from tests.kernels.prefill_cases import reference, relative_rms, run

LIMITS = dict.fromkeys(("q", "k", "v", "dt_bias", "initial_state"), 0.008) | dict.fromkeys(
    ("g", "beta", "A_log"), 0.02
)
DRAWS = 6


def seeds_for(call):
    """Random gradients for the output and the final state."""
    v, sizes = call["v"], (call["k"].shape[3], call["v"].shape[3])
    sequences = len(call["cu_seqlens"]) - 1 if "cu_seqlens" in call else len(v)
    shape = (sequences, v.shape[2], *sizes[:: -1 if call.get("state_v_first") else 1])
    return torch.randn_like(v), 0.1 * torch.randn(shape, device=v.device)


def gradients(call, seeds, function=run):
    """By name. A seed of None leaves its result out of the loss."""
    leaves = {name: call[name].detach() for name in LIMITS if call.get(name) is not None}
    leaves = {
        name: (x.double() if function is reference else x).requires_grad_() for name, x in leaves.items()
    }
    results = function(call | leaves)
    used = [(x, seed.to(x.dtype)) for x, seed in zip(results, seeds, strict=True) if seed is not None]
    outputs, seeds = zip(*used, strict=True)
    found = torch.autograd.grad(outputs, list(leaves.values()), seeds, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def errors(found, expected, call=None, seeds=None):
    """Relative, but for gradients that should be all zeros.

    With few heads, a gate's parameter gets a few sums over all tokens, and the signs of the seeds may make one cancel.
    Given the `call` and its `seeds`, such a gradient that is over its limit is judged by the size that it usually has.
    """
    measured = {
        name: relative_rms(found[name], x) if x.any() else float(found[name].abs().max())
        for name, x in expected.items()
    }
    sums = [name for name in ("A_log", "dt_bias") if name in found and found[name].numel() < 8]
    over = [name for name in sums if expected[name].any() and measured[name] > LIMITS["A_log"]]
    if call and over:
        draws = [gradients(call, with_other_signs(seeds), reference) for _ in range(DRAWS)]
        for name in over:
            usual = float(torch.stack([each[name] for each in draws]).norm()) / DRAWS**0.5
            measured[name] *= min(1, float(expected[name].norm()) / usual)
    return measured


def with_other_signs(seeds):
    return [x if x is None else x * torch.randn_like(x).sign() for x in seeds]


def limits_for(found):
    """A `dt_bias` of a few numbers gets a few sums, as `A_log` does, and so has its limit."""
    is_few = "dt_bias" in found and found["dt_bias"].numel() < 8
    return LIMITS | {"dt_bias": LIMITS["A_log"]} if is_few else LIMITS


def assert_gradients_match(call, seeds=None, function=run):
    seeds = seeds or seeds_for(call)
    found = gradients(call, seeds, function)
    assert {name: (x.shape, x.dtype) for name, x in found.items()} == {
        name: (call[name].shape, call[name].dtype) for name in found
    }
    measured = errors(found, gradients(call, seeds, reference), call, seeds)
    assert {name: error for name, error in measured.items() if not error <= limits_for(found)[name]} == {}, (
        measured
    )
    return found
