"""pluggy holds the specs and the backends' own functions, and validates them."""

from functools import partial

import pluggy
import pytest
from cutlass import Float32, Int32

from cula_backends import asm
from cula_backends.cute import warp
from cula_core import explain, inline_ptx, ops
from cula_core.dispatch.hooks import REST
from cula_core.dispatch.scope import current_registry
from cula_core.errors import PluginError
from cula_core.plugin import Backend, Form, Operand, Sample, registered, scalar, targets
from tests.support import build, served


def sine(x, ftz=False):
    return inline_ptx("sin.approx.f32 $0, $1;", x, outputs=Float32, pure=True)


def vendor(op, function):
    backend = Backend("vendor", priority=500, api=1)
    backend.implements(op)(function)
    return backend


def test_each_spec_is_a_hook_spec_and_each_function_an_implementation():
    hooks = current_registry().hooks
    assert all(getattr(hooks.hook, op.name).spec.function is op.spec for op in ops.CATALOGUE)
    assert {each.plugin_name: each.function for each in hooks.hook.shfl.get_hookimpls()}["cute"] is warp.shfl
    assert hooks.functions(REST) == {"asm": asm.emit}


def test_the_function_that_runs_is_the_one_that_pluggy_holds():
    with registered(vendor("ex2", lambda x: 1 / 0)):
        current_registry().hooks.hook.ex2.get_hookimpls()[-1].function = sine
        assert "sin.approx" in build(lambda pointer, word: ops.st_global(pointer, ops.ex2(Float32(word)))).ptx


@pytest.mark.parametrize(
    ("op", "function", "cause"),
    [("ex2", lambda y: y, "takes `y`, which is not a parameter"), ("exp2", sine, "Did you mean 'ex2'")],
)
def test_pluggy_rejects_an_unknown_parameter_or_op(op, function, cause):
    with pytest.raises(PluginError, match=cause) as caught:
        current_registry().extended(Backend("idle", priority=1, api=1)).hooks.implement(
            "vendor", {op: function}
        )
    assert isinstance(caught.value.__cause__, pluggy.PluginValidationError)
    with pytest.raises(PluginError, match=cause), registered(vendor(op, function)):
        pass


@pytest.mark.parametrize("function", [lambda x, ftz: sine(x), partial(sine, ftz=False)])
def test_a_modifier_by_position_and_a_partial_are_served(function):
    with registered(vendor("ex2", function)):
        artifact = build(lambda pointer, word: ops.st_global(pointer, ops.ex2(Float32(word))))
    assert ("ex2", "vendor") in served(artifact)


@pytest.mark.parametrize("name", ["popc", "sqrt"])
def test_a_plugin_keeps_a_name_that_cula_core_took_later(name):
    def spec(left: Operand, right: Operand) -> Form:
        slots = {"left": scalar(Int32), "right": scalar(Int32)}
        return Form(
            "mul24.lo.s32 $result, $left, $right;", slots, scalar(Int32), targets=targets.ALL, effect="pure"
        )

    spec.__name__, backend = name, Backend("vendor", priority=500, api=1)
    backend.declares(Sample(Int32, Int32))(spec)
    with registered(backend):
        artifact = build(lambda pointer, word: ops.st_global(pointer, getattr(ops, name)(word, right=word)))
    assert "mul24" in artifact.ptx
    assert explain(name, arch="sm_90a").instruction.startswith(name)
