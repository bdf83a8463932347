"""Marks between the blocks of one launch. The simulator runs a relay's kernels in turn, but it interleaves these."""

# ruff: noqa: E402

import pytest

torch = pytest.importorskip("torch", exc_type=ImportError)

from cutlass import Int32, Int64, cute
from cutlass.cute.runtime import from_dlpack

from cula_core import ops
from cula_kernels.device.flow import branch, fold, repeat, when
from cula_kernels.device.marks import MOST_BLOCKS, Marks

pytestmark = [pytest.mark.gpu, pytest.mark.simulated("sm_90a")]
WRITERS, TOKENS = 5, 12


def write_or_read(table, rows, copies):
    """The first block copies each row as soon as it is whole. Each of the others writes its part of the rows."""
    block, lane = cute.arch.block_idx()[0] - 1, cute.arch.thread_idx()[0]
    marks = Marks(Int64(table.iterator.toint()), Int32(WRITERS))

    def write(token):
        repeat(0, 20 * block, 1, lambda _: ops.nanosleep(20))
        rows[token, block, lane] = 1000 * token + 32 * block + lane + 1
        cute.arch.sync_threads()
        when(lane == 0, lambda: marks.advance(block, token + 1))

    def read(token, known):
        known = marks.reach(token + 1, lane, known)
        for writer in range(WRITERS):
            copies[token, writer, lane] = rows[token, writer, lane]
        return known

    branch(block >= 0, lambda: repeat(0, TOKENS, 1, write), lambda: fold(0, TOKENS, 1, read, Int32(0)))


@cute.kernel
def both(table: cute.Tensor, rows: cute.Tensor, copies: cute.Tensor):
    write_or_read(table, rows, copies)


@cute.jit
def launch(table: cute.Tensor, rows: cute.Tensor, copies: cute.Tensor):
    both(table, rows, copies).launch(grid=(WRITERS + 1, 1, 1), block=(32, 1, 1))


def test_a_reader_waits_for_the_slowest_writer_and_for_no_unused_mark():
    table = torch.zeros(MOST_BLOCKS, dtype=torch.int32, device="cuda")
    rows, copies = torch.zeros(2, TOKENS, WRITERS, 32, dtype=torch.int32, device="cuda")
    launch(*map(from_dlpack, (table, rows, copies)))
    assert rows.all()
    assert torch.equal(copies, rows)
    assert table.tolist() == [TOKENS] * WRITERS + [0] * (MOST_BLOCKS - WRITERS)
