"""The convolution and the norm of `layer.definition`, as the fused decode step takes them: for one token and head."""

from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from cula_core import ops
from cula_kernels.device.flow import pick, when
from cula_kernels.device.math import WARP, Floats, mod, silu, sum_over_warp
from cula_kernels.device.ptxas import issue_loads
from cula_kernels.layer.definition import NormForm, activated, filtered, inverse_rms
from cula_kernels.recurrent.share import Share
from cula_kernels.recurrent.step import TokenTensors
from cula_kernels.recurrent.variant import Variant


class StepTensors(NamedTuple):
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
    has_journal: cute.Tensor | None
    flush: cute.Tensor | None
    eps: Float32
    scale: Float32


class Block(NamedTuple):
    """The one that takes a head."""

    variant: Variant
    threads: int
    group: int
    """How many heads read one history."""
    cluster: int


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
    def all_of(cls, block: Block, head: Int32) -> list["_Channel"]:
        variant, key_head, channels = block.variant, head // block.group, []
        key_size, keys = variant.key_size, variant.heads * variant.key_size
        size = 2 * key_size + variant.value_size
        for first in range(0, size, block.threads):
            place = cute.arch.thread_idx()[0] + first
            read = cutlass.min(place, Int32(size - 1))
            in_q, in_v = read < key_size, read >= 2 * key_size
            within = read - pick(in_q, Int32(0), pick(in_v, Int32(2 * key_size), key_size))
            start = pick(
                in_v, 2 * keys + head * variant.value_size, key_head * key_size + pick(in_q, Int32(0), keys)
            )
            channels.append(cls(place, start + within, within, in_q, in_v))
        return channels


class Convolution:
    """Making it starts the loads that do not depend on the slot."""

    def __init__(self, block: Block, inputs: TokenTensors, tensors: StepTensors, n: Int64, head: Int32):
        self._block, self._tensors, group = block, tensors, block.group
        self._size = 2 * block.variant.key_size + block.variant.value_size
        self._channels, self._is_last = _Channel.all_of(block, head), mod(head, group) == group - 1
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
        if self._block.cluster > 1:
            ops.barrier_cluster_arrive()
        return history

    def run(self, slot: Int64, history: list[Floats], convolved: cute.Pointer) -> None:
        """Leave the token's q, k and v in shared memory. The history moves on by one input."""
        windows = [(*before, x) for before, x in zip(history, self._inputs, strict=True)]
        for each, window, weights, bias in zip(
            self._channels, windows, self._weights, self._biases, strict=True
        ):
            y = filtered(window, weights, bias)
            when(each.place < self._size, partial(ops.st_shared, convolved + each.place, (silu(y),)))
        ops.barrier_sync(0)
        if self._block.cluster > 1:
            ops.barrier_cluster_wait()
        for each, window in zip(self._channels, windows, strict=True):
            is_written = (each.place < self._size) & (each.in_v | self._is_last)
            when(is_written, partial(_store_latest, self._tensors.conv_state[slot, each.index, None], window))

    def read(self, channels: Share, rows: Share, convolved: cute.Pointer) -> tuple[Any, ...]:
        """Those, as the two deal them out."""
        key_size = self._block.variant.key_size
        q, k = (channels.read_channels(convolved + start, key_size) for start in (0, key_size))
        return q, k, *ops.ld_shared(convolved + 2 * key_size + rows.own_row, dtype=Float32)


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


class Norm:
    """Thread i finishes row i. Making it starts the loads of that row's gate and weight."""

    def __init__(self, form: NormForm, tensors: StepTensors, n: Int64, head: Int32) -> None:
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
            factor = inverse_rms(total, self._size, self._eps) * self._weight
            if self._gate is not None:
                factor *= activated(self._form.activation, self._gate)
            (x,) = ops.ld_shared(outputs + self._thread, dtype=Float32)
            o[self._thread] = (x * factor).to(o.element_type)

        when(self._thread < self._size, finish)
