"""Decode at H = HV = 64, K = V = 128, beside fla-core and a bare pass over the states."""

# ruff: noqa: E402

from dataclasses import replace
from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

from bench.device_clock import CLOCK, hold_to_target
from bench.serving import GATE, SIZE, lightning_tokens, pools, shuffled, tokens
from cula_core.dsl.target import arch_of
from cula_kernels import fused_recurrent_kda, kda_decode, lightning_decode
from cula_kernels.kda import decode
from cula_kernels.kda.decode import KdaTokenRule
from cula_kernels.recurrent.decode import DecodeKernel
from cula_kernels.runtime.launch import compiled

pytestmark = pytest.mark.gpu

DEVICE_TARGETS_US = {1: 4.3, 16: 47, 256: 730}
HOST_TARGET_US = 15
VARIANT = replace(decode.EXAMPLE, rule=KdaTokenRule("bounded", l2norm=True, beta_ceiling=0))


def cula(batch):
    x = tokens(batch)
    step = partial(kda_decode, **x, **GATE, indices=shuffled(batch), out=torch.empty_like(x["v"]))
    return [partial(step, state=pool) for pool in pools(batch)]


def cula_no_overlap(batch):
    x, states, indices = tokens(batch), pools(batch), shuffled(batch)
    arch = arch_of(*torch.cuda.get_device_capability())
    launch = compiled(DecodeKernel, VARIANT, False, arch=arch)  # no overlap
    token = [x[name] for name in ("q", "k", "v", "g", "beta")]
    rest = (x["A_log"], x["dt_bias"], torch.empty_like(x["v"]), SIZE**-0.5, GATE["lower_bound"], None)
    return [partial(launch, *token, pool, indices, *rest) for pool in states]


def fla_pool(batch):
    x = tokens(batch)
    step = partial(
        pytest.importorskip("fla.ops.kda.fused_recurrent").fused_recurrent_kda_fwd,
        **x,
        **GATE,
        ssm_state_indices=shuffled(batch),
        state_v_first=True,
        out=torch.empty_like(x["v"]),
    )
    return [partial(step, initial_state=pool) for pool in pools(batch)]


def fla_public(batch):
    """Each call returns a new state. All are kept, so that no two calls write the same memory."""
    fla = pytest.importorskip("fla.ops.kda")
    step = partial(fla.fused_recurrent_kda, **tokens(batch), **GATE, output_final_state=True)
    kept = []
    return [lambda pool=pool: kept.append(step(initial_state=pool)) for pool in pools(batch)]


def cula_lightning(batch):
    x = lightning_tokens(batch)
    step = partial(lightning_decode, **x, indices=shuffled(batch), out=torch.empty_like(x["v"]))
    return [partial(step, state=pool) for pool in pools(batch)]


def fla_lightning(batch):
    fla = pytest.importorskip("fla.ops.simple_gla")
    step = partial(fla.fused_recurrent_simple_gla, **lightning_tokens(batch), output_final_state=True)
    kept = []
    return [lambda pool=pool: kept.append(step(initial_state=pool)) for pool in pools(batch)]


def torch_negate(batch):
    """The same traffic with no recurrence: every state is read and written in place."""
    return [pool.neg_ for pool in pools(batch)]


@pytest.mark.filterwarnings("default")  # fla and Triton warn on import
@pytest.mark.benchmark(timer=CLOCK)
@pytest.mark.parametrize(
    "kernel", [cula, cula_no_overlap, fla_pool, fla_public, cula_lightning, fla_lightning, torch_negate]
)
@pytest.mark.parametrize("batch", DEVICE_TARGETS_US)
def test_device_time(benchmark, batch, kernel):
    benchmark.group = f"GPU time a call, batch {batch}"
    benchmark.pedantic(CLOCK.replayer(kernel(batch)), rounds=50, warmup_rounds=5)
    if kernel in (cula, cula_lightning):
        hold_to_target(benchmark, DEVICE_TARGETS_US[batch])


@pytest.mark.benchmark(group="host time an eager call")
@pytest.mark.parametrize("output", ["given", "allocated"])
def test_host_time(benchmark, output):
    """At batch 1 the GPU keeps up with the host, so the launch queue never fills."""
    q, k, v, g, beta, a_log, dt_bias = tokens(1).values()
    pool, indices = pools(1)[0], shuffled(1)
    out = torch.empty_like(v) if output == "given" else None

    def call():
        kda_decode(
            q,
            k,
            v,
            g,
            beta,
            pool,
            indices,
            A_log=a_log,
            dt_bias=dt_bias,
            lower_bound=-5.0,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            out=out,
        )

    benchmark.pedantic(call, rounds=200, iterations=200, warmup_rounds=20)
    hold_to_target(benchmark, HOST_TARGET_US)


@pytest.mark.benchmark(group="host time an eager call")
@pytest.mark.parametrize("output", ["given", "allocated"])
def test_host_time_of_lightning(benchmark, output):
    q, k, v, g_gamma = lightning_tokens(1).values()
    pool, indices = pools(1)[0], shuffled(1)
    out = torch.empty_like(v) if output == "given" else None
    call = partial(lightning_decode, q, k, v, g_gamma, pool, indices, out=out)
    benchmark.pedantic(call, rounds=200, iterations=200, warmup_rounds=20)
    hold_to_target(benchmark, HOST_TARGET_US)


@pytest.mark.benchmark(group="host time an eager call")
def test_host_time_of_the_recurrent_function(benchmark):
    """What a model that calls fla spends on each layer and token."""
    states = {"initial_state": pools(1)[0][:1], "output_final_state": True}
    call = partial(fused_recurrent_kda, **tokens(1), **GATE, **states)
    benchmark.pedantic(call, rounds=100, iterations=200, warmup_rounds=10)


@pytest.mark.filterwarnings("default")
@pytest.mark.benchmark(group="host time an eager call")
def test_host_time_of_fla(benchmark):
    benchmark.pedantic(fla_pool(1)[0], rounds=20, iterations=200, warmup_rounds=2)
