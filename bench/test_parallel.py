"""One rank's GPU time under context parallelism, for a million tokens in one sequence. It needs one GPU.

The rank is in the middle of the sequence. Its messages are left out, but not the products that compose them.
"""

# ruff: noqa: E402

from statistics import median

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if not torch.cuda.is_available():
    pytest.skip("needs a CUDA GPU", allow_module_level=True)

import cula_kernels
from cula_kernels.runtime import parallel
from cula_kernels.runtime.partition import CPContext, Part

pytestmark = pytest.mark.gpu
TOKENS, HEADS, SIZE = 2**20, 32, 128


def call_of(family, length):
    """With weak gates, so that no summary can stop early."""

    def randn(*shape):
        return torch.randn(1, length, *shape, device="cuda", dtype=torch.bfloat16)

    q, k = (randn(HEADS // 2 if family == "GDN" else HEADS, SIZE) for _ in "qk")
    call = {"q": q, "k": k, "v": randn(HEADS, SIZE)}
    if family == "Lightning":
        return cula_kernels.chunk_lightning_attn, call | {
            "layer_idx": 0,
            "num_layers": 1,
            "g_gamma": torch.zeros(HEADS, device="cuda"),
        }
    g = randn(HEADS, SIZE) if family == "KDA" else randn(HEADS)
    call |= {"g": -1e-4 * g.abs(), "beta": 0.01 * randn(HEADS).sigmoid(), "use_qk_l2norm_in_kernel": True}
    return cula_kernels.chunk_kda if family == "KDA" else cula_kernels.chunk_gated_delta_rule, call


def milliseconds(step):
    times = []
    for _ in range(6):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(), step(), end.record(), end.synchronize()
        times.append(start.elapsed_time(end))
    return median(times[1:])


@pytest.mark.parametrize("ranks", [8, 16, 32, 64])
@pytest.mark.parametrize("family", ["KDA", "GDN", "Lightning"])
def test_one_rank(family, ranks, monkeypatch):
    sent = []

    class Alone:
        def __init__(self, *_):
            pass

        def entry_states(self, summaries, blank):
            (own,) = summaries
            for _ in range((ranks - 1).bit_length()):
                sent.append(own.added.nbytes + own.transition.nbytes)
                own.after(own)
            sent.append(own.added.nbytes)
            return [own.added]

    monkeypatch.setattr(parallel, "Exchange", Alone)
    function, call = call_of(family, TOKENS // ranks)
    context = CPContext(None, "contiguous", (0, TOKENS // ranks), (Part(range(1), True, True),))
    leaves = [x.requires_grad_() for name, x in call.items() if torch.is_tensor(x) and name != "g_gamma"]
    do = torch.randn_like(call["v"])

    def step(**options):
        return torch.autograd.grad(function(**call, **options)[0], leaves, do)

    assert all(each.isfinite().all() for each in step(cp_context=context))
    mib, shared, alone = sum(sent) / 2**20, milliseconds(lambda: step(cp_context=context)), milliseconds(step)
    print(f"{family}, {ranks} ranks: {shared:.2f} ms, {alone:.2f} ms with no context, {mib:.0f} MiB sent")
