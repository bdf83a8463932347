"""The fused decode kernel: a layer's causal convolution, its decode step and its gated RMSNorm in one launch.

A block takes a whole head, since the norm needs all its rows. While the state is on its way to registers, each thread
convolves a channel or two into shared memory.

Value heads that share q and k all read those channels' history, which one of them then overwrites. They form a cluster,
whose barrier parts the reads from the write. Where there can be no such cluster, one block takes those heads in turn.

A step with a journal needs a block a head too, so it runs here even with neither convolution nor norm.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Final

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

import cula_core
from cula_core import ops
from cula_kernels.device.bounds import is_live
from cula_kernels.device.fakes import Dtype, strided
from cula_kernels.device.flow import branch, pick, repeat
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.layer.definition import ConvolutionForm, NormForm
from cula_kernels.recurrent.decode import down_first_axis, fake_decode_arguments
from cula_kernels.recurrent.entries import Entries, shared_bytes
from cula_kernels.recurrent.journal import Journal
from cula_kernels.recurrent.layer import Block, Convolution, Norm, StepTensors
from cula_kernels.recurrent.pool import Overlap, can_prefetch, prefetch_rows
from cula_kernels.recurrent.share import Rows, Share, Sharing
from cula_kernels.recurrent.step import Prepared, Token, TokenTensors, read_out, take_token
from cula_kernels.recurrent.transit import Transit
from cula_kernels.recurrent.variant import Variant

_LARGEST_CLUSTER: Final = 8
_AHEAD: Final = 132
"""On a 16-bit pool a block waits longer than it reads, so it prefetches for the block that comes so many later.

In fp32 those states would crowd L2.
"""


class FusedDecodeKernel(JitFunction):
    """The jit function for one variant. It takes tokens on either axis, as `DecodeKernel` does."""

    def __init__(
        self,
        variant: Variant,
        convolution: ConvolutionForm | None,
        norm: NormForm | None,
        flags: tuple[Dtype, ...] = (None, None),
    ) -> None:
        """`flags` are the dtypes of `has_journal` and `flush`."""
        self.variant, self.convolution, self.norm, self.flags = variant, convolution, norm, flags
        self.sharing = Sharing.dense(variant.key_size, variant.value_size)
        self.transit = Transit(variant.pool, self.sharing, variant.key_size)
        self.group = variant.value_heads // variant.heads if convolution else 1
        """How many heads read one history."""
        self.overlap = Overlap(variant.pool, self.sharing)

    def fake_arguments(self) -> tuple[object, ...]:
        variant, convolution, norm = self.variant, self.convolution, self.norm
        batch, axes = cute.sym_int(), (cute.sym_int(), cute.sym_int())
        tokens = fake_decode_arguments(variant, batch, axes)
        channels = 2 * variant.heads * variant.key_size + variant.value_heads * variant.value_size
        slots = tokens[5].shape[0]  # type: ignore[attr-defined]
        return (
            *tokens,
            convolution and strided(convolution.state_dtype, slots, channels, convolution.history),
            convolution and strided(convolution.weight_dtype, channels, convolution.width),
            convolution and strided(convolution.bias_dtype, channels),
            norm and strided(norm.gate_dtype, *axes, variant.value_heads, variant.value_size),
            norm and strided(norm.weight_dtype, norm.weight_size),
            variant.pool.fake_journal(tokens[5]),
            *(strided(dtype, batch) for dtype in self.flags),
            Float32(0),
        )

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        k: cute.Tensor,
        v: cute.Tensor,
        g: cute.Tensor | None,
        beta: cute.Tensor | None,
        pool: cute.Tensor,
        indices: cute.Tensor,
        rates: cute.Tensor | None,
        dt_bias: cute.Tensor | None,
        out: cute.Tensor,
        scale: Float32,
        constant: Float32,
        null_slot: Int64 | None,
        conv_state: cute.Tensor | None,
        conv_weight: cute.Tensor | None,
        conv_bias: cute.Tensor | None,
        gate: cute.Tensor | None,
        norm_weight: cute.Tensor | None,
        journal: cute.Tensor | None,
        has_journal: cute.Tensor | None,
        flush: cute.Tensor | None,
        eps: Float32,
        stream: CUstream,
    ) -> None:
        inputs = (*down_first_axis(q, k, v, g, beta), rates, dt_bias, constant)
        layer = (conv_state, conv_weight, conv_bias, norm_weight, journal, has_journal, flush, eps, scale)
        self.fused_decode(inputs, (pool, indices, null_slot, *down_first_axis(out, gate), *layer)).launch(
            **self._launch_options(indices.shape[0]), stream=stream
        )

    def cluster(self) -> int:
        fits = self.group <= _LARGEST_CLUSTER and cula_core.supports("barrier_cluster_arrive")
        return self.group if fits else 1

    def turns(self) -> int:
        """The heads that one block takes."""
        return self.group // self.cluster()

    def _overlaps(self) -> bool:
        return self.turns() == 1 and Overlap.is_possible()

    def _launch_options(self, batch: Int32) -> dict[str, object]:
        options = self.sharing.launch_shape(batch * (self.variant.value_heads // self.turns()))
        cluster = {"cluster": (self.cluster(), 1, 1)} if self.cluster() > 1 else {}
        size = self.transit.shared_bytes() + shared_bytes(self.variant.pool.journal)
        return options | cluster | {"use_pdl": self._overlaps(), "smem": size}

    @cute.kernel
    def fused_decode(self, inputs: Bundle, others: Bundle) -> None:
        self._run(TokenTensors(*inputs), StepTensors(*others))

    def _run(self, inputs: TokenTensors, tensors: StepTensors) -> None:
        variant, turns = self.variant, self.turns()
        n, head, _ = self.sharing.locate(cute.arch.block_idx()[0] * turns, variant.state_shape)
        sizes = (2 * variant.key_size + variant.value_size, variant.value_size)
        convolved, outputs = (cute.arch.alloc_smem(Float32, size, alignment=16) for size in sizes)
        if self._overlaps():
            self.overlap.await_previous_kernel(tensors.pool, tensors.indices)
        slot, ahead = Int64(tensors.indices[n]), None
        if self._overlaps() and variant.pool.dtype is not Float32 and can_prefetch(variant.pool):
            block = cutlass.min(cute.arch.block_idx()[0] + _AHEAD, cute.arch.grid_dim()[0] - 1)
            later, later_head, _ = self.sharing.locate(block, variant.state_shape)
            ahead = Int64(tensors.indices[later]), later_head

        def take_turn(turn: Int32) -> None:
            self._step(inputs, tensors, (n, head + turn, slot), ahead, convolved, outputs)
            if turns > 1:
                ops.barrier_sync(0)

        if turns > 1:
            repeat(0, turns, 1, take_turn)
        else:
            take_turn(Int32(0))

    def _prefetch(self, tensors: StepTensors, slot: Int64, head: Int32) -> Callable[[], None]:
        """Ask L2 for a later block's state. The function that it gives asks for its journal's entries."""
        prefetch_rows(tensors.pool, slot, head, 0, self.variant.value_size)
        if (form := self.variant.pool.journal) is None:
            return lambda: None
        inside = pick(is_live(slot, tensors.pool, None), slot, 0)
        return Journal(form, tensors.journal, inside, head, is_guess=True).prefetch

    def _step(
        self,
        inputs: TokenTensors,
        tensors: StepTensors,
        at: tuple[Int64, Int32, Int64],
        ahead: tuple[Int64, Int32] | None,
        convolved: cute.Pointer,
        outputs: cute.Pointer,
    ) -> None:
        variant, (n, head, slot) = self.variant, at
        share = Share(self.sharing, Int32(0), aligned=variant.aligned)
        block = Block(variant, self.sharing.threads, self.group, self.cluster())
        convolution = self.convolution and Convolution(block, inputs, tensors, n, head)

        def load_token() -> Callable[[], tuple[Prepared, Float32]]:
            """Start the loads. The function that it gives returns the token and its v, once it is convolved."""
            loaded: Any = inputs.gates(share, n, 0, head) if convolution else inputs.token(share, n, 0, head)
            if tensors.gate is not None:  # There are no registers to load it into yet.
                gate = tensors.gate[n, 0, head, None]
                ops.prefetch(gate.iterator + share.own_row * gate.stride[0])
            transform = variant.rule.transform(share, inputs, head)
            issue_loads()

            def prepare() -> tuple[Prepared, Float32]:
                token = Token(*convolution.read(share, convolved), *loaded) if convolution else loaded
                return transform(token), token.v

            return prepare

        # A state in fp32, a journal and a convolution leave no registers to load the token into yet.
        is_crowded = convolution and variant.pool.journal and variant.pool.dtype is Float32
        prepare: Callable[[], Any] = (lambda: load_token()()) if is_crowded else load_token()

        def advance() -> None:
            stored = tensors.pool[slot, head, None, None]
            journal = variant.pool.journal and Journal(variant.pool.journal, tensors.journal, slot, head)
            if journal and tensors.has_journal is not None:
                journal.forget_unless(tensors.has_journal[n] != 0)
            stays = True if tensors.flush is None else tensors.flush[n] == 0
            history = convolution.load_history(slot) if convolution else []
            fetched = self.transit.fetch(share, stored)
            issue_loads()
            entries: Any = journal and Entries(journal, self.sharing.threads, self.transit.shared_bytes())
            prefetch_entries: Any = self._prefetch(tensors, *ahead) if ahead else lambda: None
            if convolution:
                convolution.run(slot, history, convolved)

            def rewrite(token: tuple[Prepared, Float32], before: Rows) -> None:
                state = take_token(share, before, *token)
                norm = load_norm()
                self.transit.store(share, stored, state)
                issue_loads()
                finish(read_out(share, state, token[0].q, tensors.scale), norm)

            def append(journal: Journal) -> None:
                token, v = prepare()
                prefetch_entries()
                norm = load_norm()
                u, result = entries.take_token(share, fetched(), token, v)
                journal.append(share, token, u)
                finish(tensors.scale * result, norm)

            def fold_in(journal: Journal) -> None:
                """The token is loaded again, as there are no registers for it beside the entries."""
                prefetch_entries()
                state = entries.advance(share, fetched())
                journal.move_to(Int32(0))
                rewrite(load_token()(), state)

            if journal:
                has_room = journal.has_room(1) if stays is True else journal.has_room(1) & stays
                branch(has_room, partial(append, journal), partial(fold_in, journal))
            else:
                rewrite(prepare(), fetched())

        def load_norm() -> Norm | None:
            return Norm(self.norm, tensors, n, head) if self.norm else None

        def finish(result: Float32, norm: Norm | None) -> None:
            o = tensors.out[n, 0, head, None]
            if norm:
                share.store_own(cute.make_tensor(outputs, cute.make_layout(variant.value_size)), result)
                ops.barrier_sync(0)
                norm.store(outputs, o)
            else:
                share.store_own(o, result)

        live = is_live(slot, tensors.pool, tensors.null_slot)
        branch(live, advance, lambda: share.store_own(tensors.out[n, 0, head, None], Float32(0)))
