"""The rules that every kernel keeps, on those that work on a pool: decode, and verify followed by commit."""

# ruff: noqa: E402

from functools import partial

import pytest

import cula_core

torch = pytest.importorskip("torch", exc_type=ImportError)

from tests.kernels import pool_cases
from tests.kernels.pool_cases import TOKENS, assert_matches, cloned, reference

pytestmark = [pytest.mark.gpu, pytest.mark.simulated("sm_90a", make_call=[("kda", 1), ("kda", 3)])]
decode_only = pytest.mark.simulated("sm_90a", make_call=("kda", 1))
"""For the tests that compile several kernels, since decode's are the quickest."""

TENSORS = ["q", "k", "v", "g", "beta", "state", "indices", "A_log", "dt_bias", "g_gamma", "counts", "out"]


@pytest.fixture(params=[(family, length) for family in pool_cases.FAMILIES for length in (1, 3)], ids=str)
def make_call(request):
    family, length = request.param
    return partial(pool_cases.make_call, family=family, length=length)


def run(**call):
    return (pool_cases.decode if call["q"].shape[1] == 1 else pool_cases.speculate)(**call)


def kernels_in(call):
    return 1 if call["q"].shape[1] == 1 else 2


def with_counts(call):
    """Where `call` speculates, each sequence accepts a random number of tokens."""
    batch, length, _, _ = call["q"].shape
    return call | ({"counts": torch.randint(length + 1, (batch,), device="cuda")} if length > 1 else {})


def assert_same_bits(call, other):
    assert torch.equal(run(**call), run(**other))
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
@decode_only
def test_any_view_gives_the_same_bits(make_call, view):
    for name in sorted({*with_counts(make_call()), "out"} & {*TENSORS}):
        call = with_counts(make_call())
        call["out"] = torch.full_like(call["v"], torch.nan)
        assert_same_bits(call, cloned(call) | {name: view(call[name].clone())})


@pytest.mark.parametrize("pool_dtype", [torch.float32, torch.bfloat16], ids=str)
@decode_only
def test_every_layout_of_a_pool_gives_the_same_bits(make_call, pool_dtype):
    for view in (lambda pool: pool.mT.contiguous().mT, shifted):
        call = with_counts(make_call(pool_dtype=pool_dtype))
        assert_same_bits(call, call | {"state": view(call["state"])})


@decode_only
def test_the_null_slot_is_padding_however_often_it_comes(make_call, compiles):
    for null_slot, indices in ((0, [0, 2, 0, -1, 1]), (7, [0, 7, 3, 7, 9])):
        call = make_call() | {"null_slot": null_slot, "indices": torch.tensor(indices, device="cuda")}
        expected = reference(call)
        o = run(**call)
        assert_matches(call, o, expected)
        assert not o[call["indices"] == null_slot].any()
    assert len(compiles) == kernels_in(call)


def test_what_is_written_in_place_gets_a_new_version(make_call):
    call = make_call()
    call["out"] = torch.empty_like(call["v"])
    for _ in ("checked in Python", "by the shortcut"):
        before = {name: call[name]._version for name in ("state", "out", "v")}
        run(**call)
        assert [name for name, version in before.items() if call[name]._version > version] == ["state", "out"]


def test_parameters_in_any_shape_of_their_size(make_call):
    call = make_call()
    shapes = {"A_log": (1, 1, 4, 1), "dt_bias": (4, -1), "g_gamma": (4, 1, 1)}
    assert_same_bits(
        call, cloned(call) | {name: call[name].view(shapes[name]) for name in shapes.keys() & call}
    )


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("extra", [0, 1, 4])
def test_slices_of_a_fused_projection(make_call, extra, batch):
    call = make_call(batch)
    parts = [call[name].flatten(2) for name in "qkv"]
    parts.append(parts[0][..., :extra])
    slices = torch.cat(parts, dim=-1).split([part.shape[-1] for part in parts], dim=-1)
    views = {name: x.view(call[name].shape) for name, x in zip("qkv", slices, strict=False)}
    assert_same_bits(call, cloned(call) | views)


@pytest.mark.parametrize("gap", [1, 4, 1000])
def test_pool_with_gaps_between_slots(make_call, gap):
    call = make_call()
    pool = call["state"]
    pages = torch.full((len(pool), pool[0].numel() + gap), 7.0, device="cuda")
    paged = pages[:, :-gap].view(pool.shape).copy_(pool)
    assert_same_bits(call, call | {"state": paged})
    assert (pages[:, -gap:] == 7).all()


def test_broadcast_gate(make_call):
    call = make_call(family="kda")
    g = call["g"][..., :1].expand_as(call["g"])
    assert_same_bits(call | {"g": g.contiguous()}, cloned(call) | {"g": g})


def test_out_is_returned_and_nothing_around_it_is_written(make_call):
    call = make_call()
    expected = reference(call)
    frame = torch.full((7, call["q"].shape[1], 6, 130), torch.nan, device="cuda", dtype=torch.bfloat16)
    out = frame[1:-1, :, 1:-1, 1:-1]
    assert run(**call, out=out) is out
    assert_matches(call, out, expected)
    assert frame.isnan().sum() == frame.numel() - out.numel()


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_padding_writes_zeros_and_touches_no_state(make_call, index_dtype):
    limits = torch.iinfo(index_dtype)
    wraps_to_one = 2**32 + 1 if index_dtype == torch.int64 else -2
    indices = [0, -1, 8, 7, limits.min, limits.max, wraps_to_one]
    padded = [1, 2, 4, 5, 6]
    call = make_call(7, slots=10)
    frame = call["state"]
    before = frame.clone()
    call |= {"state": frame[1:-1], "indices": torch.tensor(indices, dtype=index_dtype).cuda()}
    for name in call.keys() & TOKENS:
        call[name][padded] = torch.nan
    expected = reference(call)
    o = run(**call, out=torch.full_like(call["v"], torch.nan))
    assert_matches(call, o, expected)
    assert not o[padded].any()
    assert torch.equal(frame[[0, -1]], before[[0, -1]])


def test_empty_pool_is_all_padding(make_call):
    call = make_call()
    out = torch.full_like(call["v"], torch.nan)
    assert not run(**call | {"state": call["state"][:0]}, out=out).any()


def test_empty_batch(make_call):
    run(**make_call())
    call = make_call(0)
    before = call["state"].clone()
    assert run(**call).shape == call["v"].shape
    assert torch.equal(call["state"], before)


@pytest.mark.hardware
def test_batch_past_the_limit_of_a_grid_axis(make_call):
    call = make_call(66_000, 1, 1, 64, 64)
    tail = {name: call[name][-3:] for name in call.keys() & {*TOKENS, "indices"}}
    other = cloned(call) | tail
    assert torch.equal(run(**call)[-3:], run(**other))


@pytest.mark.hardware
def test_offsets_past_32_bits(make_call, needs_gib):
    call = make_call(2, slots=2)
    call["indices"] = torch.tensor([1, 0], dtype=torch.int32, device="cuda")
    slots = 2**32 // call["state"][0].numel() + 2
    needs_gib(30)
    pool = torch.empty(slots, *call["state"].shape[1:], device="cuda")
    used = [slots // 2, slots - 1]
    pool[used] = call["state"]
    far = torch.empty(2, 2**32 // 2 + 4096, device="cuda", dtype=torch.bfloat16)
    q, v, out = far[:, : 1280 * call["q"].shape[1]].view(2, -1, 10, 128).split([2, 4, 4], 2)
    indices = torch.tensor(used[::-1], dtype=torch.int32, device="cuda")
    large = {"q": q.copy_(call["q"]), "v": v.copy_(call["v"]), "state": pool, "indices": indices}
    assert torch.equal(run(**call | large, out=out), run(**call))
    assert torch.equal(pool[used], call["state"])


@pytest.mark.hardware
def test_same_bits_on_every_run(make_call):
    call = make_call(32, 16, 32)
    for _ in range(10):
        assert_same_bits(cloned(call), cloned(call))


@pytest.mark.hardware
def test_runs_on_the_current_stream(make_call):
    """Each stream's input arrives late on that stream alone, so any other stream misses it."""
    calls = [make_call(), make_call()]
    expected = [reference(call) for call in calls]
    run(**make_call())
    outputs, late = [], [torch.zeros_like(call["v"]) for call in calls]
    torch.cuda.synchronize()
    for call, v in zip(calls, late, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            outputs.append(run(**call | {"v": v.copy_(call["v"])}))
    torch.cuda.synchronize()
    for call, o, wanted in zip(calls, outputs, expected, strict=True):
        assert_matches(call, o, wanted)


@pytest.mark.hardware
def test_runs_on_the_tensors_device(make_call):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    call = make_call(device="cuda:1")
    expected = reference(call)
    with torch.cuda.device(0):
        o = run(**call)
        assert torch.cuda.current_device() == 0
    assert_matches(call, o, expected)


@pytest.mark.hardware
@pytest.mark.parametrize("view", [torch.clone, shifted])
def test_graph_replays_with_new_indices_counts_and_tokens(make_call, view):
    call = with_counts(make_call())
    call["q"] = view(call["q"])
    run(**call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = run(**call)
    for padded in range(3):
        for name, x in with_counts(make_call()).items():
            if name in TENSORS:
                call[name].copy_(x)
        call["indices"][padded] = -1
        expected = reference(call)
        graph.replay()
        assert_matches(call, o, expected)


@pytest.mark.hardware
@pytest.mark.parametrize("batch", [1, 64])
def test_back_to_back_launches_see_each_other(make_call, batch):
    """Each launch reads the state and the output of the one before, whose end it may overlap."""
    call = make_call(batch, 16, 16)
    stepwise = cloned(call)
    for _ in range(50):
        stepwise["v"] = run(**stepwise)
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    chained = dict(call)
    with torch.cuda.graph(graph):
        for _ in range(50):
            chained["v"] = run(**chained)
    graph.replay()
    assert torch.equal(chained["v"], stepwise["v"])
    assert torch.equal(chained["state"], stepwise["state"])


@pytest.mark.hardware
def test_indices_written_by_the_launch_before(make_call):
    """The first launch is all padding, and the last zeros that it writes are the second one's index."""
    call = make_call(1, slots=2)
    call["indices"].zero_()
    expected = reference(call)
    first = make_call(4096, slots=0) | {"indices": torch.full((4096,), -1, device="cuda").int()}
    first["out"] = torch.empty_like(first["v"])
    call["indices"] = first["out"].view(torch.int32).flatten()[-1:]
    run(**cloned(call) | {"indices": first["indices"][:1]})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call["indices"].fill_(1)
        run(**first)
        o = run(**call)
    graph.replay()
    assert_matches(call, o, expected)


@decode_only
def test_one_compile_serves_every_size_and_scale(make_call, compiles):
    sizes = [(1, 1, 1, -5.0), (2, 9, 0.5, -1), (33, 40, 0.0625, -0.25), (300, 301, -2.0, -8.0)]
    for batch, slots, scale, lower_bound in sizes:
        call = make_call(batch, slots=slots) | {"scale": scale}
        call |= {"lower_bound": lower_bound} if "g" in call else {}
        expected = reference(call)
        assert_matches(call, run(**call), expected)
    assert len(compiles) == kernels_in(call)


@decode_only
def test_a_launch_resolves_nothing(make_call, compiles):
    with cula_core.record() as first:
        run(**make_call())
    with cula_core.record() as second:
        run(**make_call())
    assert first
    assert not second


@decode_only
def test_use_switches_the_kernel_and_switches_back(make_call, compiles):
    call = make_call()
    run(**call)
    with cula_core.use("asm"), cula_core.record() as decisions:
        run(**call)
    assert {decision.backend for decision in decisions} == {"asm"}
    run(**call)
    assert len(compiles) == 2 * kernels_in(call)


@decode_only
def test_the_variable_switches_the_kernel(make_call, compiles, monkeypatch):
    call = make_call()
    for backend in ("asm", "cute"):
        monkeypatch.setenv("CULA_BACKEND", f"shfl={backend}")
        with cula_core.record() as decisions:
            run(**call)
        assert {decision.backend for decision in decisions if decision.op == "shfl"} == {backend}


def test_a_bad_policy_is_not_hidden_by_the_cache(make_call, monkeypatch):
    call = make_call()
    run(**call)
    monkeypatch.setenv("CULA_BACKEND", "asn")
    with pytest.raises(cula_core.CulaError, match="asn"):
        run(**call)
