"""The gradients of a prefill call, and autograd through the float64 recurrence to judge them."""

import torch

from tests.kernels.prefill_cases import reference, relative_rms, run

LIMITS = dict.fromkeys(("q", "k", "v", "dt_bias", "initial_state"), 0.008) | dict.fromkeys(
    ("g", "beta", "A_log"), 0.02
)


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


def errors(found, expected, call=None):
    """Relative, but for gradients that should be all zeros.

    With few heads, a gate's parameter gets a few sums over all tokens, which may nearly cancel by chance. Given the
    `call`, the error of such a sum is taken relative to at least the size that a sum of its terms usually has.
    """
    measured = {
        name: relative_rms(found[name], x) if x.any() else float(found[name].abs().max())
        for name, x in expected.items()
    }
    for name in ("A_log", "dt_bias"):
        if call and name in found and found[name].numel() < 8 and expected[name].any():
            usual = float(expected["g"].norm())
            if name == "A_log" and call.get("lower_bound") and call.get("dt_bias") is not None:
                usual *= float(call["dt_bias"].square().mean() + 1) ** 0.5  # its terms are dg (g + dt_bias)
            measured[name] *= min(1, float(expected[name].norm()) / usual)
    return measured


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
    measured = errors(found, gradients(call, seeds, reference), call)
    assert {name: error for name, error in measured.items() if not error <= limits_for(found)[name]} == {}, (
        measured
    )
    return found
