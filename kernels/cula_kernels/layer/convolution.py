"""The causal convolution of whole sequences. Each input is read once, and a run's first few again from L2.

A sequence's first run is the only one that reads its state, so it also stores the states that the sequence leaves.
"""

from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Boolean, Float32, Int32, Int64, Numeric, cute

from cula_kernels.device.bounds import clamped, is_kept, is_live
from cula_kernels.device.fakes import Dtype, aligned, strided
from cula_kernels.device.flow import branch, either, pick, repeat, when
from cula_kernels.device.jit import Bundle, JitFunction
from cula_kernels.device.math import QUAD, Floats, mod, plus, widen
from cula_kernels.device.overlap import can_overlap, take_over
from cula_kernels.device.ptxas import launch_bounds
from cula_kernels.layer.definition import Activation, ConvolutionForm, activated, filtered
from cula_kernels.layer.excess import TERM_CHANNELS, own_excess, paired_channel, store_excess
from cula_kernels.layer.runs import THREADS, TokenRun, Track, blocks_per_run, each_step

Window = tuple[Floats, ...]
"""The quads of some neighbouring tokens."""


class Filter(NamedTuple):
    """What both passes read besides the tokens."""

    weight: Any
    bias: Any
    bounds: Any
    initial: Any
    """`[slots, C, history]`"""


class Slots(NamedTuple):
    """The tensors that say where a pool's states lie, or their dtypes. Without them, a sequence's is at its index."""

    indices: Any = None
    has_state: Any = None
    offsets: Any = None
    kept_indices: Any = None


@dataclass(frozen=True)
class ConvolutionVariant:
    form: ConvolutionForm
    dtype: type[Numeric]
    parts: tuple[tuple[int, ...], ...]
    """For each input, its shape after B and T."""
    activation: Activation | None
    bounds_dtype: Dtype = None
    final_dtype: Dtype = None
    has_excess: bool = False
    """Whether it also gives the `excess` of its first two parts, which are q and k."""

    @property
    def channels(self) -> int:
        return sum(map(prod, self.parts))

    @property
    def excess_shape(self) -> tuple[int, int]:
        """After B and T."""
        heads, size = self.parts[0]
        return heads, size // TERM_CHANNELS

    def fake_excess(self, axes: tuple[Any, Any]) -> cute.Tensor | None:
        if not self.has_excess:
            return None
        return aligned(Float32, *axes, *self.excess_shape, packed=(self.excess_shape[1], 1), multiple=1)

    def fake_tokens(self, axes: tuple[Any, Any]) -> tuple[Any, ...]:
        return tuple(aligned(self.dtype, *axes, *shape) for shape in self.parts)

    def fake_states(self, dtype: Dtype) -> cute.Tensor | None:
        return strided(dtype, cute.sym_int64(), self.channels, self.form.history)

    def fake_filter(self) -> tuple[Any, ...]:
        form = self.form
        return (
            strided(form.weight_dtype, self.channels, form.width),
            strided(form.bias_dtype, self.channels),
            strided(self.bounds_dtype, cute.sym_int()),
            self.fake_states(form.state_dtype),
        )

    def launch_shape(self, runs: Int32, resident: int) -> dict[str, object]:
        """A multiprocessor has registers for `resident` threads, unless the convolution is wide."""
        grid = runs * blocks_per_run(self.channels), 1, 1
        return {
            "grid": grid,
            "block": (THREADS, 1, 1),
            "use_pdl": can_overlap(),
            **launch_bounds(resident if self.form.width <= 4 else 256),
        }


class Walk:
    """One thread's view of its run. A thread that has no quad of its own reads the last one, and stores nothing."""

    def __init__(
        self,
        variant: ConvolutionVariant,
        inputs: Bundle,
        given: Filter,
        span: Int32,
        block: Any = None,
        threads: int = THREADS,
    ) -> None:
        """`block` is by default the thread's own, which has that many `threads`."""
        block = cute.arch.block_idx()[0] if block is None else block
        each = blocks_per_run(variant.channels, threads)
        own = QUAD * (mod(block, each) * threads + cute.arch.thread_idx()[0])
        self.form, self.initial, self.has_quad = variant.form, given.initial, own < variant.channels
        self.channel = cutlass.min(own, Int32(variant.channels - QUAD))
        if variant.has_excess:
            self.channel = paired_channel(self.channel, prod(variant.parts[0]))
        self.channels = [self.channel + i for i in range(QUAD)]
        self.weights = [
            tuple(given.weight[c, i].to(Float32) for i in range(self.form.width)) for c in self.channels
        ]
        self.biases = [0.0 if given.bias is None else given.bias[c].to(Float32) for c in self.channels]
        rows, length = inputs[0].shape[:2]
        self.run = TokenRun.of(block // each, given.bounds, rows, length, span)
        self.x = self.track(inputs)
        self.slot, self.goes_on = Int64(self.run.sequence), Boolean(True)
        """Where the sequence's initial state lies, and whether it counts."""

    def track(self, parts: Bundle) -> Track:
        return Track.through(parts, self.run, self.channel)

    def input(self, token: Int32) -> Floats:
        """Of any token up to the last. Those before the sequence come from its state, or are zeros."""
        zeros = (Float32(0),) * QUAD

        def kept() -> Floats:
            if self.initial is None:
                return zeros
            column = token + self.form.history
            values = (self.initial[self.slot, c, column].to(Float32) for c in self.channels)
            return tuple(pick(self.goes_on, x, 0.0) for x in values)

        quad: Floats = either(token >= 0, partial(self.x.read, token), kept, zeros)
        return quad

    def before(self, token: Int32, count: int) -> Window:
        return tuple(self.input(token - count + i) for i in range(count))

    def sums(self, window: Window) -> Floats:
        """The convolution before its activation."""
        return tuple(map(filtered, zip(*window, strict=True), self.weights, self.biases))

    def clear(self, track: Track) -> None:
        zeros = partial(track.store, values=(Float32(0),) * QUAD)
        when(self.has_quad, lambda: repeat(self.run.first, self.run.stop, 1, zeros))

    def store_column(self, states: cute.Tensor, slot: Any, column: Any, quad: Floats) -> None:
        for c, x in zip(self.channels, quad, strict=True):
            states[slot, c, column] = x.to(states.element_type)


class ConvolutionKernel(JitFunction):
    resident = 512

    def __init__(
        self, variant: ConvolutionVariant, slots: Slots, has_null: bool = False, has_residual: bool = False
    ) -> None:
        self.variant, self.slots, self.has_null, self.has_residual = variant, slots, has_null, has_residual

    def fake_arguments(self) -> tuple[object, ...]:
        variant, slots = self.variant, self.slots
        axes, batch, columns = (cute.sym_int(), cute.sym_int()), cute.sym_int(), cute.sym_int()
        residual = variant.fake_tokens(axes)[0] if self.has_residual else None
        final, null_slot = variant.fake_states(variant.final_dtype), Int64(0) if self.has_null else None
        return (
            variant.fake_tokens(axes),
            (
                *variant.fake_filter(),
                *(strided(dtype, batch) for dtype in slots[:2]),
                *(strided(dtype, batch, columns) for dtype in slots[2:]),
            ),
            (variant.fake_tokens(axes), residual, final, null_slot, variant.fake_excess(axes)),
            Int32(0),
            Int32(0),
        )

    @cute.jit
    def __call__(
        self,
        inputs: Bundle,
        given: Bundle,
        others: Bundle,
        runs: Int32,
        span: Int32,
        stream: CUstream,
    ) -> None:
        """`given` is a `Filter` and `Slots`. `others` are the outputs, residual, final states, null slot and excess."""
        self.convolve(inputs, given, others, span).launch(
            **self.variant.launch_shape(runs, self.resident), stream=stream
        )

    @cute.kernel
    def convolve(self, inputs: Bundle, given: Bundle, others: Bundle, span: Int32) -> None:
        take_over()
        self._run(Walk(self.variant, inputs, Filter(*given[:4]), span), Slots(*given[4:]), *others)

    def _run(
        self,
        walk: Walk,
        slots: Slots,
        outputs: Bundle,
        residual: Any,
        final: Any,
        null_slot: Int64 | None,
        excess: Any,
    ) -> None:
        run, y, is_real = walk.run, walk.track(outputs), walk.run.is_sequence
        if slots.indices is not None:
            walk.slot = Int64(slots.indices[run.sequence])
            is_real &= is_live(walk.slot, final, null_slot) & (run.length > 0)
        if slots.has_state is not None:
            walk.goes_on = slots.has_state[run.sequence] != 0

        def leave(slot: Int64, tokens: Int32) -> None:
            for column, quad in enumerate(walk.before(tokens, walk.form.history)):
                walk.store_column(final, slot, column, quad)

        def leave_checkpoint(column: Int32) -> None:
            offset, slot = (Int64(each[run.sequence, column]) for each in (slots.offsets, slots.kept_indices))
            wanted = is_kept(offset, run.length, slot, final, null_slot)
            when(wanted, lambda: leave(slot, clamped(offset, 0, run.length)))

        def leave_states() -> None:
            if slots.offsets is not None:
                repeat(0, slots.offsets.shape[1], 1, leave_checkpoint)
            leave(walk.slot, run.length)

        def convolve() -> None:
            added = None if residual is None else walk.track((residual,))
            when(run.first < run.stop, partial(self._follow, walk, y, added, excess))
            if final is not None:
                # Lanes with no quad have read the last one's state.
                cute.arch.sync_threads()
                when((run.first == 0) & walk.has_quad, leave_states)

        branch(is_real, convolve, partial(walk.clear, y))

    def _follow(self, walk: Walk, y: Track, added: Track | None, excess: cute.Tensor | None) -> None:
        run, activation = walk.run, self.variant.activation
        stop = pick(walk.has_quad, run.stop, 0)

        def step(first: Int32, loaded: Any, window: Window) -> Window:
            shares = []
            for i, (own, x, *residual) in enumerate(zip(y.step_from(first), *loaded, strict=True)):
                window = (*window, widen(x, y.dtype))
                sums = walk.sums(window)
                quad = tuple(activated(activation, z) for z in sums) if activation else sums
                quad = plus(quad, widen(residual[0], y.dtype)) if residual else quad
                when(i < stop - first, partial(own.store, 0, quad))
                shares += [] if excess is None else [own_excess(quad, y.dtype)]
                window = window[1:]
            if excess is not None:
                store_excess(excess, run, walk.channel, first, shares)
            return window

        tracks = (walk.x, added) if added else (walk.x,)
        each_step(tracks, (run.first, run.stop, run.stop), step, walk.before(run.first, walk.form.width - 1))


EXAMPLE = ConvolutionVariant(
    ConvolutionForm(4, 3, None, BFloat16), BFloat16, ((32, 128),) * 3, "silu", bounds_dtype=Int32
)
"""What the targets compile: packed q, k and v of 32 heads of 128, in bf16."""


def example() -> tuple[object, ...]:
    return ConvolutionKernel(EXAMPLE, Slots()).as_target()


def excess_example() -> tuple[object, ...]:
    return ConvolutionKernel(replace(EXAMPLE, has_excess=True), Slots()).as_target()
