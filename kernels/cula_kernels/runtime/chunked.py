"""From checked torch tensors to a launch of a chunked kernel."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from cula_kernels.chunked.kernel import PrefillKernel
from cula_kernels.chunked.problem import Problem, Shape, States, Tokens, flatten
from cula_kernels.chunked.sweep import ChunkRule, summary_rows
from cula_kernels.runtime.arguments import NUMERIC, Arguments
from cula_kernels.runtime.launch import OutputAndState, card_of, copied, new_output, new_states

R = TypeVar("R", bound=ChunkRule)

Gradients = dict[str, torch.Tensor | None]
"""By the name of the argument."""

_SHORTEST_SEGMENT = 256
_FEWEST_SEGMENTS = 4
"""Segments run the rule twice or more over, so fewer than this gain nothing."""


def checked_shape(arguments: Arguments, state_v_first: bool) -> Shape:
    """The shape of kernel that serves this call, or an `ArgumentError` for the first thing wrong with it."""
    arguments.check_sequences(state_v_first)
    q, v = arguments.tensors["q"], arguments.tensors["v"]
    return Shape(q.shape[3], v.shape[3], NUMERIC[q.dtype])


class Addresses:
    """Turns tensors into integers, and keeps them alive until the launch."""

    def __init__(self) -> None:
        self._held: list[torch.Tensor] = []

    def of(self, tensor: torch.Tensor | None) -> int:
        if tensor is None:
            return 0
        self._held.append(tensor)
        return int(tensor.data_ptr())

    def tokens(self, tensor: torch.Tensor) -> Tokens:
        size, strides = tensor.element_size(), tensor.stride()
        return Tokens(self.of(tensor), strides[0] * size, strides[1] * size, strides[2] * size)

    def states(self, tensor: torch.Tensor | None, v_first: bool) -> States:
        if tensor is None:
            return States()
        sequence, head, outer, inner = (4 * stride for stride in tensor.stride())
        return States(self.of(tensor), sequence, head, *((outer, inner) if v_first else (inner, outer)))


@dataclass(frozen=True)
class ChunkedCall(Generic[R]):
    """A call that has been checked. The keys of `inputs`, `parameters` and `settings` are fields of `Problem`."""

    rule: R
    inputs: dict[str, torch.Tensor]
    initial_state: torch.Tensor | None
    output_final_state: bool
    state_v_first: bool
    cu_seqlens: torch.Tensor | None
    scale: float | None
    constant: float
    """A number for the rule."""
    parameters: dict[str, torch.Tensor | None]
    settings: dict[str, int] = field(default_factory=dict)

    @property
    def sequences(self) -> int:
        return len(self.inputs["v"]) if self.cu_seqlens is None else len(self.cu_seqlens) - 1

    @property
    def output_scale(self) -> float:
        return self.rule.shape.key_size**-0.5 if self.scale is None else float(self.scale)

    def run(self) -> OutputAndState:
        o, addresses = new_output(self.inputs["v"]), Addresses()
        final = self.new_states() if self.output_final_state else None
        if self.sequences == 0:
            return o.zero_(), final
        self.launch(PrefillKernel, self.problem(addresses, o, final), o)
        return o, final

    def new_states(self) -> torch.Tensor:
        return new_states(self.inputs["q"], self.inputs["v"], self.cu_seqlens, self.state_v_first)

    def new_summaries(self, segments: int) -> torch.Tensor | None:
        shape, v = self.rule.shape, self.inputs["v"]
        size = summary_rows(self.rule) * shape.key_size
        count = self.sequences * v.shape[2] * (segments - 1)
        return v.new_empty(count * size, dtype=torch.float32) if count else None

    def problem(
        self, addresses: Addresses, o: torch.Tensor, final: torch.Tensor | None, side_by_side: int = 1
    ) -> Problem:
        """The integers of a launch that runs `side_by_side` such problems."""
        shape, bounds, sequences = self.rule.shape, self.cu_seqlens, self.sequences
        (_, length, heads, _), processors = o.shape, card_of(o).processors
        blocks = side_by_side * sequences * heads * (shape.value_size // shape.block_rows)
        segments = count_segments(blocks, length // (1 if bounds is None else sequences), processors)
        integers: dict[str, Any] = {"g": Tokens(), "beta": Tokens(), **self.settings}
        integers |= {name: addresses.tokens(reachable(each)) for name, each in self.inputs.items()}
        for name, each in self.parameters.items():
            integers[name] = 0 if each is None else addresses.of(each.float().contiguous())
        return Problem(
            o=addresses.tokens(o),
            initial=addresses.states(self.initial_state, self.state_v_first),
            final=addresses.states(final, self.state_v_first),
            sequences=sequences,
            length=length,
            heads=heads,
            group=heads // self.inputs["q"].shape[2],
            bounds=addresses.of(bounds),
            bounds_stride=0 if bounds is None else bounds.stride(0) * bounds.element_size(),
            segments=segments,
            split=int(2 * blocks * segments <= processors),
            workspace=addresses.of(self.new_summaries(segments)),
            **integers,
        )

    def launch(self, kernel: Any, fields: Any, output: torch.Tensor) -> None:
        # An empty tensor has no device for TVM-FFI, yet empty sequences still pass their states on.
        anchor = output.view(-1) if output.numel() else output.new_empty(1)
        card_of(output).launcher(kernel, self.rule)(
            anchor, flatten(fields), self.output_scale, float(self.constant)
        )


def count_segments(blocks: int, length: int, processors: int) -> int:
    """Into how many segments to cut each sequence, so that its `blocks` fill the card."""
    segments = min(processors // blocks, length // _SHORTEST_SEGMENT)
    return segments if segments >= _FEWEST_SEGMENTS else 1


def reachable(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or a copy if the kernel cannot reach its channels 16 bytes at a time."""
    *outer, inner = tensor.stride()
    size = tensor.element_size()
    fits = tensor.stride(1) * size < 1 << 32 and (
        tensor.ndim == 3
        or (inner == 1 and not (tensor.data_ptr() // size | outer[0] | outer[1] | outer[2]) % (16 // size))
    )
    return tensor if fits else copied(tensor)
