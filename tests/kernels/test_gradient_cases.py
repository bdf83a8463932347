"""The judge of gradients forgives a sum that cancels, and nothing else."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from tests.kernels.gradient_cases import LIMITS, errors, gradients, seeds_for
from tests.kernels.prefill_cases import make_call, reference


@pytest.mark.parametrize(("fault", "passes"), [(0.003, True), (0.1, False)])
def test_an_error_counts_by_the_usual_size_of_a_sum_that_cancels(fault, passes):
    torch.manual_seed(0)
    call = make_call("gdn", 30, heads=1, sizes=(8, 8), dtype=torch.float64, shift=-3, device="cpu")
    draws = [seeds_for(call) for _ in range(20)]
    sums = torch.cat([gradients(call, each, reference)["A_log"] for each in draws])
    weight = 0.999 * float(sums[0] / sums[1])
    seeds = [a - weight * b for a, b in zip(*draws[:2], strict=True)]
    expected = gradients(call, seeds, reference)
    found = expected | {"A_log": expected["A_log"] + fault * sums.std() * (1 + weight**2) ** 0.5}
    assert errors(found, expected)["A_log"] > LIMITS["A_log"]
    assert (errors(found, expected, call, seeds)["A_log"] <= LIMITS["A_log"]) == passes


def test_a_sum_that_should_be_zero_is_not_forgiven():
    torch.manual_seed(0)
    call = make_call("gdn", 30, heads=1, sizes=(8, 8), dtype=torch.float64, shift=-3, device="cpu")
    found, expected = {"A_log": torch.ones(1)}, {"A_log": torch.zeros(1)}
    assert errors(found, expected, call, seeds_for(call)) == {"A_log": 1}
