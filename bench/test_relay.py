"""A layer's forward pass with its kernels in turn and as a relay, and what the host's choice between them loses."""

# ruff: noqa: E402

from functools import partial
from itertools import product
from statistics import mean

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)
if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
    pytest.skip("needs a Hopper GPU", allow_module_level=True)

from bench.device_clock import CLOCK
from bench.test_layer import inputs, one_call
from cula_kernels.runtime import entry, relay

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("default")]

CASES = {
    "initial": (range(18, 43, 4), (700, 1500, 3000, 6000, 12000), 1.03),
    "strong": ((24, 28, 32, 40), (2048, 8192), 1.05),
}
"""By the gates: the heads, the tokens, and the most that the choice may take on average, against the better way."""


def both_ways(call, spare):
    """The microseconds in turn and as a relay, and whether the host would choose the latter."""
    choose, choices, times = relay.spare_processors, [], []
    for forced in (0, spare):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(entry, "prepared_calls", {})
            patch.setattr(relay, "spare_processors", lambda *x, n=forced: choices.append(choose(*x)) or n)
            times.append(CLOCK.median_us([call], rounds=3))
    return times, choices[0] > 0


@pytest.mark.parametrize("gates", CASES)
@pytest.mark.parametrize(("family", "group"), [("kda", 1), ("gdn", 2)])
def test_the_choice(family, group, gates):
    *shapes, limit = CASES[gates]
    processors, losses = torch.cuda.get_device_properties(0).multi_processor_count, []
    for heads, tokens, has_norm in product(*shapes, (True, False)):
        tensors = inputs(family, heads // group, heads, tokens)
        if gates == "strong":
            tensors["A_log"].zero_()
            tensors["dt_bias"].normal_()
        if not has_norm:
            del tensors["output_gate"], tensors["norm_weight"]
        times, is_relay = both_ways(partial(one_call, **tensors), processors - 2 * heads)
        losses.append(times[is_relay] / min(times))
        print(f"{tokens} x {heads}, {has_norm=}: {times[0]:.1f} in turn, {times[1]:.1f} relay, {is_relay=}")
    print(f"{family}, {gates} gates: {mean(losses):.3f} times the better way, and at most {max(losses):.3f}")
    assert mean(losses) <= limit
