"""The checks of a layer's keywords, for every function that takes them. The tokens have been measured."""

from typing import Final

from cula_kernels.layer.definition import WIDEST_CONVOLUTION, Activation, ConvolutionForm, NormForm
from cula_kernels.runtime.arguments import NUMERIC, Arguments, listed
from cula_kernels.runtime.recurrent import numeric_of

_ACTIVATIONS: Final[dict[str, Activation]] = {"sigmoid": "sigmoid", "silu": "silu", "swish": "silu"}


def check_with_layer(arguments: Arguments) -> None:
    """`Arguments.check_shapes`, where the layer's keywords may be among them."""
    convolution_form(arguments)
    norm_form(arguments)
    arguments.check_shapes()


def convolution_form(arguments: Arguments) -> ConvolutionForm | None:
    """C counts the channels of q, k and v, unless it has been measured."""
    state, weight, bias = map(arguments.tensors.get, ("conv_state", "conv_weight", "conv_bias"))
    if state is weight is bias is None:
        return None
    if weight is None:
        name = arguments.names["conv_bias" if state is None else "conv_state"]
        arguments.refuse(f"{name} needs conv_weight; pass that too, or no conv_ argument")
    if weight.ndim != 2 or not 2 <= (width := weight.shape[1]) <= WIDEST_CONVOLUTION:
        arguments.refuse(
            f"{arguments.names['conv_weight']} has shape {list(weight.shape)}; pass [C, W] with W from 2 to "
            f"{WIDEST_CONVOLUTION}, which of a Conv1d is weight[:, 0]"
        )
    sizes, history = arguments.sizes, width - 1
    sizes |= {
        "C": sizes.get("C") or 2 * sizes["H"] * sizes["K"] + sizes["HV * V"],
        "W": width,
        "W - 1": history,
    }
    if state is not None and "slots" in sizes:
        if state.ndim == 3 and state.shape[2] == sizes["C"]:
            arguments.refuse(
                f"conv_state has shape {list(state.shape)}, with the channels last; pass conv_state.mT"
            )
        if state.shape[-1:] == (width,):
            arguments.expect("conv_state", "slots, C, W")
            history = width
    return ConvolutionForm(width, history, numeric_of(state), NUMERIC[weight.dtype], numeric_of(bias))


def norm_form(arguments: Arguments) -> NormForm | None:
    gate, weight = map(arguments.tensors.get, ("output_gate", "norm_weight"))
    if gate is weight is None:
        return None
    activation, sizes = activation_of(arguments, "gate_activation"), arguments.sizes
    if arguments.real("norm_eps") is None:
        arguments.refuse("norm_eps is None; pass a Python float")
    size = sizes["V"]
    if weight is not None and weight.shape != (size,):
        if weight.shape != (size := sizes["HV * V"],):
            arguments.refuse(
                f"norm_weight has shape {list(weight.shape)}; pass [V] = [{sizes['V']}] or [HV * V] = [{size}]"
            )
        arguments.expect("norm_weight", "HV * V")
    return NormForm(activation, numeric_of(gate), numeric_of(weight), size)


def activation_of(arguments: Arguments, name: str, known: tuple[str, ...] = (*_ACTIVATIONS,)) -> Activation:
    given = arguments.given[name]
    if not isinstance(given, str) or (spelled := given.strip().lower()) not in known:
        arguments.refuse(f"{name} is {given!r}; pass {listed([repr(each) for each in known])}")
    return _ACTIVATIONS[spelled]
