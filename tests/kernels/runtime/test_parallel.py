"""Context parallelism between real processes, against one process and a float64 recurrence."""

# ruff: noqa: E402

import os
from datetime import timedelta
from functools import partial
from itertools import accumulate

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

import cula_kernels
from cula_core.errors import ArgumentError, CulaError
from cula_kernels.runtime.exchange import Summary
from tests.kernels.gradient_cases import ENOUGH_HEADS, LIMITS, errors, gradients
from tests.kernels.prefill_cases import ERROR, TOKENS, bf16_autocast, make_call, reference, relative_rms, run
from tests.kernels.ranks import ranks

pytestmark = pytest.mark.gpu
FAMILIES = ["kda", "gdn", "lightning"]
SIZES = (64, 128)
BATCHES = {
    "one sequence": [600],
    "packed": [37, 0, 170, 1, 12, 20],
    "an end at each cut": [24, 24, 48],
}


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=pytest.mark.xdist_group(f"{n} ranks")) for n in (2, 4)]
)
def on_each(request, tmp_path_factory):
    with ranks(request.param, tmp_path_factory.mktemp("ranks")) as run_all:
        yield run_all


def whole_call(family, lengths, **options):
    """The same on every rank. Its gates are weak, so that the first tokens still matter to the last."""
    torch.manual_seed(0)
    grouped = {} if family == "lightning" else {"heads": 1, "value_heads": ENOUGH_HEADS}
    call = make_call(family, lengths=lengths, shift=-7, **({"sizes": SIZES} | grouped | options))
    return call | {"initial_state": None, "output_final_state": True}


def own_call(call, context, shard):
    tokens = {name: shard(call[name]) for name in TOKENS if name in call}
    return call | tokens | {"cu_seqlens": None, "output_final_state": False, "cp_context": context}


def measure(family, lengths, layout, maker, sizes=SIZES):
    """This rank's errors against each judge, and their limits, by the name of the result."""
    call = whole_call(family, lengths, sizes=sizes)
    context = ours = cula_kernels.build_cp_context([0, *accumulate(lengths)], layout=layout)
    if maker == "fla":
        from fla.ops.cp import build_cp_context

        context = build_cp_context(call["cu_seqlens"], ours.group, layout=layout)
    own, do = own_call(call, context, ours.shard), torch.randn_like(call["v"])
    o, no_state = run(own)
    assert no_state is None
    found = gradients(own, (ours.shard(do), None))
    for name in sorted(found.keys() - set(TOKENS)):
        found[name] = found[name].cpu()
        torch.distributed.all_reduce(found[name])
    measured = {}
    for judge in (run, reference):
        expected = gradients(call, (do, None), judge)
        expected = {
            name: (ours.shard(x) if name in TOKENS else x.cpu()).double() for name, x in expected.items()
        }
        measured[judge.__name__] = errors(found, expected) | {
            "o": relative_rms(o, ours.shard(judge(call)[0]).double())
        }
    return measured, LIMITS | {"o": ERROR}


def assert_within_limits(results):
    """A cut moves the chunks, so one process rounds otherwise, and its own error adds to the difference."""
    slack = {"reference": 1, "run": 2**0.5}
    for result in results:
        if isinstance(result, Exception):
            raise result
        by_judge, limits = result
        for judge, measured in by_judge.items():
            assert {name: x for name, x in measured.items() if not x <= slack[judge] * limits[name]} == {}


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.simulated("sm_90a", on_each=2, family="lightning")
def test_ranks_give_what_one_process_gives(on_each, family, batch, layout):
    assert_within_limits(on_each(measure, family, BATCHES[batch], layout, "ours"))


@pytest.mark.parametrize("sizes", [(96, 192), (128, 256)], ids=["96x192", "128x256"])
@pytest.mark.parametrize("family", FAMILIES)
def test_wide_values_cross_ranks(on_each, family, sizes):
    assert_within_limits(on_each(measure, family, [300], "contiguous", "ours", sizes))


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_flas_context_serves_too(on_each, layout):
    pytest.importorskip("fla")
    assert_within_limits(on_each(measure, "kda", BATCHES["packed"], layout, "fla"))


def call_differently(difference):
    """The last rank's call differs."""
    is_last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
    settings = {"family": "lightning", "lengths": [64], "layout": "contiguous"} | (
        difference if is_last else {}
    )
    layout, spoilt = settings.pop("layout"), settings.pop("spoilt", {})
    call = whole_call(**settings)
    context = cula_kernels.build_cp_context(call["cu_seqlens"], layout=layout)
    return run(own_call(call, context, context.shard) | spoilt)[0].shape[0]


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ({"heads": 3}, "disagree about HV (2 and 3)"),
        ({"lengths": [128]}, "disagree about the number of tokens"),
        ({"lengths": [32, 16, 16]}, "disagree about cu_seqlens"),
        ({"family": "kda"}, "disagree about the function"),
        ({"layout": " ZigZag"}, "disagree about the layout"),
    ],
)
@pytest.mark.simulated("sm_90a", on_each=2)
def test_a_disagreement_is_an_error_on_every_rank(on_each, difference, message):
    for error in on_each(call_differently, difference):
        assert isinstance(error, ArgumentError)
        assert message in str(error)
    assert set(on_each(call_differently, {})) == {1}, "the group still works"


@pytest.mark.simulated("sm_90a", on_each=2)
def test_a_rank_that_refuses_its_arguments_tells_the_others(on_each):
    *others, last = on_each(call_differently, {"spoilt": {"output_final_state": True}})
    assert "cp_context excludes initial, final" in str(last)
    assert all(f"rank {len(others)} refused its arguments" in str(each) for each in others)


def bad_context(bounds, layout):
    return cula_kernels.build_cp_context(bounds, layout=layout)


@pytest.mark.parametrize(
    ("bounds", "layout", "message"),
    [
        ([0, 63], "contiguous", "63 tokens do not divide"),
        ([0, 64, 32], "contiguous", "never fall"),
        ([0.0, 64.0], "contiguous", "must be integers"),
        ([0, 64], "striped", "'contiguous' or 'zigzag'"),
    ],
)
def test_a_bad_context_is_refused(on_each, bounds, layout, message):
    assert all(
        isinstance(each, ArgumentError) and message in str(each)
        for each in on_each(bad_context, bounds, layout)
    )


def lose_the_second_rank(how):
    group = torch.distributed.new_group(timeout=timedelta(seconds=3))
    context = cula_kernels.build_cp_context([0, 64], group)
    torch.distributed.barrier()  # or the second could die while the first is still connecting to it
    if group.rank() == 0:
        return run(own_call(whole_call("lightning", [64]), context, context.shard))
    return os._exit(1) if how == "dies" else None


@pytest.mark.xdist_group("lost ranks")
def test_a_rank_that_stays_away_or_dies_gives_an_error_and_no_hang(tmp_path):
    with ranks(2, tmp_path) as on_each:
        for how in ("stays away", "dies"):
            error = on_each(lose_the_second_rank, how)[0]
            assert isinstance(error, CulaError)
            assert "rank 0 lost the others" in str(error)


@pytest.mark.simulated("sm_90a")
def test_summaries_compose_to_fp32s_accuracy_under_tf32_and_autocast(request):
    """On a CPU it is autocast that would round."""
    request.addfinalizer(partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision("high")
    earlier, later = (Summary(*torch.randn(2, 2, 128, 128, device="cuda")) for _ in range(2))
    with torch.autocast("cpu"), bf16_autocast():
        joined = later.after(earlier)
    factor = later.transition.double()
    assert relative_rms(joined.added, factor @ earlier.added.double() + later.added) < 1e-6
    assert relative_rms(joined.transition, factor @ earlier.transition.double()) < 1e-6
