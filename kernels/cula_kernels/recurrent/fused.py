"""The fused decode kernel: a layer's causal convolution, its decode step and its gated RMSNorm in one launch.

With x a channel of q, k or v, and the W - 1 inputs before it in the convolution's own pool:

    x <- silu(bias + sum_i weight_i x_{t-W+1+i})
    o <- o / sqrt(mean(o^2) + eps) * weight * activation(gate)          the mean is over a head

A block takes a whole head, since the norm needs all its rows. While the state is on its way to registers, each thread
convolves a channel or two into shared memory.

Value heads that share q and k all read those channels' history, which one of them then overwrites. They form a cluster,
whose barrier parts the reads from the write. Where there can be no such cluster, one block takes those heads in turn.

A step with a journal needs a block a head too, so it runs here even with neither convolution nor norm.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any, Final, Literal, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, Numeric, cute

import cula_core
from cula_core import ops
from cula_kernels.device.flow import branch, pick, repeat, when
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.math import Floats, mod, sigmoid, silu, sum_over_warp, times
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.recurrent.decode import down_first_axis, fake_decode_arguments
from cula_kernels.recurrent.entries import Entries, shared_bytes
from cula_kernels.recurrent.journal import Journal
from cula_kernels.recurrent.pool import Overlap, is_live
from cula_kernels.recurrent.share import WARP, Rows, Share, Sharing
from cula_kernels.recurrent.step import Prepared, Token, TokenTensors, read_out, take_token
from cula_kernels.recurrent.transit import Transit
from cula_kernels.recurrent.variant import Dtype, Variant, strided

_LARGEST_CLUSTER: Final = 8

Activation = Literal["sigmoid", "silu"]


@dataclass(frozen=True)
class ConvolutionForm:
    width: int
    history: int
    """The inputs that a slot keeps of each channel, oldest first: `width` or one fewer."""
    state_dtype: type[Numeric]
    weight_dtype: type[Numeric]
    bias_dtype: Dtype = None


@dataclass(frozen=True)
class NormForm:
    activation: Activation
    gate_dtype: Dtype
    weight_dtype: Dtype
    weight_size: int
    """V, or HV * V for a weight that differs between heads."""


class _Tensors(NamedTuple):
    """What a launch has besides its `TokenTensors`."""

    pool: cute.Tensor
    indices: cute.Tensor
    null_slot: Int64 | None
    out: cute.Tensor
    gate: cute.Tensor | None
    conv_state: Any
    conv_weight: Any
    conv_bias: cute.Tensor | None
    norm_weight: cute.Tensor | None
    journal: cute.Tensor | None
    eps: Float32
    scale: Float32


class FusedDecodeKernel(JitFunction):
    """The jit function for one variant. It takes tokens on either axis, as `DecodeKernel` does."""

    def __init__(self, variant: Variant, convolution: ConvolutionForm | None, norm: NormForm | None) -> None:
        self.variant, self.convolution, self.norm = variant, convolution, norm
        self.sharing = Sharing.dense(variant.key_size, variant.value_size)
        self.transit = Transit(variant.pool, self.sharing, variant.key_size)
        self.group = variant.value_heads // variant.heads if convolution else 1
        """How many heads read one history."""
        # A wave of whole heads nearly fills L2, so no block prefetches for a later one.
        self.overlap = Overlap(variant.pool, self.sharing)
        if variant.pool.journal and variant.pool.dtype is not Float32:
            # Here a block waits longer than it reads, and half a wave leaves room.
            self.overlap = Overlap(variant.pool, self.sharing, wave=132, leaders=2**30)

    def fake_arguments(self) -> tuple[object, ...]:
        variant, convolution, norm = self.variant, self.convolution, self.norm
        axes = (cute.sym_int(), cute.sym_int())
        tokens = fake_decode_arguments(variant, cute.sym_int(), axes)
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
        eps: Float32,
        stream: CUstream,
    ) -> None:
        inputs = (*down_first_axis(q, k, v, g, beta), rates, dt_bias, constant)
        layer = (conv_state, conv_weight, conv_bias, norm_weight, journal, eps, scale)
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
        self._run(TokenTensors(*inputs), _Tensors(*others))

    def _run(self, inputs: TokenTensors, tensors: _Tensors) -> None:
        variant, turns = self.variant, self.turns()
        n, head, _ = self.sharing.locate(cute.arch.block_idx()[0] * turns, variant.state_shape)
        sizes = (2 * variant.key_size + variant.value_size, variant.value_size)
        convolved, outputs = (cute.arch.alloc_smem(Float32, size, alignment=16) for size in sizes)
        if self._overlaps():
            self.overlap.await_previous_kernel(tensors.pool, tensors.indices)
        slot = Int64(tensors.indices[n])

        def take_turn(turn: Int32) -> None:
            self._step(inputs, tensors, (n, head + turn, slot), convolved, outputs)
            if turns > 1:
                ops.barrier_sync(0)

        if turns > 1:
            repeat(0, turns, 1, take_turn)
        else:
            take_turn(Int32(0))

    def _step(
        self,
        inputs: TokenTensors,
        tensors: _Tensors,
        at: tuple[Int64, Int32, Int64],
        convolved: cute.Pointer,
        outputs: cute.Pointer,
    ) -> None:
        variant, (n, head, slot) = self.variant, at
        share = Share(self.sharing, Int32(0), aligned=variant.aligned)
        convolution = self.convolution and _Convolution(self, inputs, tensors, n, head)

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

        is_crowded = convolution and variant.pool.journal and variant.pool.dtype is Float32
        prepare = (lambda: load_token()()) if is_crowded else load_token()

        def advance() -> None:
            stored = tensors.pool[slot, head, None, None]
            journal = variant.pool.journal and Journal(variant.pool.journal, tensors.journal, slot, head)
            history = convolution.load_history(slot) if convolution else []
            fetched = self.transit.fetch(share, stored)
            issue_loads()
            entries: Any = journal and Entries(journal, self.sharing.threads, self.transit.shared_bytes())
            if convolution:
                convolution.run(slot, history, convolved)

            def rewrite(token: tuple[Prepared, Float32], before: Rows) -> None:
                state = take_token(share, before, *token)
                norm = self.norm and _Norm(self.norm, tensors, n, head)
                self.transit.store(share, stored, state)
                issue_loads()
                finish(read_out(share, state, token[0].q, tensors.scale), norm)

            def append(journal: Journal) -> None:
                token, v = prepare()
                norm = self.norm and _Norm(self.norm, tensors, n, head)
                u, result = entries.take_token(share, fetched(), token, v)
                journal.append(share, token, u)
                finish(tensors.scale * result, norm)

            def fold_in(journal: Journal) -> None:
                """The token is loaded again, as there are no registers for it beside the entries."""
                state = entries.advance(share, fetched())
                journal.move_to(Int32(0))
                rewrite(load_token()(), state)

            if journal:
                branch(journal.has_room(1), partial(append, journal), partial(fold_in, journal))
            else:
                rewrite(prepare(), fetched())

        def finish(result: Float32, norm: _Norm | None) -> None:
            o = tensors.out[n, 0, head, None]
            if norm:
                share.store_own(cute.make_tensor(outputs, cute.make_layout(variant.value_size)), result)
                ops.barrier_sync(0)
                norm.store(outputs, o)
            else:
                share.store_own(o, result)

        live = is_live(slot, tensors.pool, tensors.null_slot)
        branch(live, advance, lambda: share.store_own(tensors.out[n, 0, head, None], Float32(0)))


class _Channel(NamedTuple):
    """One channel that a thread convolves. A thread that has none left reads the last one again."""

    place: Int32
    """Among the head's q, k and v, end to end."""
    index: Int32
    """Among all the layer's channels: every head of q, then of k, then of v."""
    within: Int32
    """In its own vector."""
    in_q: Boolean
    in_v: Boolean

    @classmethod
    def all_of(cls, kernel: FusedDecodeKernel, head: Int32) -> list["_Channel"]:
        variant, key_head, channels = kernel.variant, head // kernel.group, []
        key_size, keys = variant.key_size, variant.heads * variant.key_size
        size = 2 * key_size + variant.value_size
        for first in range(0, size, kernel.sharing.threads):
            place = cute.arch.thread_idx()[0] + first
            read = cutlass.min(place, Int32(size - 1))
            in_q, in_v = read < key_size, read >= 2 * key_size
            within = read - pick(in_q, Int32(0), pick(in_v, Int32(2 * key_size), key_size))
            start = pick(
                in_v, 2 * keys + head * variant.value_size, key_head * key_size + pick(in_q, Int32(0), keys)
            )
            channels.append(cls(place, start + within, within, in_q, in_v))
        return channels


class _Convolution:
    """Making it starts the loads that do not depend on the slot."""

    def __init__(
        self, kernel: FusedDecodeKernel, inputs: TokenTensors, tensors: _Tensors, n: Int64, head: Int32
    ):
        self._kernel, self._tensors, group = kernel, tensors, kernel.group
        self._size = 2 * kernel.variant.key_size + kernel.variant.value_size
        self._channels, self._is_last = _Channel.all_of(kernel, head), mod(head, group) == group - 1
        vectors = (
            inputs.q[n, 0, head // group, None],
            inputs.k[n, 0, head // group, None],
            inputs.v[n, 0, head, None],
        )
        self._inputs = [_load_input(vectors, each) for each in self._channels]
        self._weights = [_load_vector(tensors.conv_weight[each.index, None]) for each in self._channels]
        bias = tensors.conv_bias
        self._biases = [0.0 if bias is None else bias[each.index].to(Float32) for each in self._channels]

    def load_history(self, slot: Int64) -> list[Floats]:
        """For each channel, the inputs that the convolution reads. They come ahead of the state, which takes longer."""
        count = len(self._weights[0]) - 1
        history = [
            _load_vector(self._tensors.conv_state[slot, each.index, None], count) for each in self._channels
        ]
        issue_loads()
        if self._kernel.cluster() > 1:
            ops.barrier_cluster_arrive()
        return history

    def run(self, slot: Int64, history: list[Floats], convolved: cute.Pointer) -> None:
        """Leave the token's q, k and v in shared memory. The history moves on by one input."""
        windows = [(*before, x) for before, x in zip(history, self._inputs, strict=True)]
        for each, window, weights, bias in zip(
            self._channels, windows, self._weights, self._biases, strict=True
        ):
            y = reduce(add, times(window, weights), bias)
            when(each.place < self._size, partial(ops.st_shared, convolved + each.place, (silu(y),)))
        ops.barrier_sync(0)
        if self._kernel.cluster() > 1:
            ops.barrier_cluster_wait()
        for each, window in zip(self._channels, windows, strict=True):
            is_written = (each.place < self._size) & (each.in_v | self._is_last)
            when(is_written, partial(_store_latest, self._tensors.conv_state[slot, each.index, None], window))

    def read(self, share: Share, convolved: cute.Pointer) -> tuple[Any, ...]:
        """Those, as `share` deals them out."""
        key_size = self._kernel.variant.key_size
        q, k = (share.read_channels(convolved + start, key_size) for start in (0, key_size))
        return q, k, *ops.ld_shared(convolved + 2 * key_size + share.own_row, dtype=Float32)


def _load_input(vectors: tuple[cute.Tensor, ...], channel: _Channel) -> Float32:
    """From q, k or v. Choosing the address makes it one load."""
    of_q, of_k, of_v = (Int64((each.iterator + channel.within * each.stride[0]).toint()) for each in vectors)
    address = pick(channel.in_q, of_q, pick(channel.in_v, of_v, of_k))
    pointer = cute.make_ptr(vectors[0].element_type, address, vectors[0].memspace, assumed_align=2)
    return cute.make_tensor(pointer, cute.make_layout(1))[0].to(Float32)


def _load_vector(vector: cute.Tensor, last: int | None = None) -> Floats:
    size = cute.size(vector)
    return tuple(vector[i].to(Float32) for i in range(0 if last is None else size - last, size))


def _store_latest(kept: cute.Tensor, window: Floats) -> None:
    for i, x in enumerate(window[-cute.size(kept) :]):
        kept[i] = x.to(kept.element_type)


class _Norm:
    """Thread i finishes row i. Making it starts the loads of that row's gate and weight."""

    def __init__(self, form: NormForm, tensors: _Tensors, n: Int64, head: Int32) -> None:
        self._form, self._eps, self._size = form, tensors.eps, tensors.out.shape[3]
        self._thread = cute.arch.thread_idx()[0]
        row = mod(self._thread, self._size)
        self._gate = None if tensors.gate is None else tensors.gate[n, 0, head, row].to(Float32)
        self._weight = 1.0
        if tensors.norm_weight is not None:
            self._weight = tensors.norm_weight[mod(head * self._size + row, form.weight_size)].to(Float32)

    def store(self, outputs: cute.Pointer, o: cute.Tensor) -> None:
        def finish() -> None:
            lane = mod(self._thread, WARP)
            mine = [ops.ld_shared(outputs + lane + i, dtype=Float32)[0] for i in range(0, self._size, WARP)]
            total = sum_over_warp(reduce(add, (x * x for x in mine)))
            factor = ops.rsqrt(total * (1 / self._size) + self._eps, ftz=True) * self._weight
            if self._gate is not None:
                factor *= (silu if self._form.activation == "silu" else sigmoid)(self._gate)
            (x,) = ops.ld_shared(outputs + self._thread, dtype=Float32)
            o[self._thread] = (x * factor).to(o.element_type)

        when(self._thread < self._size, finish)
