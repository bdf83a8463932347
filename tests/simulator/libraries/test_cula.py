"""Upstream cuLA's SM100 KDA kernels after `cula migrate`. They need a checkout of it on the PYTHONPATH."""

import math
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from cula_core.simulator import HazardError
from tests.simulator.libraries.support import assert_near, need, random, torch

CHUNK, SIZE, HEADS = 64, 128, 2


@pytest.fixture(scope="module", autouse=True)
def migrated(tmp_path_factory):
    need(10)
    if not (spec := find_spec("cula")):
        pytest.skip("needs a checkout of upstream cuLA: docs/simulator.md says which")
    checkout, copy = Path(spec.origin).parents[1], tmp_path_factory.mktemp("cula")
    for folder in ("cula", "tests"):
        shutil.copytree(checkout / folder, copy / folder)
    subprocess.run([sys.executable, "-m", "cula_core.cli", "migrate", copy], capture_output=True, check=False)
    assert "cula_core" in (copy / "cula/ops/sm100/ptx.py").read_text()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(copy)
        yield copy


def chunks(tensor):
    """`[1, tokens, heads, size]` as `[heads, tokens, size]` for each chunk, in float64."""
    return tensor[0].double().transpose(0, 1).split(CHUNK, 1)


def joined(pieces):
    return torch.cat(list(pieces), 1).transpose(0, 1)[None]


def gates(tokens, steepness=0.05, heads=HEADS):
    """Base-2 logarithms of decays, summed within each chunk."""
    steps = -random(1, tokens, heads, SIZE, dtype=torch.float32, scale=steepness).abs()
    return torch.cat([each.cumsum(1) for each in steps.split(CHUNK, 1)], 1)


def check_states(tokens, way, heads=HEADS):
    """`split` runs three kernels: the summaries of the parts, their merge, and then the states."""
    from cula.ops.kda.sm100.cp import intracard_fwd_h
    from cula.ops.kda.sm100.delta_h import chunk_gated_delta_rule_fwd_h

    k, w, u = (random(1, tokens, heads, SIZE, scale=scale) for scale in (0.03, 0.03, 1))
    g, first = gates(tokens, 0.001, heads), random(1, heads, SIZE, SIZE, dtype=torch.float32)
    packing = {} if way == "batch" else {"cu_seqlens": torch.tensor([0, tokens], dtype=torch.int32).cuda()}
    launch = intracard_fwd_h if way == "split" else chunk_gated_delta_rule_fwd_h
    states, written, last = launch(k, w, u, gk=g, initial_state=first, output_final_state=True, **packing)
    expected, values = [first[0].double()], []
    for kc, wc, uc, gc in zip(*map(chunks, (k, w, u, g)), strict=True):
        values.append(uc - wc @ expected[-1])
        expected.append(expected[-1] * gc[:, -1, :, None].exp2() + kc.mT @ values[-1])
    assert_near(states[0], torch.stack(expected[:-1]))
    assert_near(written, joined(values))
    assert_near(last[0], expected[-1])


@pytest.mark.cula_simulate(ignore="race, proxy-fence")
@pytest.mark.parametrize(("tokens", "way"), [(192, "batch"), (150, "packed"), (3100, "split")])
def test_states(tokens, way):
    check_states(tokens, way)


def test_the_states_hazards_end_with_a_fence_and_a_warp_barrier(monkeypatch, request):
    """One lane gives a stage back to TMA, with nothing to put the other lanes' loads, or the proxy, in order."""
    from cutlass import cute, pipeline

    def mended(*args, **kwargs):
        cute.arch.fence_view_async_shared()
        cute.arch.sync_warp()
        release(*args, **kwargs)

    if not request.config.option.cula_simulate:
        pytest.skip("is about the simulator's reports")
    with pytest.raises(HazardError) as caught:
        check_states(3100, "split")
    assert {each.kind for each in caught.value.hazards} == {"race", "proxy-fence"}
    release = pipeline.PipelineTmaAsync.consumer_release
    monkeypatch.setattr(pipeline.PipelineTmaAsync, "consumer_release", mended)
    check_states(3100, "split", heads=1)  # other heads, so that cuLA compiles anew


def test_outputs():
    from cula.ops.kda.sm100.fwd_o import chunk_gla_fwd_o

    q, v, scores = (random(1, 192, HEADS, size) for size in (SIZE, SIZE, CHUNK))
    g, states, o = gates(192), random(1, 3, HEADS, SIZE, SIZE), torch.empty_like(v)
    chunk_gla_fwd_o(q, v, g, states, o, scores, 0.5)
    parts = zip(*map(chunks, (q, v, g, scores)), states[0].double(), strict=True)
    assert_near(o, joined(0.5 * (qc * gc.exp2()) @ h + a.tril() @ vc for qc, vc, gc, a, h in parts))


def test_backward():
    """The kernel's results are the gradients of `total`."""
    from cula.ops.kda.sm100.bwd_wy_dqkg import chunk_kda_bwd_wy_dqkg_fused

    q, k, v, written, do, du = (random(1, 192, HEADS, SIZE) for _ in range(6))
    g, beta = gates(192), random(1, 192, HEADS, 1, dtype=torch.float32).sigmoid()
    states, dstates = (random(1, 3, HEADS, SIZE, SIZE) for _ in range(2))
    eye = torch.eye(CHUNK, dtype=torch.float64, device="cuda")
    inverse = joined(eye + each.tril(-1) for each in chunks(random(1, 192, HEADS, CHUNK, scale=0.1)))
    inverse = inverse.bfloat16().contiguous()
    system = joined((each.inverse() - eye) for each in chunks(inverse))
    dq, dk, dv, dbeta, dg, dsystem = chunk_kda_bwd_wy_dqkg_fused(
        q, k, v, written, g, beta[..., 0], inverse, states, do, dstates, du, scale=0.5
    )
    leaves = [each.double().requires_grad_() for each in (q, k, v, beta, g * math.log(2), system)]
    total = 0
    for qc, kc, vc, b, gc, m, new, doc, duc, h, dh in zip(
        *map(chunks, (*leaves, written, do, du)), states[0].double(), dstates[0].double(), strict=True
    ):
        u = torch.linalg.solve(eye + m.tril(-1), b * (vc - (kc * gc.exp()) @ h))
        after = h * gc[:, -1, :, None].exp() + (kc * (gc[:, -1:] - gc).exp()).mT @ new
        total += (doc * 0.5 * ((qc * gc.exp()) @ h)).sum() + (dh * after).sum() + (duc * u).sum()
    total.backward()
    for actual, leaf in zip((dq, dk, dv, dbeta[..., None], dg, dsystem), leaves, strict=True):
        assert_near(actual, leaf.grad, 0.006)


def test_its_own_tests_of_masked_and_weight_stationary_mmas(migrated, request):
    """They hand shared memory from plain stores to the MMA with no proxy fence, which the PTX ISA requires."""
    files = [f"tests/test_ptx_umma_{each}.py" for each in ("masked", "ws")]
    simulated = ["--cula-simulate=sm_100a", "--cula-simulate-ignore=proxy-fence"]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        *files,
        *simulated * bool(request.config.option.cula_simulate),
    ]
    done = subprocess.run(command, cwd=migrated, capture_output=True, text=True, check=False)
    assert "6 passed" in done.stdout, done.stdout + done.stderr
    assert not any("fence_proxy" in (migrated / each).read_text() for each in files)
