"""The routes of scalar ops that serve only inside a vectorised loop, which the conformance kit does not enter."""

import operator

import numpy as np
import pytest
from cutlass import BFloat16, Float32, Int32, Uint32, cute

import cula_core
from cula_core import ops
from cula_core.dsl import raw
from cula_core.dsl.build import current_build
from cula_core.errors import UnsupportedError
from tests.backends.test_vectorised import COUNT, in_a_loop
from tests.support import build, kernel_around, served

VALUES = np.array(
    [[0, -0.0, 1.5, -3, np.inf, 7, 1e-40, np.nan], [-0.0, 2, 1.5, 5, 1, -1e30, 3, -np.inf]], np.float32
)


def as_integers(call, dtype=Int32):
    """`call` on the bits of floats."""
    return lambda *xs: raw.reinterpret(call(*(raw.reinterpret(x, dtype) for x in xs)), Float32)


def on_bits(function, dtype=np.int32):
    return lambda *xs: function(*(x.view(dtype) for x in xs)).view(np.float32)


VECTORISED = {
    "sub": (
        as_integers(lambda x, y: ops.sub(x, ops.mul(y, 0x7FFFFFFF))),
        on_bits(lambda x, y: x - y * np.int32(0x7FFFFFFF)),
    ),
    "mad": (as_integers(lambda x, y: ops.mad(x, y, 5)), on_bits(lambda x, y: x * y + 5)),
    "xor": (
        as_integers(lambda x, y: ops.xor(ops.and_(x, y), ops.not_(ops.or_(x, 3)))),
        on_bits(lambda x, y: x & y ^ ~(x | 3)),
    ),
    "imin": (as_integers(ops.imin), on_bits(np.minimum)),
    "imax": (as_integers(ops.imax, Uint32), on_bits(np.maximum, np.uint32)),
    "neg": (lambda x, y: ops.neg(x), lambda x, y: -x),
    "selp": (lambda x, y: ops.selp(x, y, ops.setp(x, y, cmp="le")), lambda x, y: np.where(x <= y, x, y)),
    "cvt": (
        lambda x, y: ops.cvt(raw.reinterpret(x, Uint32), Float32, rnd="rn"),
        lambda x, y: x.view(np.uint32).astype(np.float32),
    ),
    "bf16": (
        lambda x, y: ops.cvt(ops.cvt(y, BFloat16, rnd="rn"), Float32),
        on_bits(lambda x, y: y + 0x8000 & -0x10000),
    ),
}
VECTORISED_FROM_4_7 = {
    "fma": (lambda x, y: ops.fma(x, 2.0, y), lambda x, y: 2 * x + y),
    "sqrt": (lambda x, y: ops.sqrt(x), lambda x, y: np.sqrt(x)),
    "add": (lambda x, y: ops.add(x, y, fuse=True), np.add),
    "div": (ops.div, np.divide),
    "copysign": (lambda x, y: ops.copysign(ops.fabs(x), y), np.copysign),
}


def test_values():
    torch = pytest.importorskip("torch", exc_type=ImportError)
    from cula_core.simulator.session import simulate

    table = VECTORISED | ({} if current_build().before("4.7") else VECTORISED_FROM_4_7)

    def body(pointer, word):
        for i, (call, _) in enumerate(table.values()):
            in_a_loop(call)(pointer + 2 * COUNT * i, word)

    with simulate("sm_100a"):
        data = torch.tensor(np.stack([VALUES] * len(table)), device="cuda")
        launch, null, word = kernel_around(body, threads=1)
        pointer = cute.runtime.make_ptr(Float32, data.data_ptr(), null.memspace, assumed_align=16)
        artifact = cula_core.compile(launch, pointer, word)
        artifact(pointer, word)
        results = data[:, 0].cpu().numpy()
    assert {backend for _, backend in served(artifact)} == {"cute"}
    with np.errstate(all="ignore"):
        for (name, (_, reference)), actual in zip(table.items(), results, strict=True):
            assert list(map(repr, actual)) == list(map(repr, reference(*VALUES))), name


def test_a_product_is_vectorised_only_if_it_may_fuse():
    fusable = in_a_loop(lambda x, y: ops.mul(x, y, fuse=True))
    if current_build().before("4.7"):
        with pytest.raises(UnsupportedError, match="may round towards zero"):
            build(fusable, "sm_100a")
        assert (
            not current_build().before("4.5") or "mul.rz.ftz" in build(in_a_loop(operator.mul), "sm_100a").ptx
        )
        return
    artifact = build(fusable, "sm_100a")
    assert (served(artifact), artifact.ptx.count(".f32x2")) == ({("mul", "cute")}, COUNT // 2)
    with pytest.raises(UnsupportedError, match="only with fuse=True"):
        build(in_a_loop(ops.mul), "sm_100a")


@pytest.mark.skipif(current_build().before("4.6"), reason="cute.math has no roundings before 4.6")
@pytest.mark.parametrize(
    ("op", "modifiers", "instruction"),
    [("sin", {}, "sin.approx.f32"), ("sqrt", {"rnd": "approx", "ftz": True}, "sqrt.approx.ftz.f32")],
)
def test_approximations_keep_their_instruction(op, modifiers, instruction):
    artifact = build(in_a_loop(lambda x, y: getattr(ops, op)(x, **modifiers)), "sm_100a")
    assert artifact.ptx.count(instruction) == COUNT
