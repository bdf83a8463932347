"""The one way from a public function's arguments to its launches. It has three steps, and skips those that it can.

1. *Prepare*, once for each kind of call: check everything, and choose the kernels. Calls of a kind agree in their
   settings, and in their tensors' types, head sizes and layouts.
2. *Fill in* the lengths and the batch size, when they differ from those of the latest call of that kind.
3. *Run*: allocate the results, and launch.

A call that torch is tracing goes to its operator instead, which comes back here when the graph runs.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, Final, Generic, TypeVar, get_args

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from cula_core import fingerprint, require_tested_build
from cula_core.errors import ArgumentError
from cula_kernels.runtime.arguments import Arguments, Parameters
from cula_kernels.runtime.launch import copied
from cula_kernels.runtime.memory import disguise_of, is_lazy
from cula_kernels.runtime.operators import HOST_HINT, Interface, Operator, Values, refuse_gradients
from cula_kernels.runtime.prepared import Admitted, KernelCall, Overwritten, PreparedCall, address_of

Returned = TypeVar("Returned")

_MOST_KEYS: Final = 1024
_MOST_FOR_A_KEY: Final = 32

prepared_calls: dict[Hashable, list[PreparedCall]] = {}
"""By the function, the policy, the card's pose, the arguments' classes, and the values of those that are no tensors."""

_has_grad: Final = torch.is_grad_enabled
count_modes: Final = torch._C._len_torch_dispatch_stack
"""The dispatch modes in force, such as those of fake tensors and of tracing."""
_is_jit_tracing: Final = torch._C._is_tracing
_increment_versions: Final = torch._C._increment_version
"""Tells autograd that tensors have been written in place, in half the time of the public function."""


class DerivativeError(ArgumentError, NotImplementedError):
    """A derivative was asked for that no kernel computes. torch's own functions raise the second class for that."""


class Entry(Generic[Returned]):
    """A public function calls this with all its arguments, in the order of its signature."""

    def __init__(
        self,
        function: Callable[..., Returned] | tuple[str, Parameters],
        interface: Interface,
        prepare: Callable[[Arguments], KernelCall],
        suffix: str = "",
    ) -> None:
        """`function` may be only a name and parameters. A `suffix` names a second operator of one function."""
        if callable(function):
            function = function.__name__, parameters_of(function)
        (self.name, self.parameters), self.interface, self._prepare = function, interface, prepare
        self.names = tuple(self.parameters)
        self.tensor_places = [i for i, each in enumerate(self.parameters.values()) if _takes_tensor(each)]
        others = [i for i in range(len(self.names)) if i not in self.tensor_places]
        self._settings = itemgetter(*others) if others else lambda _: ()
        self.operator = Operator(self.name + suffix, self.parameters, interface, self.run)

    def call(self, *values: Any) -> Returned:
        if self.interface.autocasts and torch.is_autocast_enabled("cuda"):
            values = autocast(values)
        returned: Returned
        if is_dynamo_compiling() or count_modes() or _is_jit_tracing():
            if forward_ad._current_level >= 0:
                self._refuse_tangents(values)
            returned = self.operator.call(values)
        else:
            returned = self.run(values)
        return returned

    def run(self, values: Values) -> Any:
        prepared, run, tensors = self.admit(values)
        if prepared.writes:
            _increment_versions(tensors[: prepared.writes])
        return run(tensors)

    def admit(self, values: Values) -> Admitted:
        """The first two steps."""
        if forward_ad._current_level >= 0:
            # Looking for a tangent makes a view, which a running graph has turned off.
            with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
                self._refuse_tangents(values)
        try:
            # The fingerprint of any one architecture tells the policy and the pose. The tensors tell the device.
            key = self, fingerprint("sm_90a"), _has_grad(), self._settings(values), *map(type, values)
            candidates: Sequence[PreparedCall] = prepared_calls[key]
        except (KeyError, TypeError):  # the latter for a setting that has no hash
            candidates = ()
        try:
            for prepared in candidates:
                tensors, filled = prepared.pick(values), prepared.latest
                if filled.matches(*tensors) and (*map(address_of, tensors),) in filled.addresses:
                    return prepared, filled.run, tensors
                if prepared.matches(*tensors) and (admitted := prepared.admit(tensors)):
                    return admitted
            if (others := self._plain(values)) is values:
                return self._admit_first(key, values)
        except Overwritten as inputs:
            others = tuple(copied(x) if place in inputs.places else x for place, x in enumerate(values))
        return self.admit(others)

    def _refuse_tangents(self, values: Values) -> None:
        for name, value in zip(self.names, values):  # noqa: B905 (torch 2.6 cannot trace `strict`)
            if isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None:
                raise DerivativeError(
                    f"{self.name}: {name} has a tangent, but there is no forward-mode derivative"
                )

    def _admit_first(self, key: Hashable, values: Values) -> Admitted:
        require_tested_build("cula_kernels")
        arguments = Arguments(self.name, self.parameters, values, self.interface.written)
        refuse_gradients(self.name, arguments.given, self.interface.constants)
        prepared = PreparedCall(arguments, self._prepare(arguments))
        tensors = prepared.pick(values)
        # A call on `meta` tensors stands for `precompile`'s card, and a tensor in a setting's place may change.
        settings = (each for place, each in enumerate(values) if place not in self.tensor_places)
        if not tensors[0].is_meta and not any(map(torch.is_tensor, settings)):
            if len(prepared_calls) >= _MOST_KEYS:
                prepared_calls.clear()
            with suppress(TypeError):
                prepared_calls[key] = [prepared, *prepared_calls.get(key, ())][:_MOST_FOR_A_KEY]
        admitted = prepared.admit(tensors)
        assert admitted is not None
        return admitted

    def _plain(self, values: Values) -> Values:
        """`values` itself, or else equal ones whose memory is their value and of which no two are one object.

        The guard that matches tensors passes none that is given twice. What is written stays the caller's own.
        """
        plain, seen, written = list(values), set(), self.interface.written
        for place in sorted(self.tensor_places, key=lambda place: self.names[place] not in written):
            name, tensor = self.names[place], values[place]
            if name == HOST_HINT or not isinstance(tensor, torch.Tensor):
                continue
            if disguise := disguise_of(tensor):
                if name in written or not is_lazy(tensor) or disguise_of(copy := tensor.clone()):
                    raise ArgumentError(f"{self.name}: {name} is {disguise}; pass a dense torch.Tensor")
                plain[place] = copy
            elif tensor in seen:
                plain[place] = tensor.view_as(tensor)
            seen.add(tensor)
        return values if all(a is b for a, b in zip(plain, values, strict=True)) else tuple(plain)


def parameters_of(function: Callable[..., Any], *names: str) -> Parameters:
    """Those that are named, or all."""
    parameters = inspect.signature(function).parameters
    return {name: parameters[name] for name in names or parameters}


def autocast(values: Values) -> Values:
    """With the first three, which are q, k and v, in autocast's dtype where they were fp32."""
    dtype = torch.get_autocast_dtype("cuda")
    first = [
        x.to(dtype) if isinstance(x, torch.Tensor) and x.dtype == torch.float32 else x for x in values[:3]
    ]
    return (*first, *values[3:])


def _takes_tensor(parameter: inspect.Parameter) -> bool:
    return torch.Tensor in (parameter.annotation, *get_args(parameter.annotation))
