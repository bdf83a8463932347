"""The breaks that started this project, against the installed wheel: ops cost nothing and survive them."""

import inspect

import pytest
from cutlass import Float32, Int32

from cula_core import ops, supports, use
from cula_core.dsl import mlir
from cula_core.dsl.build import current_build
from tests.support import build, served

BUILD = current_build()
BACKENDS = ["cute", "asm", "nvvm" if BUILD.before("4.7") else "primitives"]


def through_ops(count):
    def body(pointer, taddr):
        row = ops.tcgen05_ld(taddr, num=count, dtype=Float32)
        ops.tcgen05_wait("ld")
        ops.tcgen05_st(taddr + 128, row[::-1])
        ops.tcgen05_wait("st")

    return body


def by_hand(count):
    def body(pointer, taddr):
        def asm(result, operands, text, constraints):
            return mlir.llvm.inline_asm(result, operands, text, constraints, has_side_effects=True)

        def registers(first):
            return "{" + ",".join(f"${first + i}" for i in range(count)) + "}"

        word = Int32.mlir_type
        loaded = asm(
            mlir.llvm.StructType.get_literal([word] * count),
            [taddr.ir_value()],
            f"tcgen05.ld.sync.aligned.32x32b.x{count}.b32 {registers(0)}, [${count}];",
            "=r," * count + "r",
        )
        row = [mlir.llvm.extractvalue(word, loaded, [i]) for i in range(count)]
        asm(None, [], "tcgen05.wait::ld.sync.aligned;", "")
        store = f"tcgen05.st.sync.aligned.32x32b.x{count}.b32 [$0], {registers(1)};"
        asm(None, [(taddr + 128).ir_value(), *row[::-1]], store, "r" + ",r" * count)
        asm(None, [], "tcgen05.wait::st.sync.aligned;", "")

    return body


@pytest.mark.parametrize("count", [4, 64])
@pytest.mark.parametrize("backend", BACKENDS)
def test_tensor_memory_sass_equals_handwritten(backend, count):
    artifact = build(through_ops(count), "sm_100a", backend=f"asm,tcgen05_ld={backend},tcgen05_st={backend}")
    assert {("tcgen05_ld", backend), ("tcgen05_st", backend)} <= served(artifact)
    assert f"tcgen05.st.sync.aligned.32x32b.x{count}" in artifact.ptx
    assert artifact.kernels[0].code == build(by_hand(count), "sm_100a").kernels[0].code


def test_those_are_all_the_backends_that_accept():
    accepting = []
    for backend in ("cute", "primitives", "asm", "nvvm"):
        with use(f"*={backend}"):
            accepting += [backend] * supports("tcgen05_ld", arch="sm_100a")
    assert sorted(accepting) == sorted(BACKENDS)


@pytest.mark.parametrize("binding", ["tcgen05_ld", "tcgen05_st"])
def test_the_signature_follows_the_flavour_and_not_the_version(binding):
    takes_num = "num" in inspect.signature(getattr(mlir.nvvm, binding)).parameters
    assert takes_num == (BUILD.before("4.6") and BUILD.flavour == "cu12")


def test_register_groups_split_with_or_without_extractelement():
    assert hasattr(mlir.vector, "extractelement") == BUILD.before("4.6")

    def body(pointer, taddr):
        ops.st_global(pointer, ops.tcgen05_ld(taddr, num=8)[2:6])

    artifact = build(body, "sm_100a", backend=f"tcgen05_ld={BACKENDS[2]}")
    assert ("tcgen05_ld", BACKENDS[2]) in served(artifact)
    loaded = (
        artifact.ptx.partition("32x32b.x8.b32")[2].partition("}")[0].strip(" \t{").replace(" ", "").split(",")
    )
    assert ",".join(loaded[2:6]) in artifact.ptx.partition("st.global")[2].replace(" ", "")
