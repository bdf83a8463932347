"""The gradients of a prefill call, and autograd through the float64 recurrence to judge them."""

from functools import partial

import torch

from tests.kernels.prefill_cases import comparable, make_call, reference, relative_rms, run

LIMITS = dict.fromkeys(("q", "k", "v", "dt_bias", "initial_state"), 0.008) | dict.fromkeys(
    ("g", "beta", "A_log"), 0.02
)
ENOUGH_HEADS = 16
"""`A_log`, and Gated DeltaNet's `dt_bias`, get one sum over all tokens for each head, and a sum may cancel.

The relative error of two such sums is past its limit in up to 8% of draws, and that of sixteen in under 0.1%.
"""

training_call = partial(make_call, heads=ENOUGH_HEADS)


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


def errors(found, expected):
    """Relative, but for gradients that should be all zeros."""
    return {
        name: relative_rms(found[name], x) if x.any() else comparable(found[name].abs().max())
        for name, x in expected.items()
    }


def assert_gradients_match(call, seeds=None, function=run, *, head_sums=True):
    """A test that needs fewer than `ENOUGH_HEADS` passes `head_sums=False`, and leaves those sums to other tests."""
    seeds = seeds or seeds_for(call)
    found = gradients(call, seeds, function)
    assert {name: (x.shape, x.dtype) for name, x in found.items()} == {
        name: (call[name].shape, call[name].dtype) for name in found
    }
    measured = errors(found, gradients(call, seeds, reference))
    if not head_sums:
        measured = {name: x for name, x in measured.items() if found[name].shape != (call["v"].shape[2],)}
    assert {name: error for name, error in measured.items() if not error <= LIMITS[name]} == {}, measured
    return found
