"""Lightning Attention's one transform of a token: its head's constant decay."""

from dataclasses import dataclass

from cutlass import Float32, Int32

from cula_kernels.recurrent.functions import exp
from cula_kernels.recurrent.rule import Inputs, Step, Transform
from cula_kernels.recurrent.tile import Tile


@dataclass(frozen=True)
class LightningRule:
    def transform(self, tile: Tile, inputs: Inputs, head: Int32) -> Transform:
        rate = inputs.gate * Float32(head) if inputs.rates is None else inputs.rates[head]
        return lambda token: Step(token.q, token.k, (exp(rate),) * len(token.k), ())
