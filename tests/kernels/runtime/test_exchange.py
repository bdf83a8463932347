"""Where the ranks' messages lie."""

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from cula_kernels.runtime.exchange import sending_device  # noqa: E402


@pytest.mark.parametrize(
    ("backends", "device"),
    [
        ("cuda:nccl", "cuda:1"),  # what `nccl` gives, and a plain `init_process_group()` where there is a GPU
        ("cpu:gloo,cuda:nccl", "cuda:1"),
        ("cpu:gloo,cuda:gloo", "cpu"),
        ("cpu:gloo", "cpu"),
    ],
)
def test_messages_lie_where_the_group_has_a_backend_that_sends(backends, device, monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_backend", lambda _: "undefined")
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: backends)
    assert str(sending_device(None, torch.device("cuda", 1))) == device
