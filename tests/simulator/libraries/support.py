import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)


def random(*shape, dtype=torch.bfloat16, scale=1.0):
    """Made on the CPU, so that a GPU and the simulator get the same numbers."""
    return (scale * torch.randn(*shape)).to(dtype).cuda()


def need(*majors):
    if torch.cuda.get_device_capability()[0] not in majors:
        pytest.skip(f"is for compute capability {' or '.join(map(str, majors))}")


def assert_near(actual, expected, error=0.004):
    """In relative RMS, for each row too. Rounding to bf16 alone gives 0.0017."""
    assert expected.dtype == torch.float64
    squares, size = (actual.double() - expected).square(), expected.square().mean()
    assert (squares.mean() / size).sqrt() < error
    assert (squares.mean(-1) / expected.square().mean(-1).clamp(min=size)).sqrt().max() < 5 * error
