import pytest
from cutlass import Float32, Int64

from cula_core.dispatch.query import complete
from cula_core.errors import ArgumentError
from cula_core.jobs.subject.calls import read_call


@pytest.mark.parametrize(
    "words",
    [
        ["Int64", "Float32x2", "eviction=L1::no_allocate"],
        ["\ufeffint64,", "float32", "x", "2", "EVICTION", "=", "l1::NO_ALLOCATE\r\n"],
        ["eviction='L1::no_allocate'", "values=cutlass.Float32*2", "ptr=Int64"],
    ],
)
def test_a_call_however_it_is_typed(words):
    expected = complete("st_global", (Int64, (Float32,) * 2), {"eviction": "L1::no_allocate"})
    assert read_call(" ST.global ", words) == expected


def test_modifiers_take_the_types_of_the_spec():
    words = ["num=2", "shape=16x32bx2", "half_split_offset=0x10", "pack=true", "dtype=float32"]
    expected = {"num": 2, "shape": "16x32bx2", "half_split_offset": 16, "pack": True, "dtype": Float32}
    assert read_call("tcgen05_ld", words) == complete("tcgen05_ld", (), expected)
    assert read_call("tcgen05_wait", ["ST"]) == complete("tcgen05_wait", ("st",), {})


@pytest.mark.parametrize(
    ("op", "words", "message"),
    [
        ("tcgen05_ld", "nun=4", "Did you mean 'num'"),
        ("tcgen05_ld", "num=3", "3 is not one of 1, 2"),
        ("tcgen05_ld", "num=", "is not one of 1, 2"),
        ("tcgen05_ld", "num=4 num=8", "given twice"),
        ("tcgen05_ld", "dtype=Flaot32", "Did you mean 'float32'"),
        ("ex2", "Float32 Float32", "no place for"),
        ("st_global", "Int64 Int32x0", "from 1 to 1024"),
        ("st_global", "smem Int32x4", "must be a global address"),
    ],
)
def test_bad_words(op, words, message):
    with pytest.raises(ArgumentError, match=message):
        read_call(op, words.split())
