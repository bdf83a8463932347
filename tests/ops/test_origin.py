"""Address spaces and signedness that an operand's type does not tell."""

import cutlass
import numpy as np
import pytest
from cutlass import Int32, Int64, Uint32, Uint64, cute
from cutlass.cute.runtime import make_fake_compact_tensor

import cula_core
from cula_core import ops
from cula_core.dsl import raw
from cula_core.dsl.build import current_build
from cula_core.errors import ArgumentError
from tests.support import build


def emitted(body, arch="sm_90a", **settings):
    """The instructions of `body(local, remote, n)`, which gets a shared pointer and its address in block `n`."""

    def kernel(_, n):
        local = cute.arch.alloc_smem(Int32, 64, 128)
        body(local, ops.mapa(local, n), n)

    return [each.instruction for each in build(kernel, arch, **settings).decisions if each.op != "mapa"]


@pytest.mark.parametrize("policy", ["", "asm"])
def test_every_op_with_a_cluster_form_takes_it(policy):
    def body(local, remote, n):
        ops.st_shared(remote, ops.ld_shared(remote))
        ops.red(remote, ops.atom(remote, n))
        ops.mbarrier_arrive(remote)
        ops.mbarrier_expect_tx(remote, 16)
        ops.cp_async_bulk(remote, Int64(n), 16, remote, space="shared")
        ops.tma_load(remote, Int64(n), (0,), remote, space="shared")

    instructions = emitted(body, backend=policy)
    assert (len(instructions), [each for each in instructions if "shared::cluster" not in each]) == (8, [])


@pytest.mark.parametrize(
    "call",
    [
        lambda a: ops.mbarrier_init(a, 1),
        lambda a: ops.mbarrier_try_wait(a, 0),
        lambda a: ops.ldmatrix(a, num=1),
        lambda a: ops.cp_async(a, Int64(0)),
        lambda a: ops.cp_async_bulk(Int64(0), a, 16),
        lambda a: ops.tensormap_replace(a, 1, field="rank"),
    ],
)
def test_an_op_without_one_refuses(call):
    with pytest.raises(ArgumentError, match=r"it comes from ops\.mapa, but this form reaches only"):
        emitted(lambda local, remote, n: call(remote + 16))


@cute.jit
def through_control_flow(first, second, n):
    """Arrive at five addresses that may be `first`, and then at one that is `second`."""
    in_for, in_while, in_if, other = first, first, second, second
    for _ in range(n):
        ops.mbarrier_arrive(in_for)
        in_for, other = in_for + 8, other + 8
    ops.mbarrier_arrive(in_for)
    while in_while < n:
        ops.mbarrier_arrive(in_while)
        in_while += 8
    if n > 3:
        in_if = first
    ops.mbarrier_arrive(in_if)
    for index in range(first, n, 8):
        ops.mbarrier_arrive(index)
    ops.mbarrier_arrive(other)


def test_an_address_is_followed_through_loops_and_branches():
    instructions = emitted(lambda local, remote, n: through_control_flow(remote, Int32(local.toint()), n))
    assert ["cluster" in each for each in instructions] == [True] * 5 + [False]


def test_an_address_is_followed_through_arithmetic_and_pointers_but_not_through_memory():
    def body(local, remote, n):
        here, pointer = Int32(local.toint()), raw.cute_pointer(remote, "shared", Int32, 4)
        tensor = cute.make_tensor(pointer, cute.make_layout(8))
        derived = [
            Uint32(remote) & Uint32(0xFEFFFFFF),
            Int32(cutlass.select_(n > 0, here, remote)),
            ops.add(8 * n, remote),
        ]
        derived += [ops.shfl(remote, 0), pointer + n, cute.local_tile(tensor, (4,), (n,)).iterator]
        has_dsmem = not current_build().before("4.6")
        derived += [raw.cute_pointer(here, "shared::cluster", Int32, 4) if has_dsmem else remote]
        unrelated = [
            local,
            here + ops.ld_shared(remote)[0],
            Int32(cutlass.select_(remote > 0, here, here + 8)),
        ]
        for address in (*derived, *unrelated):
            ops.mbarrier_arrive(address)

    assert ["cluster" in each for each in emitted(body) if "arrive" in each] == [True] * 7 + [False] * 3


@pytest.mark.executes("st_shared", "ld_shared", "red")
def test_a_mapa_address_reaches_the_other_block(device):
    def body(out):
        rank, word = cute.arch.block_idx()[0], cute.arch.alloc_smem(Int32, 2, 8)
        theirs = ops.mapa(word, 1 - rank) + 4
        for step in (lambda: None, lambda: ops.st_shared(theirs, 10 + rank), lambda: ops.red(theirs, 100)):
            step()
            ops.barrier_cluster_arrive()
            ops.barrier_cluster_wait()
        ops.st_global(out + rank, ops.ld_shared(word + 1))

    out = device.tensor(np.zeros(2, np.int32))
    device.launch(body, out, threads=1, blocks=2, cluster=2)
    assert out.tolist() == [111, 110]


def reduction(dtype, call):
    """The type of the instruction that `call(tensor)` emits for a tensor of `dtype`."""

    @cute.kernel
    def kernel(tensor: cute.Tensor):
        call(tensor)

    @cute.jit
    def launch(tensor: cute.Tensor):
        kernel(tensor).launch(grid=(1, 1, 1), block=(1, 1, 1))

    (decision,) = cula_core.compile(launch, make_fake_compact_tensor(dtype, (8,)), arch="sm_90a").decisions
    return decision.instruction[-3:]


@cute.jit
def in_a_loop(tensor):
    for i in range(cute.arch.thread_idx()[0]):
        tensor[0] = Uint32(i)
        ops.red(tensor.iterator + i, 5, op="max")


@pytest.mark.parametrize(
    ("dtype", "call", "expected"),
    [
        (Uint32, lambda t: ops.red(t.iterator, 0x80000000, op="max"), "u32"),
        (Uint32, lambda t: ops.atom(t.iterator + 3, 5, op="min"), "u32"),
        (Uint32, lambda t: ops.red(cute.local_tile(t, (4,), (1,)).iterator, 5, op="max"), "u32"),
        (Uint32, in_a_loop, "u32"),
        (Uint64, lambda t: ops.multimem_red(t.iterator, 5, op="max"), "u64"),
        (Uint32, lambda t: ops.red(t.iterator, Int32(5), op="max"), "s32"),
        (Int32, lambda t: ops.red(t.iterator, 5, op="max"), "s32"),
        (Int64, lambda t: ops.red(t.iterator, 0x80000000, op="max"), "s64"),
        (Uint32, lambda t: ops.red(t.iterator.toint(), 0x80000000, op="max"), "u32"),
        (Uint32, lambda t: ops.red(t.iterator.toint(), -1, op="max"), "s32"),
    ],
)
def test_a_constant_has_its_tensor_s_signedness_or_the_only_one_that_holds_it(dtype, call, expected, caplog):
    assert (reduction(dtype, call), caplog.messages) == (expected, [])


@pytest.mark.parametrize(("dtype", "constant"), [(Uint32, -1), (Int32, 0x80000000)])
def test_a_constant_that_the_tensor_cannot_hold_is_refused(dtype, constant):
    with pytest.raises(
        ArgumentError, match=rf"holds {dtype.__name__}, which {constant} is not; write Int32\("
    ):
        reduction(dtype, lambda t: ops.red(t.iterator, constant, op="min"))


def test_a_constant_whose_signedness_nothing_tells_is_reported(caplog):
    assert reduction(Uint32, lambda t: ops.red(t.iterator.toint(), 5, op="max")) == "s32"
    assert "compares as signed" in caplog.text
