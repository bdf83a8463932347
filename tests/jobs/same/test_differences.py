"""Each kind of edit that changes what a target does is a difference, and no other edit is."""

import sys
from functools import cache
from importlib.util import find_spec
from itertools import count

import pytest

from cula_core.jobs.compare.measure import measure
from cula_core.jobs.compare.measurement import Job
from cula_core.jobs.same.differences import differences, unknowns
from cula_core.jobs.same.digest import Digest

KERNELS = """
import cutlass
from cutlass import Float32, Int32, Int64, cute
from cula_core import ops

@cute.kernel
def first(out: Int64, scale: Float32, flag: cutlass.Constexpr):
    ops.st_global(out, scale * (2.0 if flag else 3.0))

@cute.kernel
def zweite(out: Int64):
    ops.st_global(out, 7)

@cute.jit
def launch(out: Int64, count: Int32, flag: cutlass.Constexpr, bias: Float32 = 0.5):
    size = count * 4
    rows = count + 2
    first(out, bias * 0.125, flag).launch(grid=(rows, 1, 1), block=(256, 1, 1), cluster=(2, 1, 1), smem=size)
    if count > 3:
        zweite(out).launch(grid=(1, 1, 1), block=(32, 1, 1), use_pdl=False)
"""
PLAIN = (
    KERNELS
    + """
def target():
    one, other = (cute.compile(launch, Int64(0), Int32(0), flag) for flag in (False, True))
    one(0, 16)
    other(0, 32, 1.0)
"""
)
RETURNING = (
    KERNELS
    + """
def target():
    launch(Int64(0), Int32(5), False)
    return launch, Int64(0), Int32(6), True
"""
)
TENSORS = """
import torch
from cutlass import Float32, Int64, cute
from cutlass.cute.runtime import from_dlpack, make_fake_stream

@cute.kernel
def kernel(x: cute.Tensor, result: cute.Tensor, table: cute.Tensor, address: Int64):
    result[0] = x[0]

@cute.jit
def launch(x: cute.Tensor, result: cute.Tensor, table: cute.Tensor, stream, address: Int64):
    kernel(x, result, table, address).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)

def target():
    x, y = torch.randn(8, device="cuda"), torch.empty(8, device="cuda")
    z = torch.zeros(8, device="cuda")
    table = torch.tensor([x.data_ptr(), 5], device="cuda")
    examples = [from_dlpack(each, enable_tvm_ffi=True).mark_layout_dynamic() for each in (x, y, table)]
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    function = cute.compile(launch, *examples, stream, Int64(0), options="--enable-tvm-ffi")
    function(x, y, table, z.data_ptr() + 4)
    function(y, examples[0], table, 0)
    return y
"""
TRITON = (
    PLAIN
    + """    scale[lambda meta: (64 // meta["BLOCK"],)](2.0)

import triton

@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=[])
@triton.jit
def scale(factor, BLOCK: triton.language.constexpr):
    return factor * 11
"""
)
needs_torch = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("tvm_ffi")), reason="needs the `torch` extra"
)
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs triton")


@pytest.fixture(scope="module")
def digest_of(tmp_path_factory):
    """Each source lies in a file of another name."""
    numbers = count()

    def digest(source):
        file = tmp_path_factory.mktemp("edit") / f"version{next(numbers)}.py"
        file.write_text(source)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", list(sys.path))
            measurement = measure(Job(f"{file}:target", arch="sm_90a", remarks=False, contents=True))
        assert measurement.error is None
        return Digest.of(measurement)

    return cache(digest)


def edited(source, edits):
    for old, new in edits.items():
        assert old in source
        source = source.replace(old, new)
    return source


def cases(source, rows, *marks):
    return [pytest.param(source, *row, marks=marks, id=name) for name, row in rows.items()]


CHANGES = cases(
    PLAIN,
    {
        "block": ({"(256, 1": "(128, 1"}, "block of launch 0 (256, 1, 1) -> (128, 1, 1)"),
        "grid": (
            {"count + 2": "count + 4"},
            "grid of launch 0 (add(argument 1, 2), 1, 1) -> (add(argument 1, 4)",
        ),
        "cluster": ({"cluster=(2": "cluster=(1"}, "cluster of launch 0 (2, 1, 1) -> (1, 1, 1)"),
        "computed shared memory": ({"count * 4": "count * 3"}, "mul(argument 1, 4) -> mul(argument 1, 3)"),
        "a launch attribute": ({"use_pdl=False": "use_pdl=True"}, "host code is not as it was"),
        "a number that the host passes": ({"0.125": "8.0"}, "host code is not as it was"),
        "the condition of a launch": ({"count > 3": "count > 4"}, "host code is not as it was"),
        "swapped kernels": ({"if flag else": "if not flag else"}, "kernel 0 (first"),
        "swapped functions": ({"one, other =": "other, one ="}, "that of step 0 -> that of step 1"),
        "an argument": ({"32, 1.0)": "32, -1.0)"}, "step 3 (a call of launch): argument 2 1.0 -> -1.0"),
        "a default": ({"= 0.5": "= 0.25"}, "default of argument 2 0.5 -> 0.25"),
        "a lost call": ({"other(0, 32, 1.0)": ""}, "step 3 was a call of launch, and is now the end"),
    },
)
CHANGES += cases(
    RETURNING,
    {
        "a direct call": ({"Int32(5)": "Int32(7)"}, "Int32(5) -> Int32(7)"),
        "a compile beside the returned one": ({"3.0": "5.0"}, "other code, with the same figures"),
        "a returned argument": ({"Int32(6)": "Int32(7)"}, "Int32(6) -> Int32(7)"),
    },
)
CHANGES += cases(
    TENSORS,
    {
        "swapped tensors": ({"function(x, y,": "function(y, x,"}, "memory of argument 0"),
        "a shape": ({"empty(8": "empty(9"}, "float32[8] with strides [1] -> float32[9]"),
        "an alias": (
            {"function(y, ex": "function(y.clone(), ex"},
            "step 2 (a call of launch): memory of argument 0",
        ),
        "contents": ({"torch.zeros": "torch.empty"}, "memory of argument 4"),
        "an offset": ({"+ 4": "+ 8"}, "byte 4 of buffer"),
        "a table of addresses": ({"[x.data_ptr()": "[y.data_ptr()"}, "memory of argument 2"),
        "torch code after the last call": ({"return y": "return y * 2"}, "(the result): memory of tensor 0"),
    },
    needs_torch,
)
CHANGES += cases(
    TRITON,
    {
        "a Triton kernel": ({"* 11": "* 12"}, "(a Triton launch of scale): source is not as it was"),
        "a Triton grid": ({"64 //": "128 //"}, "argument 2.0 4 -> 8"),
    },
    needs_triton,
)


@pytest.mark.parametrize(("source", "edits", "finding"), CHANGES)
def test_an_edit_that_changes_what_the_target_does(digest_of, source, edits, finding):
    assert finding in "\n".join(differences(digest_of(source), digest_of(edited(source, edits))))


MOVED = {"\nimport": "\n\n\n# A comment.\nimport"}
HARMLESS = cases(
    PLAIN,
    {
        "names": (
            {
                "first": "zz_a_longer_name",
                "zweite": "a",
                "count": "n",
                "launch(out:": "run(out:",
                "(launch,": "(run,",
            },
        ),
        "the order of arithmetic": ({"    size = count * 4\n": "", "+ 2\n": "+ 2\n    size = count * 4\n"},),
        "keywords": (MOVED | {"(0, 32, 1.0)": "(0, bias=1.0, count=32)", "one(0, 16)": "one(0, 16, 0.5)"},),
    },
)
HARMLESS += cases(
    TENSORS,
    {"names under TVM-FFI": (MOVED | {"result": "out", "def launch": "def go", "(launch,": "(go,"},)},
    needs_torch,
)
HARMLESS += cases(TRITON, {"a moved Triton kernel": (MOVED,)}, needs_triton)


@pytest.mark.parametrize(("source", "edits"), HARMLESS)
def test_an_edit_that_changes_nothing(digest_of, source, edits):
    before, after = digest_of(source), digest_of(edited(source, edits))
    assert [*differences(before, after), *unknowns(before, after)] == []


@pytest.mark.parametrize(
    ("argument", "reason"),
    [
        ("(each for each in ())", "argument 0 is a generator, whose contents cannot be read"),
        ("id(launch)", "argument 0 is an address of memory that is not a tensor's"),
    ],
)
def test_what_cannot_be_known_is_not_equal_to_itself(digest_of, argument, reason):
    digest = digest_of(edited(PLAIN, {"one(0,": f"one({argument},"}))
    assert unknowns(digest, digest) == [f"step 2 (a call of launch): {reason}"]
