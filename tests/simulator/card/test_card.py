"""The simulator gives what an H100 gave. record.py made the card's side."""

import numpy as np
import pytest

import cula_core
from cula_core.simulator import HazardError, dismiss
from tests.simulator import support  # noqa: F401
from tests.simulator.card import batches, copies, record
from tests.simulator.card.instructions import FAMILIES
from tests.simulator.card.machines import RefusedError, launch_on_simulator

CARD = record.read()

# The ISA's bounds: units in the last place, relative error and absolute error.
BOUNDS = {
    "div": (2, 0, 0),
    "rcp": (1, 0, 0),
    "sqrt": (0, 2**-23, 0),
    "rsqrt": (0, 2**-22.9, 0),
    "ex2": (2, 0, 0),
    "lg2": (0, 2**-22, 2**-22),
    "sin": (0, 0, 2**-20.5),
    "cos": (0, 0, 2**-20.5),
    "tanh": (0, 2**-11, 0),
}
LAST_PLACE = (1, 0, 0)
"""For halves, and for fp64. It is within the ISA's bounds, where it gives any."""


@pytest.fixture(params=[False, True], ids=["forward", "reverse"])
def simulated(request):
    """The forms share their scratch memory without regard to order."""
    with cula_core.simulate("sm_90a", ignore="all", reverse=request.param):
        yield


def numbers(words, element):
    if element == "bf16":
        return numbers(words << np.uint64(16), "f32")
    size = int(element[1:]) // 8
    return words.astype(f"u{size}").view(f"f{size}").astype(np.float64)


def is_close(form, ours):
    kind = batches.results(form)[0][2:]
    element, both = kind.removesuffix("x2"), np.stack([ours, np.array(CARD[form], np.uint64)])
    if element != kind:
        both = np.hstack([both & np.uint64(0xFFFF), both >> np.uint64(16)])
    places, relative, absolute = BOUNDS[form.partition(".")[0]] if element == "f32" else LAST_PLACE
    if element == "f64" and "ftz" in form:
        places <<= 32  # It gives only the upper word.
    with np.errstate(invalid="ignore"):
        mine, theirs = numbers(both, element)
        near = abs(mine - theirs) <= np.maximum(relative * abs(mine), absolute)
    near |= both.max(0) - both.min(0) <= places
    return all(near & np.isfinite(theirs) | (mine == theirs) | np.isnan(mine) & np.isnan(theirs))


@pytest.mark.parametrize("family", FAMILIES)
def test_instructions(family, simulated):
    def agrees(form, rows):
        if record.is_approximate(form):
            return is_close(form, rows[0])
        return record.summary_of_form(form, rows) == CARD[form]

    ran = batches.run(FAMILIES[family], launch_on_simulator)
    assert [form for form, rows in ran.items() if not agrees(form, rows)] == []


def test_copies_through_tensor_maps():
    def agrees(copy):
        expected = CARD[str(copy)]
        try:
            return record.summary_of_copy(copy, copies.run(copy, launch_on_simulator)) == expected
        except RefusedError as error:
            return str(error) == expected
        except HazardError as error:
            dismiss(error)
            return expected in ("CUDA_ERROR_ILLEGAL_INSTRUCTION", "CUDA_ERROR_MISALIGNED_ADDRESS")

    with cula_core.simulate("sm_90a", ignore="all"):
        every = (*copies.SEEDED, *copies.STEPPED, *copies.DOUBTFUL)
        assert [each for each in every if not agrees(each)] == []
