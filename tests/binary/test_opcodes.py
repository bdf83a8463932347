import pytest

from cula_core.binary import opcodes


def same(first, second):
    return opcodes.meaning(opcodes.split(first)) == opcodes.meaning(opcodes.split(second))


@pytest.mark.parametrize(
    "pair",
    [
        "red.global.v4.f32.add red.relaxed.gpu.global.add.v4.f32",
        "ld.shared.f32 ld.weak.shared::cta.b32",
        "st.global.s8 st.global.b8",
        "add.s32 add.u32",
        "shr.b32 shr.u32",
        "ld.global.L1::evict_normal.b32 ld.global.b32",
        "tcgen05.mma.kind::f16.collector::a::discard tcgen05.mma.kind::f16",
        "barrier.cta.sync.aligned bar.sync",
        "mbarrier.arrive.expect_tx.release.cta.b64 mbarrier.arrive.expect_tx.b64",
    ],
)
def test_spellings_of_one_instruction(pair):
    assert same(*pair.split())


@pytest.mark.parametrize(
    "pair",
    [
        "cvt.f32.f16 cvt.f16.f32",
        "cp.async.bulk.global.shared cp.async.bulk.shared.global",
        "ld.global.s8 ld.global.u8",
        "ld.global.ca.b32 ld.global.b32",
        "ld.relaxed.gpu.b32 ld.b32",
        "ld.global.v2.b32 ld.global.b64",
        "red.add.f32 red.add.u32",
        "red.min.s32 red.min.u32",
        "add.f32 add.rn.f32",
        "add.sat.s32 add.sat.u32",
        "mul.hi.s32 mul.hi.u32",
        "shr.s32 shr.u32",
        "setp.lo.u32 setp.lo.s32",
        "setp.lt.and.s32 setp.lt.and.u32",
        "barrier.sync bar.sync",
        "mbarrier.arrive.expect_tx.relaxed.b64 mbarrier.arrive.expect_tx.b64",
    ],
)
def test_different_instructions(pair):
    assert not same(*pair.split())
