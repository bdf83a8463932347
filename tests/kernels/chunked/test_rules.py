"""What callers of chunked prefill rely on, besides its values."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_core
from tests.kernels.prefill_cases import TOKENS, assert_matches, families, make_call, run, same

pytestmark = pytest.mark.gpu
FAMILIES = families("-rules")


@pytest.mark.parametrize("family", FAMILIES)
def test_no_size_or_scale_compiles_again_and_runs_repeat_their_bits(family):
    run(make_call(family))
    with cula_core.record() as decisions:
        for call in (
            make_call(family, 2000, heads=3),
            make_call(family, lengths=[5, 400], heads=70) | {"scale": 3},
        ):
            assert same(run(call), run(call))
    assert decisions == []


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", family=["kda", "gdn"])
def test_views_give_the_bits_of_contiguous_tensors(family):
    call = make_call(family, 70, batch=2)
    for start, step in ((8, 1), (1, 1), (0, 2)):
        views = {}
        for name in {*TOKENS, "initial_state"} & call.keys():
            size = call[name].shape[-1]
            wide = call[name].new_zeros(*call[name].shape[:-1], 2 * size + 16)
            views[name] = wide[..., start : start + step * size : step].copy_(call[name])
        assert same(run(call | views), run(call))


@pytest.mark.hardware
@pytest.mark.parametrize("family", FAMILIES)
def test_a_graph_replays_with_new_lengths_and_zeroes_the_padding(family):
    call = make_call(family, lengths=[100, 60, 40])
    run(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(call)
    for bounds in ([0, 100, 160, 200], [3, 20, 150, 150]):
        call["cu_seqlens"].copy_(torch.tensor(bounds))
        graph.replay()
        assert_matches(call, result)
    assert not result[0][:, :3].any()
    assert not result[0][:, 150:].any()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a")
def test_nothing_to_do(family):
    call = make_call(family, 0, batch=2)
    o, state = run(call)
    assert o.shape == call["v"].shape
    assert torch.equal(state, call["initial_state"])
    assert run(make_call(family, batch=0))[1].shape == (0, 2, 128, 128)


@pytest.mark.hardware
@pytest.mark.parametrize("family", FAMILIES)
def test_two_streams_share_no_scratch(family):
    calls = [make_call(family, 3000) for _ in range(2)]
    expected, streams, results = [run(call) for call in calls], [torch.cuda.Stream() for _ in calls], []
    torch.cuda.synchronize()
    for call, stream in zip(calls * 3, streams * 3, strict=True):
        with torch.cuda.stream(stream):
            results.append(run(call))
    torch.cuda.synchronize()
    assert all(map(same, results, expected * 3))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.hardware
def test_tensors_past_2_to_the_31_elements(family, needs_gib):
    needs_gib(30)
    small, padding = make_call(family, lengths=[70], heads=64), 1 << 18
    large = {"cu_seqlens": small["cu_seqlens"] + padding}
    for name in set(TOKENS) & small.keys():
        large[name] = small[name].new_empty(1, padding + 70, *small[name].shape[2:])
        large[name][:, padding:] = small[name]
    o, state = run(small | large)
    assert large["q"].numel() > 2**31
    assert_matches(small, (o[:, padding:], state))
