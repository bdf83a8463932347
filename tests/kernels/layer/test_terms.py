"""The sum of a parameter's terms."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from cula_kernels.runtime.launch import card_of
from cula_kernels.runtime.terms import Summing

pytestmark = pytest.mark.gpu


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize(("count", "columns"), [(0, 5), (1, 1030), (16, 3), (17, 513), (700, 40), (9000, 3)])
def test_every_term_counts_once(count, columns):
    """The sums of these integers are exact in any order. Their neighbours in memory stay as they were."""
    torch.manual_seed(0)
    terms = torch.randint(-99, 100, (count, 3, columns), device="cuda").float()
    sums = torch.full((columns + 1, 3), torch.nan, device="cuda")
    Summing(card_of(terms), torch.float32).into([(sums[:-1, :2].T, terms[:, 1:])])
    assert torch.equal(sums[:-1, :2].T, terms[:, 1:].sum(0))
    assert sums[-1].isnan().all()
    assert sums[:, 2].isnan().all()


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize(
    "shapes", [((700, 3, 40), (9000, 1, 3)), ((1, 1, 1), (17, 2, 1030)), ((0, 1, 4),) * 2]
)
def test_parameters_of_any_shapes_and_dtypes_share_a_launch(shapes):
    torch.manual_seed(0)
    terms, dtypes = (
        [torch.randint(-99, 100, each, device="cuda").float() for each in shapes],
        (torch.half, torch.float),
    )
    sums = [x.new_full(x.shape[1:], torch.nan, dtype=dtype) for x, dtype in zip(terms, dtypes, strict=True)]
    Summing(card_of(terms[0]), *dtypes).into(zip(sums, terms, strict=True))
    for found, each in zip(sums, terms, strict=True):
        assert torch.equal(found, each.sum(0).to(found.dtype))
