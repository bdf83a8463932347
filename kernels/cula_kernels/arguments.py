"""Checks on the tensors of a call, which all of the kernels share."""

from collections.abc import Collection, Mapping
from numbers import Real
from typing import NoReturn

import cutlass
import torch

from cula_core.errors import ArgumentError
from cula_kernels.device import is_precompiled

Shapes = dict[str, tuple[str, tuple[int | str, ...]]]
"""The axes of each tensor, in letters and in numbers."""

HEAD_SIZES = (64, 128)

NUMERIC = {
    torch.bfloat16: cutlass.BFloat16,
    torch.float16: cutlass.Float16,
    torch.float32: cutlass.Float32,
    torch.int32: cutlass.Int32,
    torch.int64: cutlass.Int64,
}

_FIXED_DTYPES: dict[str, Collection[torch.dtype]] = {
    "q": (torch.bfloat16, torch.float16),
    **dict.fromkeys(("state", "initial_state", "g_gamma", "drafts"), (torch.float32,)),
    **dict.fromkeys(("indices", "cu_seqlens", "counts"), (torch.int32, torch.int64)),
}


class Arguments:
    """The tensors of a call of `function`, by name. Making it checks their types and dtypes."""

    def __init__(
        self,
        function: str,
        required: Mapping[str, torch.Tensor],
        optional: Mapping[str, torch.Tensor | None],
        numbers: Mapping[str, object],
    ) -> None:
        self.function = function
        self.tensors = {**required, **{name: each for name, each in optional.items() if each is not None}}
        for name, tensor in self.tensors.items():
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
                self.refuse(
                    f"{name} is a {getattr(tensor, 'layout', type(tensor).__name__)}; pass a dense torch.Tensor"
                )
        for name, number in numbers.items():
            if number is not None and not isinstance(number, Real):
                self.refuse(f"{name} is a {type(number).__name__}; pass a Python float, or None")
        self._check_dtypes()

    def check_heads(self) -> None:
        """Check the last two axes of q and v."""
        for name in ("q", "v"):
            if (size := self.tensors[name].shape[3]) not in HEAD_SIZES:
                self.refuse(
                    f"{name} has head size {size}, which has no kernel; use {' or '.join(map(str, HEAD_SIZES))}"
                )
        heads, value_heads = self.tensors["q"].shape[2], self.tensors["v"].shape[2]
        if not 0 < heads <= value_heads or value_heads % heads:
            self.refuse(
                f"the {value_heads} heads of v cannot be shared out among the {heads} of q; "
                "HV must be a positive multiple of H"
            )

    def check_shapes(self, expected: Shapes, others: str = "q and v") -> None:
        for name, (axes, shape) in expected.items():
            if name in self.tensors and self.tensors[name].shape != shape:
                self.refuse(
                    f"{name} has shape {list(self.tensors[name].shape)}, which does not go with {others}; "
                    f"pass {axes} = [{', '.join(map(str, shape))}]"
                )

    def check_devices(self, leader: str) -> None:
        device = self.tensors[leader].device
        if device.type != "cuda" and not is_precompiled(self.tensors[leader]):
            self.refuse(f"{leader} is on {device}, but the kernel runs on CUDA; move every tensor to one GPU")
        for name, tensor in self.tensors.items():
            if tensor.device != device:
                self.refuse(f"{name} is on {tensor.device}, but {leader} is on {device}; move it there")

    def refuse_gradients(self) -> None:
        for name, tensor in self.tensors.items():
            if tensor.requires_grad and torch.is_grad_enabled():
                self.refuse(
                    f"{name} requires a gradient, but this kernel is forward only; call it under torch.no_grad()"
                )

    def refuse(self, reason: str) -> NoReturn:
        raise ArgumentError(f"{self.function}: {reason}")

    def _check_dtypes(self) -> None:
        activation = self.tensors["q"].dtype if "q" in self.tensors else None
        for name, tensor in self.tensors.items():
            varying = (activation,) if name in ("k", "v", "out") else (activation, torch.float32)
            if tensor.dtype not in (allowed := _FIXED_DTYPES.get(name, varying)):
                given = "" if name in _FIXED_DTYPES else f"with q in {activation} "
                choices = " or ".join(map(str, allowed))
                self.refuse(f"{name} is {tensor.dtype}, but {given}the kernel takes {choices}; convert it")
