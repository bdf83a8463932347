import pytest
from cutlass import Float32, Int32

from cula_core import explain, inline_ptx, ops, use
from cula_core.errors import PluginError
from cula_core.plugin import Backend, Form, Operand, Sample, registered, scalar, targets
from tests.support import build, served


def vendor(name="vendor", refuse=None, **settings):
    backend = Backend(name, **{"priority": 500, "api": 1} | settings)

    @backend.implements(refuse=refuse)
    def ex2(x):
        return inline_ptx("sin.approx.f32 $0, $1;", x, outputs=Float32, pure=True)

    return backend


def exponential(pointer, word):
    ops.st_global(pointer, ops.ex2(Float32(word)))


def test_a_backend_of_higher_priority_serves():
    with registered(vendor()):
        artifact = build(exponential)
    assert ("ex2", "vendor") in served(artifact)
    assert "sin.approx" in artifact.ptx
    assert "ex2.approx" not in artifact.ptx


def test_a_missing_keyword_serves_only_its_default():
    with registered(vendor()):
        decision = explain("ex2", ftz=True, arch="sm_90a")
    assert decision.backend != "vendor"
    assert decision.candidates[0].reason == "its ex2 cannot express ftz=True"


def test_a_predicate_sees_the_call():
    calls = []
    with registered(vendor(refuse=calls.append)):
        explain("ex2", float, arch="sm_86")
    (call,) = calls
    assert (call.op, call.arch, call.modifiers, call.types) == (
        "ex2",
        "sm_86",
        {"ftz": False},
        {"x": Float32},
    )
    assert call.build.flavour in ("cu12", "cu13")


@pytest.mark.parametrize(("refuse", "cause"), [(lambda call: 1 / 0, "ZeroDivisionError"), (bool, "not True")])
def test_a_faulty_predicate_has_refused(refuse, cause):
    with registered(vendor(refuse=refuse)):
        decision = explain("ex2", arch="sm_90a")
    assert decision.backend not in ("vendor", None)
    assert cause in decision.candidates[0].reason


@pytest.mark.parametrize("order", [("alpha", "beta"), ("beta", "alpha")])
def test_ties_break_by_name(order):
    with registered(vendor(order[0])), registered(vendor(order[1])):
        assert explain("ex2", arch="sm_90a").backend == "alpha"


def test_no_other_backend_is_tried_once_one_has_started():
    backend = Backend("vendor", priority=500, api=1)
    backend.implements("ex2")(lambda x: 1 / 0)
    with registered(backend), pytest.raises(Exception, match="division by zero"):
        build(exponential)


def test_a_result_of_the_wrong_type_names_the_backend():
    backend = Backend("vendor", priority=500, api=1)
    backend.implements("ex2")(lambda x: Int32(x))
    with (
        registered(backend),
        pytest.raises(PluginError, match=r"'vendor' returned Int32 from ex2.*one Float32"),
    ):
        build(exponential)


@pytest.mark.parametrize(
    ("op", "function", "cause"),
    [
        ("ex2", lambda x, *, fzt=False: x, "takes `fzt`, which is not a parameter"),
        ("ex2", lambda x, **modifiers: x, "would swallow modifiers"),
        ("shfl", lambda lane, value: value, r"operands in the order \(lane, value\)"),
        ("tcgen05_ld", lambda taddr: (), "lacks `num`"),
        ("exp2", lambda x: x, "Unknown op 'exp2'. Did you mean 'ex2'"),
    ],
)
def test_a_wrong_signature_is_rejected(op, function, cause):
    backend = Backend("vendor", priority=500, api=1)
    backend.implements(op)(function)
    with pytest.raises(PluginError, match=cause), registered(backend):
        pass


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        (vendor(api=2), "plugin API 2"),
        (vendor("asm"), "cula-core already has"),
        (vendor("My-Ops"), "lower-case"),
    ],
)
def test_a_broken_contract_is_rejected(backend, cause):
    with pytest.raises(PluginError, match=cause), registered(backend):
        pass


def test_an_emulator_serves_only_when_named_and_then_on_any_target():
    backend = Backend("emulator", priority=900, api=1, emulates=True)
    backend.implements("tcgen05_wait")(lambda kind: None)
    with registered(backend):
        assert explain("tcgen05_wait", arch="sm_100a").backend == "cute"
        assert explain("tcgen05_wait", arch="sm_90a").backend is None
        with use("emulator"):
            assert explain("tcgen05_wait", arch="sm_90a").backend == "emulator"


def test_a_declared_op_appears_in_ops_and_asm_serves_it():
    backend = Backend("vendor", priority=500, api=1)

    @backend.declares(Sample(Int32))
    def brev(x: Operand) -> Form:
        return Form(
            "brev.b32 $result, $x;", {"x": scalar(Int32)}, scalar(Int32), targets=targets.ALL, effect="pure"
        )

    with registered(backend):
        artifact = build(lambda pointer, word: ops.st_global(pointer, ops.brev(word)))
    assert ("brev", "asm") in served(artifact)
    assert "brev.b32" in artifact.ptx
    assert not hasattr(ops, "brev")
