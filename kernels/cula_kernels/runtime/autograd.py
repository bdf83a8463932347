"""The entry of a function that has gradients. Its backward pass is an entry too, and keeps only the inputs."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any

import torch

from cula_kernels.runtime.arguments import Arguments, Parameters
from cula_kernels.runtime.entry import DerivativeError, Entry, Returned, count_modes
from cula_kernels.runtime.operators import Given, Interface, Result, Values, refuse_gradients, requires_grad
from cula_kernels.runtime.prepared import KernelCall, Run


class RecordedEntry(Entry[Returned], ABC):
    """One whose calls autograd records, both in eager mode and through its operator."""

    def __init__(
        self,
        function: Callable[..., Returned] | tuple[str, Parameters],
        interface: Interface,
        prepare: Callable[[Arguments], KernelCall],
        suffix: str = "",
    ) -> None:
        super().__init__(function, interface, prepare, suffix)
        torch.library.impl(f"cula::{self.name}{suffix}", "Autograd", self._operator_with_gradients)

    def run(self, values: Values) -> Any:
        prepared, run, tensors = self.admit(values)
        if prepared.wants_gradients:
            return self.record(values, prepared.places, run, tensors)
        return run(tensors)

    @abstractmethod
    def record(self, values: Values, places: Sequence[int], run: Run, tensors: Sequence[Any]) -> Any:
        """`run(tensors)`, with a backward pass. `tensors` take those `places` among the `values`."""

    def _operator_with_gradients(self, *operands: Any) -> Any:
        """`register_autograd` would send every call of a compiled graph through the dispatcher a second time."""
        if not (torch.is_grad_enabled() and any(map(requires_grad, operands))):
            return self._below_autograd(operands) if count_modes() else self.operator.launch(*operands)
        values = self.operator.values_of(operands)
        refuse_gradients(self.name, dict(zip(self.names, values, strict=True)), self.interface.constants)
        places, tensors = self.tensor_places, [values[place] for place in self.tensor_places]
        return self.record(values, places, lambda _: self._below_autograd(operands), tensors)

    def _below_autograd(self, operands: Values) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.operator.overload(*operands)


class DifferentiableEntry(RecordedEntry[Returned]):
    """`seeds` name the gradients of the results. The backward pass takes them, and then the function's arguments."""

    def __init__(
        self,
        function: Callable[..., Returned] | tuple[str, Parameters],
        interface: Interface,
        prepare: Callable[[Arguments], KernelCall],
        prepare_backward: Callable[[Arguments], KernelCall],
        seeds: tuple[str, ...],
    ) -> None:
        super().__init__(function, interface, prepare)
        self._differentiated = [self.names.index(name) for name in interface.differentiated]
        kinds = (torch.Tensor | None if each.needs else torch.Tensor for each in interface.results)
        leading = {
            name: inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind)
            for name, kind in zip(seeds, kinds, strict=True)
        }
        results = tuple(
            Result(partial(_new_gradient, name), needs=(name,)) for name in interface.differentiated
        )
        backward = f"{self.name}_backward", {**leading, **self.parameters}
        self._backward: Entry[Any] = Entry(backward, Interface(results, as_list=True), prepare_backward)

    def record(self, values: Values, places: Sequence[int], run: Run, tensors: Sequence[Any]) -> Any:
        return _Recorded.apply(self, values, places, run, *tensors)

    def adopt(self, values: Values, results: Any) -> Any:
        """`results`, which another entry has computed from these `values`, with this one's backward pass."""
        places = self.tensor_places
        return self.record(values, places, lambda _: results, [values[place] for place in places])

    def differentiate(self, values: Values, *seeds: Any) -> dict[int, torch.Tensor | None]:
        """The gradients of the arguments, by their places. A seed of None is zeros."""
        given = list(seeds)
        for index, (seed, result) in enumerate(zip(seeds, self.interface.results, strict=True)):
            if seed is None and not result.needs:
                given[index] = result.new(dict(zip(self.names, values, strict=True))).zero_()
            elif seed is not None and result.needs and seed.ndim == 1:  # it stands for None in an operator
                given[index] = None
        found = _first_derivatives(self.name, self._backward.call, *given, *values)
        return dict(zip(self._differentiated, found, strict=True))

    def keep(self, ctx: Any, values: Values, places: Sequence[int], tensors: Sequence[Any]) -> None:
        """For `kept_values`. `tensors` take those places among the `values`."""
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.entry, ctx.places, ctx.settings = self, places, list(values)
        # Autograd has threads of its own, which would not see a policy that `use` has set.
        ctx.variables = copy_context()
        for place in self.tensor_places:
            ctx.settings[place] = None


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        entry: DifferentiableEntry[Any],
        values: Values,
        places: Sequence[int],
        run: Any,
        *tensors: Any,
    ) -> Any:
        entry.keep(ctx, values, places, tensors)
        return run(tensors)

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Values:
        found = ctx.variables.copy().run(ctx.entry.differentiate, kept_values(ctx), *seeds)
        return None, None, None, None, *map(found.get, ctx.places)


def kept_values(ctx: Any) -> Values:
    values = ctx.settings.copy()
    for place, tensor in zip(ctx.places, ctx.saved_tensors, strict=True):
        values[place] = tensor
    return tuple(values)


def _first_derivatives(name: str, compute: Callable[..., Any], *values: Any) -> Any:
    """`compute(*values)`. In a graph its results depend on all the values, so that no second derivative skips them."""
    return _FirstDerivatives.apply(name, compute, *values) if torch.is_grad_enabled() else compute(*values)


class _FirstDerivatives(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[..., Any], *values: Any) -> Any:
        ctx.function = name
        return compute(*values)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise DerivativeError(f"{ctx.function}: cannot differentiate twice; there are first derivatives only")


def _new_gradient(name: str, given: Given) -> torch.Tensor:
    return given[name].new_empty(given[name].shape)
