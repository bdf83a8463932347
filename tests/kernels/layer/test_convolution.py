"""`causal_conv1d` and its gradients, against float64."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from cula_core.errors import ArgumentError
from cula_kernels import causal_conv1d
from cula_kernels.runtime.convolving import Convolving
from tests.kernels.layer_cases import assert_as_exact, convolution, differentiated

pytestmark = [pytest.mark.gpu, pytest.mark.simulated("sm_90a")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def make_call(length, batch=1, channels=520, width=4, bounds=None, dtype=torch.bfloat16):
    sequences = batch if bounds is None else len(bounds) - 1
    call = {
        "x": randn(batch, length, channels, dtype=dtype),
        "weight": randn(channels, width, dtype=torch.float32),
        "bias": randn(channels, dtype=dtype),
        "initial_state": randn(sequences, channels, width, dtype=dtype),
        "output_final_state": True,
        "activation": "silu",
    }
    return call if bounds is None else call | {"cu_seqlens": torch.tensor(bounds, device="cuda")}


def check(call):
    final = torch.randn_like(call["initial_state"]) if call.get("output_final_state") else None
    return assert_as_exact(causal_conv1d, convolution, call, (torch.randn_like(call["x"]), final))


@pytest.mark.parametrize(("length", "batch"), [(1, 3), (2, 1), (4, 2), (13, 1), (16, 1), (17, 2), (100, 2)])
def test_rows_of_any_length(length, batch):
    check(make_call(length, batch))


def test_no_tokens_leave_the_initial_state():
    call = make_call(0, 2)
    found = check(call)
    assert torch.equal(found[1], call["initial_state"])


@pytest.mark.parametrize(
    "bounds",
    [[0, 1, 1, 3, 40, 44, 77], [5, 31, 32, 60], [0, 30, 0, 0], [0, 50, 20, 900], [0, 0]],
    ids=["ragged", "tokens outside", "padded with zeros", "falling and past the end", "nothing"],
)
def test_packed_sequences(bounds):
    call = make_call(77, bounds=bounds)
    call["x"][0, min(max(bounds), 77) :] = call["x"][0, : bounds[0]] = torch.nan
    check(call)


@pytest.mark.parametrize("count", [256, 257, 700])
def test_more_sequences_than_a_warp_looks_through(count):
    lengths = torch.randint(0, 4, (count,)) * torch.randint(0, 9, (count,))
    check(make_call(int(lengths.sum()), channels=8, bounds=[0, *lengths.cumsum(0).tolist()]))


def test_the_longest_runs_give_the_same_bits_as_the_shortest(monkeypatch, unprepared):
    call, cut = make_call(300, channels=8, bounds=[0, 7, 270, 300]), Convolving.cut
    seeds, spans = (torch.randn_like(call["x"]), None), []
    short = differentiated(causal_conv1d, call, seeds)

    def longest(convolving, tensors, longest, resident, lag=0):
        spans.append(found := cut(convolving, tensors, longest, 0, lag))
        return found

    unprepared.clear()
    monkeypatch.setattr(Convolving, "cut", longest)
    long = assert_as_exact(causal_conv1d, convolution, call, seeds)
    assert [span for *_, span in spans] == [64, 157]
    assert all(torch.equal(short[name], long[name]) for name in (0, "x", "initial_state"))


@pytest.mark.parametrize(("width", "dtype"), [(2, torch.float16), (3, torch.float32), (8, torch.bfloat16)])
def test_other_widths_and_dtypes(width, dtype):
    check(make_call(30, width=width, channels=260, bounds=[0, 2, 30], dtype=dtype))


def test_a_residual_and_no_activation_bias_or_state():
    call = make_call(21, 2)
    check({"x": call["x"], "weight": call["weight"], "residual": torch.randn_like(call["x"])})


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x, x], 2)[..., : x.shape[2]],
        lambda x: torch.cat([x[..., :1], x], 2)[..., 1:],
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    ],
    ids=["channels first", "in a wider tensor", "misaligned", "batch within"],
)
def test_strided_tensors_give_the_same_bits(layout):
    call = make_call(19, 2)
    seeds = torch.randn_like(call["x"]), torch.randn_like(call["initial_state"])
    expected = differentiated(causal_conv1d, call, seeds)
    moved = {name: layout(call[name]) for name in ("x", "initial_state")}
    moved["weight"] = call["weight"].T.contiguous().T
    found = differentiated(causal_conv1d, call | moved, tuple(map(layout, seeds)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_new_length_or_batch_compiles_nothing(launches):
    for length, batch in ((9, 2), (40, 1), (3, 5)):
        causal_conv1d(**make_call(length, batch))
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: {"weight": None, "bias": None, "initial_state": None}, "weight is None"),
        (lambda call: {"weight": call["weight"][:, None]}, r"weight has shape \[520, 1, 4\].*weight\[:, 0\]"),
        (lambda call: {"x": call["x"][..., :518]}, "C a multiple of 4"),
        (
            lambda call: {"initial_state": call["initial_state"][..., 1:]},
            r"initial_state has shape.*\[N, C, W\]",
        ),
        (lambda call: {"activation": "sigmoid"}, "activation is 'sigmoid'; pass 'silu' or 'swish'"),
        (lambda call: {"residual": call["x"].float()}, "residual is torch.float32, but x is"),
        (lambda call: {"cu_seqlens": torch.tensor([0, 4], device="cuda")}, "with cu_seqlens it must be 1"),
        (lambda call: {"x": [1.0]}, "x is a list"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    call = make_call(5, 2)
    with pytest.raises(ArgumentError, match=f"causal_conv1d: .*{message}"):
        causal_conv1d(**call | change(call))
