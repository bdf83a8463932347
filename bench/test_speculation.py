"""Four draft tokens for each of 64 sequences, beside a bare read of the states and fla-core's state per token."""

# ruff: noqa: E402

from functools import partial

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

from bench.device_clock import CLOCK, hold_to_target
from bench.serving import GATE, HEADS, SIZE, gdn_tokens, lightning_tokens, pools, shuffled, tokens
from cula_kernels import commit_drafts, gdn_verify, kda_verify, lightning_verify

pytestmark = [pytest.mark.gpu, pytest.mark.benchmark(timer=CLOCK), pytest.mark.filterwarnings("default")]

BATCH, DRAFTS = 64, 4
MOST_READS = 1.3
LEAST_GAIN = 1.5


@pytest.fixture(params=["kda", "gdn", "lightning"])
def verify(request):
    if request.param == "kda":
        return partial(kda_verify, **tokens(BATCH, DRAFTS), **GATE)
    if request.param == "gdn":
        return partial(gdn_verify, **gdn_tokens(BATCH, DRAFTS))
    return partial(lightning_verify, **lightning_tokens(BATCH, DRAFTS))


def fla_snapshots():
    """Only fla's KDA kernel can store a state per token, so it stands for every family."""
    x = tokens(BATCH, DRAFTS)
    step = partial(
        pytest.importorskip("fla.ops.kda.fused_recurrent").fused_recurrent_kda_fwd,
        **x,
        **GATE,
        initial_state=torch.randn(BATCH * DRAFTS, HEADS, SIZE, SIZE, device="cuda"),
        ssm_state_indices=shuffled(BATCH * DRAFTS).view(BATCH, DRAFTS),
        num_accepted_tokens=torch.full((BATCH,), DRAFTS, dtype=torch.int32, device="cuda"),
        state_v_first=True,
        out=torch.empty_like(x["v"]),
    )
    return [step]


def test_verify(benchmark, verify):
    benchmark.extra_info["read_us"] = read = CLOCK.median_us([pool.sum for pool in pools(BATCH)])
    calls = [partial(verify, state=pool, indices=shuffled(BATCH)) for pool in pools(BATCH)]
    benchmark.pedantic(CLOCK.replayer(calls), rounds=50, warmup_rounds=5)
    hold_to_target(benchmark, MOST_READS * read)


@pytest.mark.parametrize("length", [8, 16])
def test_verify_of_binary_trees(benchmark, length):
    parents = ((torch.arange(length, device="cuda") - 1) // 2).repeat(BATCH, 1)
    verify = partial(kda_verify, **tokens(BATCH, length), **GATE, parents=parents, indices=shuffled(BATCH))
    benchmark.pedantic(CLOCK.replayer([partial(verify, state=pool) for pool in pools(BATCH)]), rounds=50)


def test_verify_and_commit(benchmark, verify):
    benchmark.extra_info["fla_us"] = fla = CLOCK.median_us(fla_snapshots())
    indices = shuffled(BATCH)
    counts = torch.full_like(indices, DRAFTS)

    def step(pool):
        commit_drafts(verify(state=pool, indices=indices)[1], pool, indices, counts)

    benchmark.pedantic(
        CLOCK.replayer([partial(step, pool) for pool in pools(BATCH)]), rounds=50, warmup_rounds=5
    )
    hold_to_target(benchmark, fla / LEAST_GAIN)
