"""The header says exactly what the compiled function reads, or there is none."""

import shutil

import cutlass
import numpy as np
import pytest
from cutlass import Float32, cute
from cutlass.cute import sym_int32 as narrow
from cutlass.cute import sym_int64 as wide
from cutlass.cute.runtime import from_dlpack, make_fake_compact_tensor, make_fake_stream, make_ptr

import cula_core
from cula_core.dsl import raw
from cula_core.errors import UnsupportedError
from tests.jobs.export import echo

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs gcc and g++")

BIG = 5 << 32


def tensor(shape, strides):
    return cute.runtime.make_fake_tensor(Float32, shape, strides, assumed_align=4)


def anonymous(**settings):
    return from_dlpack(np.zeros((4, 5), np.float32), **settings).mark_layout_dynamic()


def export(directory, first, second=None, fn=echo.echo, **settings):
    arguments = (first, second, make_fake_stream())
    return cula_core.export(fn, *arguments, directory=directory, name="echo", arch="sm_90a", **settings)


def braces(*groups):
    return "{(void *)4096" + "".join(f", {{{', '.join(map(str, each))}}}" for each in groups if each) + "}"


TENSORS = {
    "uniform 32": (lambda: tensor((narrow(), narrow(), narrow()), (narrow(), 4, 1)), 32, [3, 5, 7], 32, [9]),
    "uniform 64": (lambda: tensor((wide(), wide()), (wide(), 1)), 64, [BIG, BIG + 1], 64, [BIG + 2]),
    "padded": (lambda: tensor((narrow(), 4), (wide(), wide())), 32, [3], 64, [BIG, BIG + 1]),
    "narrow strides": (lambda: tensor((wide(), 4), (narrow(), 1)), 64, [BIG], 32, [9]),
    "static": (lambda: make_fake_compact_tensor(Float32, (4, 4)), 0, [], 0, []),
    "anonymous": (anonymous, 32, [3, 5], 64, [BIG]),
    "anonymous 32": (lambda: anonymous(use_32bit_stride=True), 32, [3, 5], 32, [9]),
}


@pytest.mark.parametrize("case", TENSORS)
def test_a_tensor_arrives_as_c_wrote_it(case, tmp_path):
    make, shape_width, shape, stride_width, strides = TENSORS[case]
    members = [f"int{shape_width}_t dynamic_shapes[{len(shape)}];"] * bool(shape)
    members += [f"int{stride_width}_t dynamic_strides[{len(strides)}];"] * bool(strides)
    header = " ".join(export(tmp_path, make()).header.read_text().split())
    assert " ".join(["{ void *data;", *members, "} echo_Tensor_first_t;"]) in header
    expected = [4096, *shape, *strides]
    assert (
        echo.call(tmp_path, f"echo_Tensor_first_t t = {braces(shape, strides)};", "&t", len(expected))
        == expected
    )


def test_a_uniform_list(tmp_path):
    export(tmp_path, [tensor((wide(), size), (narrow(), 1)) for size in (4, 8)], cutlass.Int32(0))
    declared = f"echo_TensorList_first_t t = {{{{{braces([BIG], [3])}, {braces([BIG + 1], [5])}}}, 2}};"
    assert echo.call(tmp_path, declared, "&t, -6", 7) == [4096, BIG, 3, 4096, BIG + 1, 5, -6]


@pytest.mark.parametrize(
    ("argument", "c_type", "passed", "arrives"),
    [
        (cutlass.Int8(0), "int8_t", "-3", -3),
        (cutlass.Uint32(0), "uint32_t", "4000000000u", 4000000000),
        (cutlass.Int64(0), "int64_t", str(BIG), BIG),
        (cutlass.Boolean(False), "uint8_t", "2", 1),
        (cutlass.Float16(0), "uint16_t", "0x4300", 14),
        (cutlass.BFloat16(0), "uint16_t", "0x4060", 14),
        (cutlass.Float64(0), "double", "3.5", 14),
        (1.0, "float", "3.5f", 14),
    ],
    ids=lambda value: type(value).__name__,
)
def test_numbers_in_registers_and_on_the_stack(argument, c_type, passed, arrives, tmp_path):
    assert f"{c_type} default_" in export(tmp_path, (argument,) * 9, argument).header.read_text()
    declared = f"{c_type} first[9] = {{{passed}, 0, 0, 0, 0, 0, 0, {passed}, 0}};"
    assert echo.call(tmp_path, declared, f"first, {passed}", 10) == [arrives, *[0] * 6, arrives, 0, arrives]


def test_compile_time_arguments_are_left_out(tmp_path):
    @cute.jit
    def scaled(pointer: cute.Pointer, factor: cutlass.Constexpr[int], stream):
        echo.echo(pointer.toint() * factor, None, stream)

    export(tmp_path, make_ptr(Float32, 0, raw.address_space("global")), 3, fn=scaled)
    assert echo.call(tmp_path, "", "(void *)4096", 1) == [3 * 4096]


def matrix(rows=narrow, columns=lambda: 4, stride=wide):
    return tensor((rows(), columns()), (stride(), 1))


REFUSED = {
    "mixes 32- and 64-bit dynamic extents": lambda: matrix(columns=wide),
    "mixes 32- and 64-bit dynamic strides": lambda: tensor((4, 4), (narrow(), wide())),
    "mixes 32- and 64-bit": lambda: [matrix(), matrix(columns=wide)],
    "0 and 1 differ in shape mask": lambda: [matrix(), matrix(lambda: 4, narrow)],
    "0 and 1 differ in stride mask": lambda: [matrix(), matrix(stride=lambda: 4)],
    "0 and 1 differ in stride width": lambda: [matrix(), matrix(stride=narrow)],
    "0 and 2 differ in shape width": lambda: (matrix(), matrix(), matrix(rows=wide)),
    "0 and 1 differ in type": lambda: (cutlass.Int32(0), cutlass.Int64(0)),
    "C has no form for a list": lambda: [[matrix()]],
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_names_the_argument_and_leaves_no_file(reason, tmp_path):
    with pytest.raises(UnsupportedError, match=f"argument 'default': .*{reason}"):
        export(tmp_path / "new", matrix(), REFUSED[reason]())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("types", "reason"),
    [
        (["struct<(ptr<1>, struct<(i32, i64)>)>", "i32", "ptr"], "the compiled function reads 3"),
        (["struct<(ptr<1>, struct<(i32, i64, i64)>)>", "ptr"], "'first': it is a tensor"),
        (["ptr", "ptr"], "'first': it is a tensor"),
        (["struct<(ptr<1>, struct<(i32, i64)>)>", "i64"], "'stream': it is a stream"),
    ],
)
def test_a_signature_that_is_not_understood_is_refused(types, reason, tmp_path, monkeypatch):
    monkeypatch.setattr("cula_core.dsl.host_code.parameter_types", lambda _: types)
    with pytest.raises(UnsupportedError, match=reason):
        export(tmp_path, matrix())


def test_tvm_ffi_is_refused(tmp_path):
    pytest.importorskip("tvm_ffi")
    with pytest.raises(UnsupportedError, match="compiled for TVM-FFI"):
        export(tmp_path, matrix(), options="--enable-tvm-ffi")
