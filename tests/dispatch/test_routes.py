"""A route's own priority, and its rehearsal."""

import inspect
import logging
from functools import partial
from importlib import import_module

import pytest
from cutlass import Float32, Int32, cute

from cula_core import explain, inline_ptx, ops, use
from cula_core.dispatch import contract, resolver
from cula_core.dispatch.route import REHEARSAL_FAILED
from cula_core.dispatch.scope import current_regime, fresh_fingerprint
from cula_core.dsl import mlir
from cula_core.dsl.build import current_build
from cula_core.errors import PluginError, UnsupportedError
from cula_core.plugin import Backend, registered, targets
from tests.support import build, served


def sine(x, *, ftz):
    return inline_ptx("sin.approx.f32 $0, $1;", x, outputs=Float32, pure=True)


def vendor(function=sine, rehearsed=False, **ranking):
    backend = Backend("vendor", priority=500, api=1, rehearsed=rehearsed)
    backend.implements("ex2", **ranking)(function)
    return backend


def exponential(pointer, word):
    ops.st_global(pointer, ops.ex2(Float32(word)))


def test_a_costly_route_ranks_below_asm_with_its_reason_and_can_still_be_chosen():
    decision = explain("mma_sync", arch="sm_90a")
    names = [each.backend for each in decision.candidates]
    route = decision.candidates[names.index("cute")]
    assert decision.backend == ("asm" if current_build().before("4.7") else "primitives")
    assert (route.priority, route.accepted, names.index("asm") < names.index("cute")) == (150, True, True)
    assert "priority 150 because it takes over 1.5 times as long to compile" in route.reason
    for policy in ("cute", "mma_sync=cute"):
        with use(policy):
            assert explain("mma_sync", arch="sm_90a").backend == "cute"


def test_a_predicate_picks_the_calls_that_get_the_routes_priority():
    with registered(vendor(priority=0, because=lambda call: "it is slow" if call.modifiers["ftz"] else None)):
        assert explain("ex2", arch="sm_90a").backend == "vendor"
        last = explain("ex2", ftz=True, arch="sm_90a").candidates[-1]
    assert (last.backend, last.priority, last.accepted) == ("vendor", 0, True)


def test_a_priority_needs_a_reason_and_must_be_an_integer():
    with pytest.raises(TypeError, match="go together"):
        vendor(priority=1)
    with pytest.raises(PluginError, match="not an integer"), registered(vendor(priority="1", because="so")):
        pass


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, *, ftz: (sine(x, ftz=ftz), sine(x)), "missing 1 required keyword-only argument"),
        (lambda x, *, ftz: Int32(sine(x, ftz=ftz)), "the result is Int32"),
        (lambda x, *, ftz: x, "it emits nothing"),
    ],
)
def test_a_failed_rehearsal_falls_back_and_leaves_nothing_in_the_kernel(function, cause):
    with registered(vendor(function, rehearsed=True)):
        artifact = build(exponential)
        with pytest.raises(UnsupportedError, match=f"forces vendor, which refuses: .*{cause}"):
            build(exponential, backend="ex2=vendor")
    assert cause in artifact.decisions[0].candidates[0].reason
    assert (artifact.ptx.count("ex2.approx"), artifact.ptx.count("sin.approx")) == (1, 0)


@pytest.fixture
def every_signature_changed(monkeypatch):
    """As after a release in which each function beneath the routes takes other parameters."""
    modules = [cute.arch, cute.math, cute.nvgpu.cpasync, cute.nvgpu.tcgen05, mlir.nvvm]
    modules += [] if current_build().before("4.7") else [import_module("cutlass.experimental.primitives")]
    for module in modules:
        for name, value in list(vars(module).items()):
            if (inspect.isfunction(value) or isinstance(value, partial)) and not name.startswith("_"):
                monkeypatch.setattr(module, name, lambda *, unheard_of: None)
    for name in ("copy_atom_call", "mma_atom_call"):
        monkeypatch.setattr(cute, name, lambda *, unheard_of: None)
    monkeypatch.setattr(resolver, "_warned_of", set())
    with fresh_fingerprint():
        yield


def decisions():
    for op in ops.CATALOGUE:
        for request in map(op.request, op.samples):
            form = op.form(request)
            if form.isa <= current_build().isa:
                yield resolver.resolve(request, targets.ordered(form.targets)[-1], current_regime()).decision


def test_no_route_fails_its_rehearsal_on_a_supported_build():
    reasons = [each.reason for decision in decisions() for each in decision.candidates]
    assert [reason for reason in reasons if REHEARSAL_FAILED in reason] == []


def test_every_op_is_served_when_every_signature_has_changed(every_signature_changed, caplog):
    def body(pointer, word):
        old = ops.atom(pointer, ops.shfl(ops.ld_global(pointer, dtype=Float32)[0], word))
        ops.barrier_sync(1, 128)
        ops.st_global(
            pointer, ops.mma_sync((word,) * 4, (word,) * 2, (old,) * 4, shape="m16n8k16", atype="bf16")
        )

    with caplog.at_level(logging.WARNING, "cula"):
        artifact = build(body)
    assert served(artifact) == {
        (op, "asm") for op in ("atom", "shfl", "ld_global", "barrier_sync", "mma_sync", "st_global")
    }
    assert "'cute' is passed over for shfl on sm_90a" in caplog.text
    # What is left to the other backends is plain arithmetic, which calls none of those functions.
    others = {decision.op for decision in decisions() if decision.backend != "asm"}
    assert others & contract.RESERVED <= {"bitcast", "pack", "unpack"}
