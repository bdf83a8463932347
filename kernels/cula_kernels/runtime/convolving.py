"""The launches of a causal convolution, forward and backward. Its inputs are `x`, or else q, k and v."""

from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any, Final

import torch

from cula_kernels.device.math import QUAD
from cula_kernels.layer.convolution import ConvolutionKernel, ConvolutionVariant, Slots
from cula_kernels.layer.convolution_gradients import ConvolutionGradientKernel
from cula_kernels.layer.definition import Activation, ConvolutionForm
from cula_kernels.layer.runs import STEP, THREADS, blocks_per_run, count_runs
from cula_kernels.runtime.arguments import NUMERIC, Arguments
from cula_kernels.runtime.launch import Launch, Tensors, copied, new_output
from cula_kernels.runtime.prepared import InOrder, Run
from cula_kernels.runtime.recurrent import aligning, checkpoint_roles, numeric_of, picker
from cula_kernels.runtime.terms import Summing

LONGEST_RUN: Final = 64
"""About the most tokens in a run of the forward pass."""

_FILTER: Final = ("conv_weight", "conv_bias", "cu_seqlens", "conv_state")


class Convolving:
    """What both passes share. The arguments' shapes have been checked."""

    def __init__(self, arguments: Arguments, form: ConvolutionForm, activation: Activation | None) -> None:
        tensors = arguments.tensors
        self.parts = ("x",) if "x" in tensors else ("q", "k", "v")
        self.card = arguments.card(self.parts[0], anywhere=["cu_seqlens_cpu"])
        self.variant = ConvolutionVariant(
            form,
            NUMERIC[tensors[self.parts[0]].dtype],
            tuple(tuple(tensors[role].shape[2:]) for role in self.parts),
            activation,
            numeric_of(tensors.get("cu_seqlens")),
        )

    def cut(self, tensors: Tensors, longest: int, resident: int, lag: int = 0) -> tuple[int, int, int]:
        """The sequences, the runs and their span. It is about `longest` at most, and makes whole waves of blocks.

        A multiprocessor holds `resident` threads. A run reads `lag` more tokens than its span, in whole steps.
        """
        (rows, length), bounds = tensors[self.parts[0]].shape[:2], tensors.get("cu_seqlens")
        sequences = rows if bounds is None else bounds.shape[0] - 1
        wave = max(self.card.processors * resident // THREADS, 1)
        blocks = max(rows, 1) * blocks_per_run(self.variant.channels)
        runs = max(ceil(length * blocks / (longest * wave)) * wave // blocks, 1)
        span = STEP * min(max(ceil((length / runs + lag) / STEP), 2), longest // STEP + 1) - lag
        return sequences, count_runs(sequences, length, span, is_packed=bounds is not None), span


class ConvolutionCall:
    """It returns the outputs, and then new final states or None. On a pool it leaves those in `conv_state`.

    One of q, k and v also returns their excess, or None.
    """

    def __init__(
        self, arguments: Arguments, convolving: Convolving, has_final: bool = False, has_excess: bool = False
    ) -> None:
        tensors, variant, self._convolving = arguments.tensors, convolving.variant, convolving
        self._is_pooled, self._has_final = "indices" in tensors and "conv_state" in tensors, has_final
        self.excess_shape = variant.excess_shape if has_excess else None
        self._null_slot = arguments.integer("null_slot") if self._is_pooled else None
        slots = ("indices", "has_state", *checkpoint_roles(tensors)) if self._is_pooled else ("",) * 4
        final = variant.form.state_dtype if self._is_pooled else variant.dtype if has_final else None
        self._settings = (
            replace(variant, final_dtype=final, has_excess=has_excess),
            Slots(*(numeric_of(tensors.get(role)) for role in slots)),
            self._null_slot is not None,
            "residual" in tensors,
        )
        self._launch = self.launcher(ConvolutionKernel)
        rows = *convolving.parts, "residual"
        self._pick = picker(tensors, (*_FILTER, *slots, *rows), aligning(arguments, rows, QUAD))

    def launcher(self, kernel: type[ConvolutionKernel]) -> Launch:
        return self._convolving.card.launcher(kernel, *self._settings)

    def cut(self, tensors: Tensors, longest: int = LONGEST_RUN) -> tuple[int, int, int]:
        return self._convolving.cut(tensors, longest, ConvolutionKernel.resident)

    def fill(self, tensors: Tensors) -> Run:
        return partial(self._run, self.cut(tensors))

    def allocate(
        self, cut: tuple[int, int, int], tensors: InOrder
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The results, and the kernel's arguments."""
        (sequences, runs, span), picked, variant = cut, self._pick((*tensors, None)), self._convolving.variant
        given, inputs, residual = picked[:8], picked[8:-1], picked[-1]
        outputs, final = tuple(map(new_output, inputs)), None
        if self._has_final:
            final = inputs[0].new_empty(sequences, variant.channels, variant.form.history)
        excess = self.excess_shape and inputs[0].new_empty(
            *inputs[0].shape[:2], *self.excess_shape, dtype=torch.float32
        )
        others = outputs, residual, given[3] if self._is_pooled else final, self._null_slot, excess
        results = (*outputs, final) if len(inputs) == 1 else (*outputs, final, excess)
        return results, (inputs, given, others, runs, span)

    def start(self, cut: tuple[int, int, int], arguments: tuple[Any, ...]) -> None:
        if cut[0]:
            self._launch(*arguments)
        else:
            for output in arguments[2][0]:
                output.zero_()

    def _run(self, cut: tuple[int, int, int], tensors: InOrder) -> tuple[Any, ...]:
        results, arguments = self.allocate(cut, tensors)
        self.start(cut, arguments)
        return results


class ConvolutionBackwardCall:
    """It returns the gradients of the roles `wanted`. An input's seed has that input's role after a `d`."""

    def __init__(self, arguments: Arguments, convolving: Convolving, wanted: list[str]) -> None:
        tensors, parts = arguments.tensors, convolving.parts
        self._convolving, self._wanted = convolving, wanted
        variant = replace(convolving.variant, final_dtype=numeric_of(tensors.get("d_final")))
        self._launch = convolving.card.launcher(ConvolutionGradientKernel, variant)
        self._sums = Summing(
            convolving.card, *(tensors[role].dtype for role in _FILTER[:2] if role in tensors)
        )
        rows = *parts, *(f"d{role}" for role in parts)
        self._pick = picker(
            tensors, (*_FILTER, "d_final", "residual", *rows), aligning(arguments, rows, QUAD)
        )

    def fill(self, tensors: Tensors) -> Run:
        lag = self._convolving.variant.form.width - 1
        return partial(
            self._run, *self._convolving.cut(tensors, 256, ConvolutionGradientKernel.resident, lag)
        )

    def _run(self, sequences: int, runs: int, span: int, tensors: InOrder) -> tuple[Any, ...]:
        weight, bias, bounds, initial, d_final, residual, *rows = self._pick((*tensors, None))
        form = self._convolving.variant.form
        inputs, seeds = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        results, d_initial = tuple(map(new_output, inputs)), None if initial is None else new_output(initial)
        terms = weight.new_empty(runs if sequences else 0, form.parameters, len(weight), dtype=torch.float32)
        if sequences:
            self._launch(
                inputs, seeds, results, weight, bias, bounds, initial, d_final, d_initial, terms, span
            )
        else:
            results = tuple(each.zero_() for each in results)
        d_weight, d_bias = (
            weight.new_empty(weight.shape),
            None if bias is None else bias.new_empty(bias.shape),
        )
        if d_bias is None:
            self._sums.into([(d_weight.T, terms)])
        else:
            self._sums.into(zip((d_weight.T, d_bias[None]), terms.split(form.width, 1), strict=True))
        found = dict(zip(self._convolving.parts, results, strict=True)) | {
            "conv_weight": d_weight,
            "conv_bias": d_bias,
            "conv_state": d_initial,
            "residual": None if residual is None else copied(seeds[0]),
        }
        return tuple(found[role] for role in self._wanted)
