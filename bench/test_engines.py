"""A whole layer of vLLM, with our plugin and stock. The plugin is to be no slower on any row."""

import pytest

from cula_core.dsl.target import has_gpu
from tests.engines.worker import engine

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.engine,
    pytest.mark.skipif(not has_gpu(), reason="needs a CUDA GPU"),
]

STEPS = {"prefill": (1, 8192), "decode-1": (1, 1), "decode-64": (64, 1), "decode-256": (256, 1)}
"""The sequences, and the tokens of each."""


@pytest.fixture(scope="module")
def vllm():
    with engine("vllm==0.36.0", "bench.vllm_layers", "card", CULA_VLLM="1", VLLM_HOST_IP="127.0.0.1") as call:
        yield call


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("model", ["qwen3.5", "kimi"])
def test_a_layer(vllm, model, step):
    ours, stock = (vllm("microseconds", model, *STEPS[step], is_stock) for is_stock in (False, True))
    print(f"{model}, {step}: {ours:.1f} us with the plugin, and {stock:.1f} us stock")
    assert ours <= stock
