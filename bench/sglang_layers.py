"""Time one of SGLang's backends on a layer: its convolution and its recurrence. It runs in SGLang's process."""

from bench.device_clock import time_step
from tests.engines.sglang_life import OURS
from tests.engines.sglang_rig import Backend, Row

SIZES = {"qwen3.5": ("gdn", (16, 32)), "kimi": ("kda", (32, 32))}


def measure(model, sequences, tokens, is_stock):
    (kind, heads), mode = SIZES[model], "DECODE" if tokens == 1 else "EXTEND"
    backend = Backend(kind, () if is_stock else OURS, heads=heads, slots=sequences).build()
    batch = backend.batch([Row(1 + i, 100 * (tokens == 1), tokens) for i in range(sequences)], mode)
    inputs = backend.inputs(sequences * tokens, mode)
    return time_step(lambda: backend.forward(batch, inputs), in_graph=tokens == 1)
