"""What the launch code needs to know of a GPU."""

from functools import cache
from typing import NamedTuple

import torch

from cula_core.dsl.target import arch_of


class Device(NamedTuple):
    arch: str
    processors: int


@cache
def device(index: int) -> Device:
    properties = torch.cuda.get_device_properties(index)
    return Device(arch_of(properties.major, properties.minor), properties.multi_processor_count)
