"""Time one of vLLM's layers, with its projections. It runs in vLLM's process."""

import torch

from bench.device_clock import time_step
from tests.engines.host import DEVICE, DTYPE
from tests.engines.vllm_rig import Layer, Row, gdn, kimi

SIZES = {
    "qwen3.5": gdn(32, 64) | {"hidden_size": 2048},
    "kimi": kimi(64) | {"hidden_size": 2304},
}
"""The layer is one rank of two, so it has half of these heads."""


def measure(model, sequences, tokens, is_stock):
    """With all its custom ops, the stock norm is one kernel, as it is under `torch.compile`."""
    layer = Layer(model, is_stock, slots=2 * sequences + 2, sizes=SIZES[model], ops=["all"])
    assert layer.is_ours != is_stock
    x = torch.randn(sequences * tokens, SIZES[model]["hidden_size"], device=DEVICE, dtype=DTYPE)
    layer.forward(x, None)
    layer.bind()
    assert is_stock or layer.layer.cula_is_served
    metadata = layer.metadata([Row(1 + i, 100 * (tokens == 1), tokens) for i in range(sequences)])
    return time_step(lambda: layer.forward(x, metadata), in_graph=tokens == 1)
