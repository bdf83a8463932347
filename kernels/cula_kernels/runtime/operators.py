"""Each public function as a torch operator, which is what `torch.compile` and `torch.export` record."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NamedTuple

import torch

from cula_core.errors import ArgumentError
from cula_kernels.runtime.arguments import Parameters, is_v_first
from cula_kernels.runtime.launch import new_output, states_shape

Values = tuple[Any, ...]
"""All the arguments of a call, in the order of its function's signature."""
Given = dict[str, Any]
"""The same, by name."""

HOST_HINT: Final = "cu_seqlens_cpu"
"""Left out of the operators: a CPU tensor among a graph's inputs would turn CUDA graphs off."""

_TYPES: Final = {
    torch.Tensor: "Tensor",
    torch.Tensor | None: "Tensor?",
    float | torch.Tensor: "Tensor",
    float | None: "float?",
    float: "float",
    str: "str",
    str | None: "str?",
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    Any: "Tensor?",
}


class Result(NamedTuple):
    """One of a function's results."""

    new: Callable[[Given], torch.Tensor]
    """Makes an empty one, for tracing."""
    buffer: str = ""
    """The argument that is written and returned in its place, if it is given."""
    needs: tuple[str, ...] = ()
    """The arguments without any of which it is None."""

    def is_new(self, given: Given) -> bool:
        if not self.needs:
            return given.get(self.buffer) is None
        return any(isinstance(given[each], torch.Tensor) or bool(given[each]) for each in self.needs)


class Interface(NamedTuple):
    """What a function does with its tensors, besides reading them."""

    results: tuple[Result, ...]
    written: tuple[str, ...] = ()
    """The arguments that it changes in place, where it has them."""
    autocasts: bool = False
    """Whether autocast gives it fp32 q, k and v in autocast's dtype."""
    differentiated: tuple[str, ...] = ()
    """The arguments that get gradients. With none, the results carry no gradient."""
    constants: tuple[str, ...] = ()
    """Those that may not require one."""
    as_list: bool = False
    """Whether its operator returns a list of only the results that are not None."""


def _new_final_state(given: Given) -> torch.Tensor:
    return given["v"].new_empty(states_shape(given, is_v_first(given)), dtype=torch.float32)


OUTPUT: Final = Result(lambda given: new_output(given["v"]), buffer="out")
FINAL_STATE: Final = Result(_new_final_state, needs=("output_final_state",))


class Operator:
    """`torch.ops.cula.<name>`. It may return neither None nor an argument, so an empty tensor stands for those.

    Inductor's cache on disk holds calls of it that outlive an upgrade. So it may gain arguments only at its end, with
    defaults, and keeps its results.
    """

    def __init__(
        self, name: str, parameters: Parameters, interface: Interface, run: Callable[[Values], Any]
    ) -> None:
        self._name, self._names, self._interface, self._run = name, tuple(parameters), interface, run
        operands = {name: each for name, each in parameters.items() if name != HOST_HINT}
        self._defaults = tuple(each.default for each in operands.values())
        self._hint_place = self._names.index(HOST_HINT) if HOST_HINT in parameters else None
        places = {name: place for place, name in enumerate(parameters)}
        self._buffers = [places.get(each.buffer) for each in interface.results]
        # `custom_op` takes longer to call, and in torch 2.11 fails where a written argument is left at its default.
        torch.library.define(
            f"cula::{name}", _schema(operands, interface), tags=(torch.Tag.pt2_compliant_tag,)
        )
        torch.library.impl(f"cula::{name}", "CompositeExplicitAutograd", self.launch)
        torch.library.register_fake(f"cula::{name}", self._describe)
        self.overload = getattr(torch.ops.cula, name).default

    def call(self, values: Values) -> Any:
        """Takes and returns what the public function does. torch's compiler traces this, so it is plain Python."""
        given, interface = dict(zip(self._names, values)), self._interface  # noqa: B905
        refuse_gradients(self._name, given, interface.constants)
        operands = []
        for name, value in given.items():
            if name != HOST_HINT:
                detaches = not interface.differentiated and name not in interface.written
                operands.append(value.detach() if detaches and requires_grad(value) else value)
        returned = self.overload(*operands)
        tensors = list(returned) if len(interface.results) > 1 else [returned]
        results = []
        for result in interface.results:
            tensor = tensors.pop(0) if result.is_new(given) or not interface.as_list else None
            results.append(tensor if result.is_new(given) else given.get(result.buffer))
        return _packed(results)

    def values_of(self, operands: Values) -> Values:
        """The dispatcher leaves out the last operands where they are the defaults."""
        operands, place = operands + self._defaults[len(operands) :], self._hint_place
        return operands if place is None else (*operands[:place], None, *operands[place:])

    def launch(self, *operands: Any) -> Any:
        returned, results = self._run(values := self.values_of(operands)), []
        if self._interface.as_list:
            return [each for each in returned if each is not None]
        for index, place in enumerate(self._buffers):
            tensor = returned if len(self._buffers) == 1 else returned[index]
            is_new = tensor is not None and (place is None or values[place] is None)
            results.append(tensor if is_new else values[0].new_empty(0))
        return _packed(results)

    def _describe(self, *operands: Any) -> Any:
        given, results = (
            dict(zip(self._names, self.values_of(operands), strict=True)),
            self._interface.results,
        )
        if self._interface.as_list:
            return [each.new(given) for each in results if each.is_new(given)]
        return _packed(
            [each.new(given) if each.is_new(given) else operands[0].new_empty(0) for each in results]
        )


def refuse_gradients(function: str, given: Mapping[str, Any], constants: Sequence[str]) -> None:
    for name in constants:
        if torch.is_grad_enabled() and requires_grad(given[name]):
            raise ArgumentError(
                f"{function}: {name} requires a gradient, but the kernel is forward only in it; "
                "detach it, or call under torch.no_grad()"
            )


def _schema(parameters: Parameters, interface: Interface) -> str:
    declarations = []
    for name, parameter in parameters.items():
        kind = _TYPES[parameter.annotation]
        if name in interface.written:
            kind = kind.replace("Tensor", f"Tensor(a{interface.written.index(name)}!)")
        is_optional = parameter.default is not inspect.Parameter.empty and kind != "Tensor"
        default = f"={parameter.default!r}" if is_optional else ""
        declarations.append(f"{kind} {name}{default}")
    results = "Tensor[]" if interface.as_list else f"({', '.join(['Tensor'] * len(interface.results))})"
    return f"({', '.join(declarations)}) -> {results}"


def requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _packed(results: list[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0] if results else None
