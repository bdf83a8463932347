"""The fused decode kernel: a layer's causal convolution, its decode step and its gated RMSNorm in one launch.

A block takes a whole head, since the norm needs all its rows. While the state is on its way to registers, each thread
convolves a few channels into shared memory.

Value heads that share q and k all read those channels' history, which one of them then overwrites. They form a cluster,
whose barrier parts the reads from the write. Where there can be no such cluster, one block takes those heads in turn.

A step with a journal needs a block a head too, so it runs here even with neither convolution nor norm.
"""

from functools import partial
from typing import Any, Final

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

import cula_core
from cula_core import ops
from cula_kernels.device.bounds import is_live
from cula_kernels.device.fakes import Dtype, strided
from cula_kernels.device.flow import branch, repeat
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.overlap import can_overlap
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.layer.definition import ConvolutionForm, NormForm
from cula_kernels.recurrent.answers import LANES
from cula_kernels.recurrent.decode import down_first_axis, fake_decode_arguments
from cula_kernels.recurrent.entries import shared_bytes
from cula_kernels.recurrent.journal import Journal
from cula_kernels.recurrent.journalled import JournalledStep
from cula_kernels.recurrent.layer import Block, Convolution, Norm, StepTensors
from cula_kernels.recurrent.lookahead import Lookahead
from cula_kernels.recurrent.share import Share, Sharing, most_lanes
from cula_kernels.recurrent.step import Prepared, Token, TokenTensors, read_out, take_token
from cula_kernels.recurrent.transit import Transit
from cula_kernels.recurrent.variant import JournalForm, Variant

_LARGEST_CLUSTER: Final = 8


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
        pool = variant.pool
        self.sharing = (
            pool.journal_sharing() if pool.journal else Sharing.dense(variant.key_size, variant.value_size)
        )
        self.transit = Transit(variant.pool, self.sharing, variant.key_size)
        self.group = variant.value_heads // variant.heads if convolution else 1
        """How many heads read one history."""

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
        return self.turns() == 1 and can_overlap()

    def _launch_options(self, batch: Int32) -> dict[str, object]:
        options = self.sharing.launch_shape(batch * (self.variant.value_heads // self.turns()))
        cluster = {"cluster": (self.cluster(), 1, 1)} if self.cluster() > 1 else {}
        journal = self.variant.pool.journal
        size = shared_bytes(journal, self.sharing, LANES) if journal else self.transit.shared_bytes()
        return options | cluster | {"use_pdl": self._overlaps(), "smem": size}

    @cute.kernel
    def fused_decode(self, inputs: Bundle, others: Bundle) -> None:
        self._run(TokenTensors(*inputs), StepTensors(*others))

    def _run(self, inputs: TokenTensors, tensors: StepTensors) -> None:
        variant, turns = self.variant, self.turns()
        n, head, _ = self.sharing.locate(cute.arch.block_idx()[0] * turns, variant.state_shape)
        sizes = (2 * variant.key_size + variant.value_size, variant.value_size)
        convolved, outputs = (cute.arch.alloc_smem(Float32, size, alignment=16) for size in sizes)
        fraction = 0 if turns > 1 else 0.5 if variant.pool.journal else 0.25
        ahead = Lookahead(variant.pool, self.sharing, tensors.pool, tensors.indices, fraction)
        slot = Int64(tensors.indices[n])

        def take_turn(turn: Int32) -> None:
            self._step(inputs, tensors, (n, head + turn, slot), ahead, convolved, outputs)
            if turns > 1:
                ops.barrier_sync(0)

        if turns > 1:
            repeat(0, turns, 1, take_turn)
        else:
            take_turn(Int32(0))

    def _step(
        self,
        inputs: TokenTensors,
        tensors: StepTensors,
        at: tuple[Int64, Int32, Int64],
        ahead: Lookahead,
        convolved: cute.Pointer,
        outputs: cute.Pointer,
    ) -> None:
        variant, (n, head, slot) = self.variant, at
        share = Share(self.sharing, Int32(0), aligned=variant.aligned)
        block = Block(variant, self.sharing.threads, self.group, self.cluster())
        convolution = self.convolution and Convolution(block, inputs, tensors, n, head)
        channels, form = share, variant.pool.journal
        if form:
            channels = Share(Sharing(most_lanes(variant.key_size), 1, 1), Int32(0), aligned=variant.aligned)
        loaded: Any = (
            inputs.gates(channels, n, 0, head) if convolution else inputs.token(channels, n, 0, head, share)
        )
        if tensors.gate is not None:  # There are no registers to load it into yet.
            gate = tensors.gate[n, 0, head, None]
            ops.prefetch(gate.iterator + share.own_row * gate.stride[0])
        transform = variant.rule.transform(channels, inputs, head)
        issue_loads()

        def prepare() -> tuple[Prepared, Float32]:
            """The token and its v, once it is convolved."""
            token = Token(*convolution.read(channels, share, convolved), *loaded) if convolution else loaded
            return transform(token), token.v

        def rewrite() -> None:
            stored = tensors.pool[slot, head, None, None]
            history = convolution.load_history(slot) if convolution else []
            fetched = self.transit.fetch(share, stored)
            issue_loads()
            ahead.prefetch()
            if convolution:
                convolution.run(slot, history, convolved)
            token, v = prepare()
            state = take_token(share, fetched(), token, v)
            norm = load_norm()
            self.transit.store(share, stored, state)
            issue_loads()
            finish(read_out(share, state, token.q, tensors.scale), norm)

        def append(form: JournalForm) -> None:
            stored, journal = tensors.pool[slot, head, None, None], Journal(form, tensors.journal, slot, head)
            if tensors.has_journal is not None:
                journal.forget_unless(tensors.has_journal[n] != 0)
            must_flush = False if tensors.flush is None else tensors.flush[n] != 0
            history = convolution.load_history(slot) if convolution else []
            fetched = share.fetch_state(stored)
            ahead.guess_cursor(tensors.journal)
            issue_loads()
            step = JournalledStep(journal, share)
            if convolution:
                convolution.run(slot, history, convolved)
            (token, v), norm = prepare(), load_norm()
            step.settle(channels, token)
            ahead.prefetch()
            result = step.answer(token, v, fetched)
            finish(tensors.scale * result, norm)
            if not norm:
                ops.barrier_sync(0)
            step.keep(stored, fetched, must_flush)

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
        branch(
            live,
            partial(append, form) if form else rewrite,
            lambda: share.store_own(tensors.out[n, 0, head, None], Float32(0)),
        )
