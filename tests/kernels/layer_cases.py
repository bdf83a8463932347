"""The convolution, the norm and a whole layer in float64, and a way to compare gradients with theirs."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from tests.kernels import prefill_cases
from tests.kernels.prefill_cases import family_of, relative_rms

ROUNDING = {torch.bfloat16: 0.002, torch.float16: 0.0003, torch.float32: 2e-6}
"""What one rounding to each dtype costs, with a little room."""


def convolution(
    x, weight, bias=None, residual=None, initial_state=None, activation=None, cu_seqlens=None, **_
):
    """The output and the final states of `causal_conv1d`."""
    (batch, length, channels), width = x.shape, weight.shape[1]
    spans = [(row, 0, length) for row in range(batch)]
    if cu_seqlens is not None:
        spans = [(0, *each) for each in pairwise(cu_seqlens.clamp(0, length).cummax(0).values.tolist())]
    y, finals = x.new_zeros(x.shape, dtype=torch.float64), []
    for n, (row, start, stop) in enumerate(spans):
        before = x.new_zeros(width, channels) if initial_state is None else initial_state[n].T
        inputs = torch.cat([before.double(), x[row, start:stop].double()])
        z = (inputs.unfold(0, width, 1)[1:] * weight.double()).sum(2) + (0 if bias is None else bias.double())
        z = F.silu(z) if activation else z
        y[row, start:stop] = z if residual is None else z + residual[row, start:stop].double()
        finals.append(inputs[-width:].T)
    return y, torch.stack(finals)


def norm(x, g, weight, bias, activation="swish", eps=1e-6):
    y = x.double() * (x.double().square().mean(-1, keepdim=True) + eps).rsqrt()
    y = y if weight is None else y * weight.double()
    y = y if bias is None else y + bias.double()
    return y if g is None else y * (torch.sigmoid if activation == "sigmoid" else F.silu)(g.double())


def with_layer(call, width=4):
    """A chunked or a prefill call with the keywords of a whole layer."""
    q, v = call["q"], call["v"]
    channels = 2 * q.shape[2] * q.shape[3] + v.shape[2] * v.shape[3]
    return call | {
        "conv_weight": torch.randn(channels, width, device=v.device) / 2,
        "conv_bias": torch.randn(channels, device=v.device).to(v.dtype) / 4,
        "output_gate": torch.randn_like(v),
        "norm_weight": 1 + torch.randn(v.shape[3], device=v.device) / 4,
    }


def convolved(call, initial_state=None):
    """`call` with q, k and v after the convolution, and that convolution's final states."""
    x = torch.cat([call[name].flatten(2) for name in "qkv"], 2)
    y, final = convolution(
        x, call["conv_weight"], call.get("conv_bias"), None, initial_state, "silu", call.get("cu_seqlens")
    )
    parts = y.split([call[name].shape[2] * call[name].shape[3] for name in "qkv"], 2)
    return call | {name: part.view(call[name].shape) for name, part in zip("qkv", parts, strict=True)}, final


def normed(call, o):
    if not call.keys() & {"output_gate", "norm_weight"}:
        return o
    activation = call.get("gate_activation", "silu" if family_of(call) == "gdn" else "sigmoid")
    weight = call["norm_weight"].view(-1, o.shape[3]) if "norm_weight" in call else None
    return norm(o, call.get("output_gate"), weight, None, activation, call.get("norm_eps", 1e-5))


def layer(**call):
    """The output and the final states of a chunked call with a layer's keywords."""
    o, final = prefill_cases.reference(convolved(call)[0])
    return normed(call, o), final


def differentiated(function, call, seeds, dtype=None):
    """The results by their places, and the gradients by their names. A seed of None leaves its result out."""
    leaves = {
        name: x.detach().to(dtype or x.dtype).requires_grad_()
        for name, x in call.items()
        if torch.is_tensor(x) and x.is_floating_point()
    }
    results = function(**call | leaves)
    results = results if isinstance(results, tuple) else (results,)
    used = {i: (x, seed) for i, (x, seed) in enumerate(zip(results, seeds, strict=True)) if seed is not None}
    outputs, seeds = zip(*((x, seed.to(x.dtype)) for x, seed in used.values()), strict=True)
    found = torch.autograd.grad(outputs, list(leaves.values()), seeds, materialize_grads=True)
    return {i: x.detach() for i, (x, _) in used.items()} | dict(zip(leaves, found, strict=True))


def assert_as_exact(function, exact, call, seeds):
    """Every result and gradient is the exact one, rounded once."""
    found, expected = differentiated(function, call, seeds), differentiated(exact, call, seeds, torch.float64)
    assert {name: x.shape for name, x in found.items()} == {name: x.shape for name, x in expected.items()}
    assert all(x.dtype == call[name].dtype for name, x in found.items() if name in call)
    errors = {name: relative_rms(found[name], x) for name, x in expected.items()}
    assert {name: x for name, x in errors.items() if not x <= ROUNDING[found[name].dtype]} == {}
    return found
