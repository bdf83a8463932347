"""The judge of gradients notices a small error in any one of them."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from tests.kernels.gradient_cases import LIMITS, assert_gradients_match, errors, training_call
from tests.kernels.prefill_cases import reference


@pytest.mark.parametrize("name", LIMITS)
def test_an_error_of_3_percent_fails(name):
    def faulty(call):
        call[name].register_hook(lambda gradient: 1.03 * gradient)
        return reference(call)

    torch.manual_seed(0)
    call = training_call("gdn", 5, sizes=(8, 8), device="cpu")
    assert_gradients_match(call, function=lambda call: reference(call))
    with pytest.raises(AssertionError):
        assert_gradients_match(call, function=faulty)


@pytest.mark.parametrize("exact", [0.0, 1.0])
def test_a_nan_after_a_right_value_fails(exact):
    expected = {"q": torch.ones(2), "k": torch.full((2,), exact)}
    with pytest.raises(AssertionError, match="the error is NaN"):
        errors(expected | {"k": torch.tensor([exact, torch.nan])}, expected)
