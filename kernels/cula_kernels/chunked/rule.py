"""What a recurrence gives the chunked kernels."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from cutlass import Float32, Int32

from cula_kernels.chunked.exact import ExactSteps
from cula_kernels.chunked.plan import Costs
from cula_kernels.chunked.problem import Shape, Work
from cula_kernels.chunked.ring import Stage
from cula_kernels.chunked.state import PerToken, Place, State
from cula_kernels.device.flow import when
from cula_kernels.device.tiles import Square
from cula_kernels.device.warpgroup import has_warpgroups


@dataclass(frozen=True)
class Job:
    """A preparing warp's view of its work. Without `queries`, only the state is wanted and q is not read."""

    work: Work
    lane: Int32
    system: Int32
    """Shared memory for `store_inverse`."""
    scale: Float32
    constant: Float32
    """A number that the call passes to its rule."""
    queries: bool


class Preparer(Protocol):
    """The work that needs no state. One warp does it for a whole chunk."""

    def load(self, chunk: Int32) -> Any:
        """Start the loads that need no stage, and return their registers."""

    def prepare(self, chunk: Int32, loaded: Any, stage: Stage, copy_values: Callable[[], None]) -> None:
        """Fill `stage`. Call `copy_values` once its scratch is no longer needed."""

    def prefetch(self, chunk: Int32) -> None:
        """Bring what `prepare` will wait for into the L2 cache."""


class Retracer(Protocol):
    """What `summary` needs of a recurrence."""

    @property
    def shape(self) -> Shape: ...

    @property
    def mixes_channels(self) -> bool:
        """Whether a chunk multiplies the state by a matrix, and not by a number."""

    @property
    def exact(self) -> ExactSteps | None:
        """What takes the stages that its preparer has made exact, if it makes any."""

    def preparer(self, job: Job) -> Preparer: ...

    def retrace(self, work: Work, place: Place, stage: Stage, transition: State) -> tuple[State, Square]:
        """Put a chunk in front of the later chunks of its segment, which multiply the state by M.

        `transition` is the 16 rows of `M^T` from `place.first` on, or `(((M,),),)` for a number. Returns it with the
        chunk taken in, and those rows of w: token t adds `v_t w_t^T` to the state at the end of the segment.
        """


class ChunkRule(Retracer, Hashable, Protocol):
    """It is a frozen dataclass, and part of the kernels' key in the cache."""

    @property
    def reverses(self) -> bool:
        """Whether it heeds `Problem.reverse`."""

    @property
    def takes_excess(self) -> bool:
        """Whether it reads a convolution's excess (see `layer.excess`) in the place of beta."""

    @property
    def costs(self) -> Costs: ...

    def step(self, place: Place, stage: Stage, state: State) -> tuple[State, PerToken]:
        """Advance a warp's rows of the state by one chunk, and give that chunk's outputs."""


def suits_warpgroups(shape: Shape) -> bool:
    return has_warpgroups() and shape.key_size % 64 == 0


def fill(
    values: tuple[Any, int],
    work: Work,
    preparer: Preparer,
    loaded: Any,
    stage: Stage,
    chunk: Int32,
    following: Int32,
) -> None:
    """Prepare `chunk`, in a warp whose next will be `following`. `values` are those of its `Ring`."""

    def copy_values() -> None:
        first, count = values
        work.cursor(work.problem.v, 0).copy_chunk(chunk, stage.values, count, first)
        when((following >= 0) & (following < work.chunks), lambda: preparer.prefetch(following))

    preparer.prepare(chunk, loaded, stage, copy_values)
