"""What a recurrence gives the chunked kernels."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from cutlass import Float32, Int32

from cula_kernels.chunked.problem import Shape
from cula_kernels.chunked.ring import Stage
from cula_kernels.chunked.squares import Tile
from cula_kernels.chunked.state import Columns, Rows, State
from cula_kernels.chunked.work import Work


@dataclass(frozen=True)
class Job:
    """A preparing warp's view of the launch. Without `outputs`, only the state is wanted and q is not read."""

    work: Work
    lane: Int32
    scratch: Tile
    scale: Float32
    gate: Float32
    outputs: bool


class Preparer(Protocol):
    """The chunk-local work. One warp does it for a whole chunk, each lane holding K / 32 channels."""

    def load(self, chunk: Int32) -> Any:
        """Start loading a chunk's inputs, and return them as nested tuples of scalars."""

    def prepare(self, chunk: Int32, inputs: Any, stage: Stage, load_next: Callable[[], Any]) -> Any:
        """Fill `stage`. Call `load_next` once registers allow and the stage's `values` are free; return its result."""


class Recurrence(Hashable, Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def transition_rows(self) -> int:
        """K if a segment acts on the state before it through a matrix, and 0 if through a known scalar."""

    @property
    def splits(self) -> bool:
        """Whether preparing is so cheap that two blocks should share a head where the card has room."""

    @property
    def reverses(self) -> bool:
        """Whether its kernels heed `Problem.reverse`."""

    @property
    def options(self) -> str:
        """Options for `cute.compile`."""

    def preparer(self, job: Job) -> Preparer: ...

    def step(
        self, rows: Rows, stage: Stage, state: State, v: Columns, outputs: bool
    ) -> tuple[State, Columns]:
        """Advance a warp's rows of the state by one chunk, and give that chunk's outputs if they are wanted."""

    @property
    def segment_decay(self) -> Callable[[Work, Float32], Float32] | None:
        """The scalar through which a segment acts, given the launch's `gate`, or None if there is a matrix."""
