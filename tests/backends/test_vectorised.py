"""Ops inside `cutlass.range(..., vectorize=True)`, which takes only what MLIR holds to be pure."""

import math

import cutlass
import pytest
from cutlass import Float32, Int32, cute

import cula_core
from cula_core import inline_ptx, ops
from cula_core.dsl.build import current_build
from cula_core.errors import UnsupportedError
from cula_core.plugin import Backend, registered
from tests.support import build, kernel_around, served

COUNT = 8


def in_a_loop(call):
    """A body that replaces each of 8 floats x by `call(x, y)`, where y lies 8 further on."""

    @cute.jit
    def body(pointer, word):
        memory = [cute.make_tensor(pointer + start, cute.make_layout(COUNT)) for start in (0, COUNT)]
        xs, ys = cute.make_rmem_tensor(COUNT, Float32), cute.make_rmem_tensor(COUNT, Float32)
        xs.store(memory[0].load())
        ys.store(memory[1].load())
        results = cute.make_rmem_tensor(COUNT, Float32)
        for i in cutlass.range(COUNT, unroll_full=True, vectorize=True):
            results[i] = call(xs[i], ys[i])
        memory[0].store(results.load())

    return body


@pytest.mark.parametrize(
    ("op", "modifiers", "instruction", "since"),
    [
        ("ex2", {"ftz": True}, "ex2.approx.ftz.f32", "4.4"),
        ("lg2", {"ftz": True}, "lg2.approx.ftz.f32", "4.4"),
        ("rcp", {"ftz": True}, "rcp.approx.ftz.f32", "4.4"),
        ("rsqrt", {"ftz": True}, "rsqrt.approx.ftz.f32", "4.6"),
        ("tanh", {}, "tanh.approx.f32", "4.6"),
    ],
)
@pytest.mark.parametrize("policy", ["", "asm"])
def test_approximations_keep_their_instruction_and_the_loop_is_vectorised(
    op, modifiers, instruction, since, policy
):
    body = in_a_loop(lambda x, y: getattr(ops, op)(x, **modifiers) * y)
    if current_build().before(since):
        with pytest.raises(UnsupportedError, match="Drop `vectorize=True`"):
            build(body, "sm_100a", backend=policy)
        return
    artifact = build(body, "sm_100a", backend=policy)
    assert served(artifact) == {(op, "cute")}
    assert (artifact.ptx.count(instruction), artifact.ptx.count(".f32x2")) == (COUNT, COUNT // 2)


def test_conversions_are_served():
    def call(x, y):
        word = ops.pack(x, y, fmt="f16x2")
        return ops.unpack(word, fmt="f16x2")[1] * ops.bitcast(word, Float32)

    artifact = build(in_a_loop(call), "sm_100a")
    assert served(artifact) == {("pack", "cute"), ("unpack", "cute"), ("bitcast", "cute")}


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x, y: ops.ex2(x), "only with ftz=True"),
        (lambda x, y: ops.fmax(x, y, ftz=True), "has no `ftz`"),
        (lambda x, y: ops.shfl(x, 1), "cannot vectorise its nvvm.shfl"),
        (lambda x, y: inline_ptx("neg.f32 $0, $1;", x, outputs=Float32, pure=True), "inline PTX"),
    ],
)
def test_the_rest_is_refused_with_the_way_out(call, cause):
    with pytest.raises(UnsupportedError, match=cause) as caught:
        build(in_a_loop(call), "sm_100a")
    assert "Drop `vectorize=True`" in str(caught.value)


def test_supports_knows_that_it_is_asked_in_such_a_loop():
    answers = []
    build(in_a_loop(lambda x, y: answers.append(cula_core.supports("shfl", Int32)) or x * y), "sm_100a")
    assert answers == [False]


def test_a_plugin_that_writes_ptx_gives_way_there():
    backend = Backend("vendor", priority=500, api=1)
    backend.implements("ex2")(lambda x, ftz: inline_ptx("neg.f32 $0, $1;", x, outputs=Float32, pure=True))
    with registered(backend):
        artifact = build(in_a_loop(lambda x, y: ops.ex2(x, ftz=True)), "sm_100a")
    assert served(artifact) == {("ex2", "cute")}


@pytest.mark.parametrize(
    ("op", "nan", "expected"),
    [
        ("fmax", False, [2.0, 2.0, 0.0, 0.0, 3.0, 3.0, math.nan, -0.0]),
        ("fmin", False, [1.0, 1.0, -0.0, -0.0, 3.0, 3.0, math.nan, -0.0]),
        ("fmax", True, [2.0, 2.0, 0.0, 0.0, math.nan, math.nan, math.nan, -0.0]),
    ],
)
def test_extrema_have_the_values_of_the_instruction(op, nan, expected):
    torch = pytest.importorskip("torch", exc_type=ImportError)
    from cula_core.simulator.session import simulate

    xs, ys = [1, 2, 0.0, -0.0, math.nan, 3, math.nan, -0.0], [2, 1, -0.0, 0.0, 3, math.nan, math.nan, -0.0]
    with simulate("sm_100a"):
        data = torch.tensor(xs + ys, device="cuda")
        launch, null, word = kernel_around(in_a_loop(lambda x, y: getattr(ops, op)(x, y, nan=nan)), threads=1)
        pointer = cute.runtime.make_ptr(Float32, data.data_ptr(), null.memspace, assumed_align=16)
        artifact = cula_core.compile(launch, pointer, word)
        artifact(pointer, word)
        assert served(artifact) == {(op, "cute")}
        assert list(map(repr, data[:COUNT].tolist())) == list(map(repr, expected))
