"""CPU tensors that pass for CUDA ones: their devices, and moves to and from the card."""

# ruff: noqa: E402

import numpy
import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from torch import zeros as imported_earlier

from cula_core.posing.card import Card
from cula_core.posing.pose import posing_as

CUDA = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def posed():
    with posing_as(Card.typical("sm_90a"), "tested"):
        yield


def test_a_device_is_the_first_cuda_one():
    device = (torch.ones(2, device="cuda") * 2).device
    assert (device.type, device.index, str(device), repr(device)) == ("cuda", 0, "cuda:0", repr(CUDA))
    assert [device == CUDA, CUDA == device, device in {CUDA}, device != CUDA] == [True, True, True, False]  # noqa: SIM300
    assert device not in (torch.device("cpu"), torch.device("cuda", 1), None)
    assert (torch.device("cpu").type, torch.zeros(1, device="meta").device.type) == ("cpu", "meta")


def test_every_function_takes_it():
    device = torch.ones(2).device
    made = [imported_earlier(2, device=device), torch.fft.fftfreq(2, device=device)]
    made += [torch.ones(2, device=each) for each in (str(device), device.type, device.index)]
    made += [torch.randn(2, device=device, generator=torch.Generator(device)), torch.ones(2).to(0)]
    assert torch.nn.Linear(2, 1, device=device)(torch.stack(made)).shape == (7, 1)


def test_a_file_loads_onto_it(tmp_path):
    torch.save(x := torch.ones(2, device="cuda"), tmp_path / "x")
    with torch.cuda.device(x.device), torch.cuda.stream(torch.cuda.ExternalStream(0)):
        assert all(torch.equal(torch.load(tmp_path / "x", map_location=to), x) for to in ("cuda", x.device))


def host():
    return torch.ones(4)


def card():
    return torch.ones(4, device="cuda")


def by_default():
    with torch.device("cuda"):
        return torch.ones(4)


def is_shared(source, move):
    move(source).zero_()
    return not source.any()


TO_CARD = [
    lambda x: x.cuda(),
    lambda x: x.to("cuda:0", torch.float32),
    lambda x: x.to(device=CUDA),
    lambda x: torch.as_tensor(x, device="cuda"),
]
TO_HOST = [lambda x: x.cpu(), lambda x: x.to("cpu")]
TO_ANOTHER = [lambda x: x.to(card().device), lambda x: x.to(card())]


@pytest.mark.parametrize(
    ("make", "copies", "stays"),
    [
        (host, TO_CARD + TO_ANOTHER, TO_HOST),
        (lambda: card().cpu()[1:], TO_CARD + TO_ANOTHER, TO_HOST),
        (card, TO_HOST, TO_CARD + TO_ANOTHER),
        (by_default, TO_HOST, TO_CARD + TO_ANOTHER),
        (lambda: torch.ones_like(host().cuda()).clone()[1:], TO_HOST, TO_CARD + TO_ANOTHER),
        (lambda: host() * 2, TO_CARD, []),
        (lambda: card() * 2, TO_HOST, TO_ANOTHER),
    ],
)
def test_a_move_copies_just_when_it_changes_sides(make, copies, stays):
    assert [is_shared(make(), move) for move in copies + stays] == [False] * len(copies) + [True] * len(stays)


def test_an_array_is_copied_to_the_card():
    assert not is_shared(numpy.ones(4), lambda x: torch.as_tensor(x, device="cuda"))


def test_gradients_flow_through_a_copy():
    x = torch.ones(2, requires_grad=True)
    (x.cuda().cpu() * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]


def plus_one(x):
    return torch.ones_like(x) + x + torch.zeros(1, device=x.device) + x.new_zeros(1).clone()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "transform",
    [
        torch.jit.script,
        torch.vmap,
        lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
    ],
)
def test_torchs_transforms_work(transform):
    assert transform(plus_one)(torch.ones(2, 1, device="cuda")).tolist() == [[2], [2]]
