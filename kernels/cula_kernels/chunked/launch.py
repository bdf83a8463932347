"""From checked torch tensors to a launch of the right compiled prefill kernel."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import torch

from cula_kernels.arguments import NUMERIC, Arguments
from cula_kernels.checks import check_sequences
from cula_kernels.chunked.kernel import PrefillKernel, shared_capacity
from cula_kernels.chunked.problem import Problem, Shape, States, Tokens
from cula_kernels.chunked.recurrence import Recurrence
from cula_kernels.device import device_of
from cula_kernels.operators import compilable
from cula_kernels.results import Result, new_output, new_states

P = ParamSpec("P")

_SHORTEST_SEGMENT = 256
_FEWEST_SEGMENTS = 4
"""Segments run the recurrence twice or more over, so fewer than this gain nothing."""


def running(plan: Callable[P, Callable[[], Result]], name: str) -> Callable[P, Result]:
    """The public function that checks a call with `plan` and then runs it. fla's dispatch needs the two apart."""

    @wraps(plan, assigned=("__module__", "__doc__"))
    def run(*args: P.args, **kwargs: P.kwargs) -> Result:
        return plan(*args, **kwargs)()

    run.__name__ = run.__qualname__ = plan.__qualname__ = name
    return compilable("out", "final_state", detaches=False)(run)


def checked_shape(arguments: Arguments, state_v_first: bool) -> Shape:
    """The shape of kernel that serves this call, or an `ArgumentError` for the first thing wrong with it."""
    arguments.refuse_gradients()
    check_sequences(arguments, state_v_first)
    q, v = arguments.tensors["q"], arguments.tensors["v"]
    return Shape(q.shape[3], v.shape[3], NUMERIC[q.dtype])


def prefill(
    recurrence: Recurrence,
    inputs: dict[str, torch.Tensor],
    *,
    initial_state: torch.Tensor | None,
    output_final_state: bool,
    state_v_first: bool,
    cu_seqlens: torch.Tensor | None,
    scale: float | None,
    gate: float,
    **settings: Any,
) -> Result:
    """Run `recurrence` over `inputs`, which are named as in `Problem`. So are `settings`."""
    shape, v = recurrence.shape, inputs["v"]
    batch, length, heads, _ = v.shape
    sequences = batch if cu_seqlens is None else len(cu_seqlens) - 1
    o = new_output(v)
    final = new_states(inputs["q"], v, cu_seqlens, state_v_first) if output_final_state else None
    if sequences == 0:
        return o.zero_(), final

    arch, processors = device = device_of(v)
    longest = length // (1 if cu_seqlens is None else sequences)
    blocks = sequences * heads * (shape.value_size // shape.block_rows)
    segments = count_segments(blocks, longest, processors)
    summary = (shape.value_size + recurrence.transition_rows) * shape.key_size
    workspace = (
        v.new_empty(sequences * heads * (segments - 1) * summary, dtype=torch.float32)
        if segments > 1
        else None
    )
    tensors = {name: _reachable(tensor) for name, tensor in inputs.items()}
    problem = Problem(
        **{
            "g": Tokens(),
            "beta": Tokens(),
            **{name: _tokens(each) for name, each in (tensors | {"o": o}).items()},
        },
        initial=_states(initial_state, state_v_first),
        final=_states(final, state_v_first),
        sequences=sequences,
        length=length,
        heads=heads,
        group=heads // inputs["q"].shape[2],
        bounds=address(cu_seqlens),
        bounds_stride=0 if cu_seqlens is None else cu_seqlens.stride(0) * cu_seqlens.element_size(),
        segments=segments,
        split=int(2 * blocks * segments <= processors),
        workspace=address(workspace),
        **settings,
    )
    # An empty tensor has no device for TVM-FFI, yet empty sequences still pass their states on.
    anchor = o.view(-1) if length else v.new_empty(1)
    factor = shape.key_size**-0.5 if scale is None else float(scale)
    launch = device.launcher(PrefillKernel, recurrence, shared_capacity(arch))
    launch(anchor, problem.words(), factor, float(gate))
    return o, final


def count_segments(blocks: int, length: int, processors: int) -> int:
    """Into how many segments to cut each sequence, so that its `blocks` fill the card."""
    segments = min(processors // blocks, length // _SHORTEST_SEGMENT)
    return segments if segments >= _FEWEST_SEGMENTS else 1


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _reachable(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or a copy if the kernel cannot reach its channels 16 bytes at a time."""
    *outer, inner = tensor.stride()
    size = tensor.element_size()
    fits = tensor.stride(1) * size < 1 << 32 and (
        tensor.ndim == 3
        or (inner == 1 and not (tensor.data_ptr() // size | outer[0] | outer[1] | outer[2]) % (16 // size))
    )
    return tensor if fits else tensor.clone(memory_format=torch.contiguous_format)


def _tokens(tensor: torch.Tensor) -> Tokens:
    size, strides = tensor.element_size(), tensor.stride()
    return Tokens(tensor.data_ptr(), strides[0] * size, strides[1] * size, strides[2] * size)


def _states(tensor: torch.Tensor | None, v_first: bool) -> States:
    if tensor is None:
        return States()
    sequence, head, outer, inner = (4 * stride for stride in tensor.stride())
    return States(tensor.data_ptr(), sequence, head, *((outer, inner) if v_first else (inner, outer)))
