"""A whole layer of each engine, with our plugin and stock. The plugin is to be no slower on any row."""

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


@pytest.fixture(scope="module", params=["vllm==0.36.0", "sglang==1.0.1"])
def call(request):
    module = f"bench.{request.param.partition('==')[0]}_layers"
    with engine(request.param, module, "card", CULA_VLLM="1", VLLM_HOST_IP="127.0.0.1") as call:
        yield call


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("model", ["qwen3.5", "kimi"])
def test_a_layer(call, model, step):
    (ours, our_kernels), (stock, kernels) = (
        call("measure", model, *STEPS[step], each) for each in (False, True)
    )
    for who, total, parts in (("the plugin", ours, our_kernels), ("stock", stock, kernels)):
        shares = ", ".join(f"{name[:48]} {us:.1f}" for name, us in parts.most_common() if us > total / 50)
        print(f"\n{model}, {step}, {who}: {total:.1f} us. {shares}")
    assert [any("cula_kernels" in name for name in each) for each in (our_kernels, kernels)] == [True, False]
    assert ours <= stock
