"""A state's answers to several vectors, or *probes*, as a product on the tensor cores.

A warp holds 16 rows of the state as the A operand of `mma.sync`: four lanes share two rows, in quads. A product sums
over channels in any order, so each quad serves as it was loaded. A result has the key and the query of four tokens, and
lane c of the four gets both answers to the c-th.

A factor is the sum of two tf32, which is as accurate as a product in fp32. An *exact* one needs only the first.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any, Final, NamedTuple

from cutlass import Float32, Int32

from cula_core import ops
from cula_kernels.device.math import QUAD, Floats
from cula_kernels.device.ptxas import finished
from cula_kernels.recurrent.share import Fetched, Sharing, pieces_of

LANES: Final = 4
"""Those that share two rows. It is also the tokens of a result."""

Answers = list[list[Float32]]
"""For each of this lane's tokens, one number a row."""


def pitch_of(key_size: int, sharing: Sharing) -> int:
    """With so many fp32 between vectors, the two that a quarter of a warp reads lie in different banks."""
    return key_size + (4 * QUAD if sharing.run == QUAD else QUAD)


class Factor(NamedTuple):
    """One lane's registers of an operand."""

    high: Sequence[Int32]
    low: Sequence[Int32] | None

    @classmethod
    def of(cls, values: Sequence[Float32], *, is_exact: bool = False) -> "Factor":
        if is_exact:
            return cls(ops.bitcast(values, Int32), None)
        high = [ops.bitcast(x, Int32) & -(1 << 13) for x in values]
        low = [ops.bitcast(x - ops.bitcast(top, Float32), Int32) for x, top in zip(values, high, strict=True)]
        return cls(high, low)


class Product:
    """A sum of 16 x 8 products. Each kind of term has an accumulator of its own, unless `is_frugal`."""

    def __init__(self, *, is_frugal: bool = False) -> None:
        self._is_frugal, self._terms = is_frugal, dict[int, Any]()

    def add(self, a: Factor, b: Factor) -> None:
        for kind, (left, right) in enumerate(((a.low, b.high), (a.high, b.low), (a.high, b.high))):
            if left is not None and right is not None:
                term = 0 if self._is_frugal else kind
                before = self._terms.get(term, (Float32(0),) * 4)
                self._terms[term] = ops.mma_sync(left, right, before, shape="m16n8k8", atype="tf32")

    def total(self) -> list[Float32]:
        """Two columns of the lane's first row, and then of its second."""
        return [reduce(add, each) for each in zip(*self._terms.values(), strict=True)]


def left_factors(pair: Sequence[Floats], *, is_exact: bool) -> list[Factor]:
    """A quad of each of two rows, as the left factors of two products."""
    halves = ([row[i + half] for half in (0, 1) for row in pair] for i in (0, 2))
    return [Factor.of(each, is_exact=is_exact) for each in halves]


def answers(
    state: Fetched, probe: Callable[[int, int], Floats], results: int, *, is_exact: bool
) -> tuple[Answers, Answers]:
    """The rows times the keys, and times the queries.

    `probe(r, i)` is the i-th quad of this lane's channels, in the probe of result r that `lane // 4` counts.
    """
    pairs = range(0, state.shape[0], 2)
    is_frugal = results * len(pairs) >= 4
    sums = [[Product(is_frugal=is_frugal) for _ in pairs] for _ in range(results)]
    for i, quads in enumerate(state.quads()):
        lefts = [left_factors(quads[first : first + 2], is_exact=is_exact) for first in pairs]
        for result, products in enumerate(sums):
            for half, channels in enumerate(pieces_of(probe(result, i), 2)):
                right = Factor.of(channels)
                for product, left in zip(products, lefts, strict=True):
                    product.add(left[half], right)
    totals = [[x for product in products for x in product.total()] for products in sums]
    if is_frugal:
        totals = list(map(list, finished(totals)))
    return [each[0::2] for each in totals], [each[1::2] for each in totals]
