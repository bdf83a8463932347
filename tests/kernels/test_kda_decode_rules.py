"""The rules that every kernel keeps, on ``kda_decode``."""

# ruff: noqa: E402

import pytest

import cula_core

torch = pytest.importorskip("torch", exc_type=ImportError)

from cula_kernels import kda_decode
from tests.kernels.kda_cases import assert_matches, cloned, make_call, reference

pytestmark = pytest.mark.gpu

TENSORS = ["q", "k", "v", "g", "beta", "state", "indices", "A_log", "dt_bias", "out"]


def assert_same_bits(call, other):
    assert torch.equal(kda_decode(**call), kda_decode(**other))
    assert torch.equal(call["state"], other["state"])


def shifted(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def spread(x):
    return x.new_empty(*x.shape, 2)[..., 0].copy_(x)


def odd_rows(x):
    return x.new_empty(*x.shape[:-1], x.shape[-1] + 1)[..., :-1].copy_(x)


def transposed(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


@pytest.mark.parametrize("view", [shifted, spread, odd_rows, transposed])
def test_any_view_gives_the_same_bits(view):
    for name in TENSORS:
        call = make_call()
        call["out"] = torch.full_like(call["v"], torch.nan)
        assert_same_bits(call, cloned(call) | {name: view(call[name].clone())})


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("extra", [0, 1, 4])
def test_slices_of_a_fused_projection(extra, batch):
    call = make_call(batch)
    parts = [call[name].flatten(2) for name in "qkv"]
    parts.append(parts[0][..., :extra])
    slices = torch.cat(parts, dim=-1).split([part.shape[-1] for part in parts], dim=-1)
    views = {name: x.view(call[name].shape) for name, x in zip("qkv", slices, strict=False)}
    assert_same_bits(call, cloned(call) | views)


@pytest.mark.parametrize("gap", [1, 4, 1000])
def test_pool_with_gaps_between_slots(gap):
    call = make_call()
    pool = call["state"]
    pages = torch.full((len(pool), pool[0].numel() + gap), 7.0, device="cuda")
    paged = pages[:, :-gap].view(pool.shape).copy_(pool)
    assert_same_bits(call, call | {"state": paged})
    assert (pages[:, -gap:] == 7).all()


def test_broadcast_gate():
    call = make_call()
    g = call["g"][..., :1].expand_as(call["g"])
    assert_same_bits(call | {"g": g.contiguous()}, cloned(call) | {"g": g})


def test_out_is_returned_and_nothing_around_it_is_written():
    call = make_call()
    expected = reference(call)
    frame = torch.full((7, 1, 6, 130), torch.nan, device="cuda", dtype=torch.bfloat16)
    out = frame[1:-1, :, 1:-1, 1:-1]
    assert kda_decode(**call, out=out) is out
    assert_matches(call, out, expected)
    assert frame.isnan().sum() == frame.numel() - out.numel()


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_padding_writes_zeros_and_touches_no_state(index_dtype):
    limits = torch.iinfo(index_dtype)
    wraps_to_one = 2**32 + 1 if index_dtype == torch.int64 else -2
    indices = [0, -1, 8, 7, limits.min, limits.max, wraps_to_one]
    padded = [1, 2, 4, 5, 6]
    call = make_call(7, slots=10)
    frame = call["state"]
    before = frame.clone()
    call |= {"state": frame[1:-1], "indices": torch.tensor(indices, dtype=index_dtype).cuda()}
    for name in ("q", "k", "v", "g", "beta"):
        call[name][padded] = torch.nan
    expected = reference(call)
    o = kda_decode(**call, out=torch.full_like(call["v"], torch.nan))
    assert_matches(call, o, expected)
    assert not o[padded].any()
    assert torch.equal(frame[[0, -1]], before[[0, -1]])


def test_empty_pool_is_all_padding():
    call = make_call()
    out = torch.full_like(call["v"], torch.nan)
    assert not kda_decode(**call | {"state": call["state"][:0]}, out=out).any()


def test_empty_batch():
    kda_decode(**make_call())
    call = make_call(0)
    before = call["state"].clone()
    assert kda_decode(**call).shape == (0, 1, 4, 128)
    assert torch.equal(call["state"], before)


def test_batch_past_the_limit_of_a_grid_axis():
    call = make_call(66_000, 1, 1, 64, 64)
    tail = {name: call[name][-3:] for name in ("q", "k", "v", "g", "beta", "indices")}
    other = cloned(call) | tail
    assert torch.equal(kda_decode(**call)[-3:], kda_decode(**other))


def test_offsets_past_32_bits():
    call = make_call(2, slots=2)
    call["indices"] = torch.tensor([1, 0], dtype=torch.int32, device="cuda")
    slots = 2**32 // call["state"][0].numel() + 2
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of free GPU memory")
    pool = torch.empty(slots, *call["state"].shape[1:], device="cuda")
    used = [slots // 2, slots - 1]
    pool[used] = call["state"]
    far = torch.empty(2, 2**32 // 2 + 4096, device="cuda", dtype=torch.bfloat16)
    q, v, out = far[:, :256].view(2, 1, 2, 128), *far[:, 256:1280].view(2, 2, 4, 128).split(1, 1)
    indices = torch.tensor(used[::-1], dtype=torch.int32, device="cuda")
    large = {"q": q.copy_(call["q"]), "v": v.copy_(call["v"]), "state": pool, "indices": indices}
    assert torch.equal(kda_decode(**call | large, out=out), kda_decode(**call))
    assert torch.equal(pool[used], call["state"])


def test_same_bits_on_every_run():
    call = make_call(32, 16, 32)
    for _ in range(10):
        assert_same_bits(cloned(call), cloned(call))


def test_runs_on_the_current_stream():
    """Each stream's input arrives late on that stream alone, so any other stream misses it."""
    calls = [make_call(), make_call()]
    expected = [reference(call) for call in calls]
    kda_decode(**make_call())
    outputs, late = [], [torch.zeros_like(call["v"]) for call in calls]
    torch.cuda.synchronize()
    for call, v in zip(calls, late, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            outputs.append(kda_decode(**call | {"v": v.copy_(call["v"])}))
    torch.cuda.synchronize()
    for call, o, wanted in zip(calls, outputs, expected, strict=True):
        assert_matches(call, o, wanted)


def test_runs_on_the_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    call = make_call(device="cuda:1")
    expected = reference(call)
    with torch.cuda.device(0):
        o = kda_decode(**call)
        assert torch.cuda.current_device() == 0
    assert_matches(call, o, expected)


@pytest.mark.parametrize("view", [torch.clone, shifted])
def test_graph_replays_with_new_indices_and_tokens(view):
    call = make_call()
    call["q"] = view(call["q"])
    kda_decode(**call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = kda_decode(**call)
    for padded in range(3):
        for name, x in make_call().items():
            if name in TENSORS:
                call[name].copy_(x)
        call["indices"][padded] = -1
        expected = reference(call)
        graph.replay()
        assert_matches(call, o, expected)


@pytest.mark.parametrize("batch", [1, 64])
def test_back_to_back_launches_see_each_other(batch):
    """Each launch reads the state and the output of the one before, whose end it may overlap."""
    call = make_call(batch, 16, 16)
    stepwise = cloned(call)
    for _ in range(50):
        stepwise["v"] = kda_decode(**stepwise)
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    chained = dict(call)
    with torch.cuda.graph(graph):
        for _ in range(50):
            chained["v"] = kda_decode(**chained)
    graph.replay()
    assert torch.equal(chained["v"], stepwise["v"])
    assert torch.equal(chained["state"], stepwise["state"])


def test_indices_written_by_the_launch_before():
    """The first launch is all padding, and the last zeros that it writes are the second one's index."""
    call = make_call(1, slots=2)
    call["indices"].zero_()
    expected = reference(call)
    first = make_call(4096, slots=0) | {"indices": torch.full((4096,), -1, device="cuda").int()}
    first["out"] = torch.empty_like(first["v"])
    call["indices"] = first["out"].view(torch.int32).flatten()[-1:]
    kda_decode(**cloned(call) | {"indices": first["indices"][:1]})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call["indices"].fill_(1)
        kda_decode(**first)
        o = kda_decode(**call)
    graph.replay()
    assert_matches(call, o, expected)


def test_one_compile_serves_every_size_and_scale(compiles):
    sizes = [(1, 1, 1, -5.0), (2, 9, 0.5, -1), (33, 40, 0.0625, -0.25), (300, 301, -2.0, -8.0)]
    for batch, slots, scale, lower_bound in sizes:
        call = make_call(batch, slots=slots) | {"scale": scale, "lower_bound": lower_bound}
        expected = reference(call)
        assert_matches(call, kda_decode(**call), expected)
    assert len(compiles) == 1


def test_a_launch_resolves_nothing(compiles):
    with cula_core.record() as first:
        kda_decode(**make_call())
    with cula_core.record() as second:
        kda_decode(**make_call())
    assert first
    assert not second


def test_use_switches_the_kernel_and_switches_back(compiles):
    call = make_call()
    kda_decode(**call)
    with cula_core.use("asm"), cula_core.record() as decisions:
        kda_decode(**call)
    assert {decision.backend for decision in decisions} == {"asm"}
    kda_decode(**call)
    assert len(compiles) == 2


def test_the_variable_switches_the_kernel(compiles, monkeypatch):
    call = make_call()
    for backend in ("asm", "cute"):
        monkeypatch.setenv("CULA_BACKEND", f"shfl={backend}")
        with cula_core.record() as decisions:
            kda_decode(**call)
        assert {decision.backend for decision in decisions if decision.op == "shfl"} == {backend}


def test_a_bad_policy_is_not_hidden_by_the_cache(monkeypatch):
    call = make_call()
    kda_decode(**call)
    monkeypatch.setenv("CULA_BACKEND", "asn")
    with pytest.raises(cula_core.CulaError, match="asn"):
        kda_decode(**call)
