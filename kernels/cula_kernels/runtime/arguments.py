"""Checks on the arguments of a call: over whole sequences, or of a few tokens on a pool of states."""

from collections.abc import Collection, Mapping
from numbers import Real
from typing import NamedTuple, NoReturn

import cutlass
import torch

from cula_core.errors import ArgumentError
from cula_kernels.runtime.launch import is_precompiled

HEAD_SIZES = (64, 128)
MAX_TOKENS = 2**30
"""The longest T. Tokens are counted in 32 bits, and addresses in 64."""
MAX_STATES = 2**26
"""The most head states in one call, N * HV. It keeps the grid within CUDA's limit."""

NUMERIC = {
    torch.bfloat16: cutlass.BFloat16,
    torch.float16: cutlass.Float16,
    torch.float32: cutlass.Float32,
    torch.int32: cutlass.Int32,
    torch.int64: cutlass.Int64,
}

_FIXED_DTYPES: dict[str, Collection[torch.dtype]] = {
    "q": (torch.bfloat16, torch.float16),
    **dict.fromkeys(("state", "initial_state", "drafts"), (torch.float32,)),
    **dict.fromkeys(("indices", "cu_seqlens", "counts"), (torch.int32, torch.int64)),
}


class Expected(NamedTuple):
    """What a recurrence asks of a tensor of its own."""

    axes: str
    """Among `H`, `HV`, `K`, `V` and `HV * K`, after `...` for the tokens: `"..., HV, K"`."""
    dtypes: Collection[torch.dtype] | None = None
    """By default, fp32 or the dtype of q."""


class Arguments:
    """The tensors of a call of `function`, by name. Making it checks their types and dtypes.

    Every recurrence has q, k, v, the states and their indices. `own` describes its other tensors.
    """

    def __init__(
        self,
        function: str,
        required: Mapping[str, torch.Tensor],
        optional: Mapping[str, torch.Tensor | None],
        numbers: Mapping[str, object],
        own: Mapping[str, Expected],
    ) -> None:
        self.function, self._own = function, own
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

    def check_sequences(self, state_v_first: bool) -> None:
        """Raise an `ArgumentError` for the first thing wrong with a call that has fla's interface."""
        tensors = self.tensors
        for name, axes in (("q", "[B, T, H, K]"), ("v", "[B, T, HV, V]")):
            if tensors[name].ndim != 4:
                self.refuse(f"{name} has shape {list(tensors[name].shape)}; pass {axes}")
        sizes = self._checked_sizes()
        n = b = sizes["B"]
        if (bounds := tensors.get("cu_seqlens")) is not None:
            if bounds.ndim != 1 or len(bounds) == 0:
                self.refuse(f"cu_seqlens has shape {list(bounds.shape)}; pass [N + 1]")
            if b != 1:
                self.refuse(f"the batch size is {b}, but with cu_seqlens it must be 1; flatten the sequences")
            n = len(bounds) - 1
        if sizes["T"] > MAX_TOKENS or n * sizes["HV"] > MAX_STATES:
            self.refuse(
                f"T is {sizes['T']} and N * HV is {n * sizes['HV']}, but the limits are {MAX_TOKENS} and "
                f"{MAX_STATES}; split the call"
            )
        states = {"initial_state": "N, HV, V, K" if state_v_first else "N, HV, K, V"}
        self.check_shapes(self._token_axes("B, T") | states, {**sizes, "N": n})
        self.check_devices("q")

    def check_pooled(self, most_tokens: int) -> None:
        """The same for a call that takes from 1 to `most_tokens` tokens a sequence, and a pool."""
        leading, takes = (
            ("N, 1", "decode takes one token")
            if most_tokens == 1
            else ("N, T", f"verify takes 1 to {most_tokens} tokens")
        )
        for name, axes in (("q", "H, K"), ("v", "HV, V")):
            if len(shape := self.tensors[name].shape) != 4 or not 1 <= shape[1] <= most_tokens:
                self.refuse(
                    f"{name} has shape {list(shape)}, but {takes} a sequence; pass [{leading}, {axes}]"
                )
        sizes, pool = self._checked_sizes(), self.tensors["state"]
        self.check_batch(sizes["B"] * sizes["HV"])
        self.check_shapes(
            self._token_axes(leading)
            | {"state": "slots, HV, V, K", "indices": "N", "drafts": "N, T, HV, V + 2 K"},
            {**sizes, "N": sizes["B"], "1": 1, "slots": pool.shape[0] if pool.ndim == 4 else "slots"},
        )
        self.check_devices("state")

    def check_batch(self, states: int) -> None:
        if states > MAX_STATES:
            self.refuse(f"N * HV is {states}, above the {MAX_STATES} of one launch; split N")

    def check_shapes(
        self, expected: Mapping[str, str], sizes: Mapping[str, int | str], others: str = "q and v"
    ) -> None:
        """`expected` has the axes of each tensor, and `sizes` the size of each axis."""
        for name, axes in expected.items():
            if name in self.tensors and self.tensors[name].shape != (
                shape := tuple(map(sizes.get, axes.split(", ")))
            ):
                self.refuse(
                    f"{name} has shape {list(self.tensors[name].shape)}, which does not go with {others}; "
                    f"pass [{axes}] = [{', '.join(map(str, shape))}]"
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
            fixed = self._own[name].dtypes if name in self._own else _FIXED_DTYPES.get(name)
            if tensor.dtype not in (allowed := fixed or varying):
                given = "" if fixed else f"with q in {activation} "
                choices = " or ".join(map(str, allowed))
                self.refuse(f"{name} is {tensor.dtype}, but {given}the kernel takes {choices}; convert it")

    def _checked_sizes(self) -> dict[str, int]:
        """The sizes of the axes, as q and v give them."""
        for name in ("q", "v"):
            if (size := self.tensors[name].shape[3]) not in HEAD_SIZES:
                self.refuse(
                    f"{name} has head size {size}, which has no kernel; use {' or '.join(map(str, HEAD_SIZES))}"
                )
        (b, t, heads, k), (_, _, value_heads, v) = self.tensors["q"].shape, self.tensors["v"].shape
        if not 0 < heads <= value_heads or value_heads % heads:
            self.refuse(
                f"the {value_heads} heads of v cannot be shared out among the {heads} of q; "
                "HV must be a positive multiple of H"
            )
        sizes = {"B": b, "T": t, "H": heads, "HV": value_heads, "K": k, "V": v}
        return sizes | {"HV * K": value_heads * k, "V + 2 K": v + 2 * k}

    def _token_axes(self, leading: str) -> dict[str, str]:
        own = {name: each.axes.replace("...", leading) for name, each in self._own.items()}
        return {"k": f"{leading}, H, K", "v": f"{leading}, HV, V", **own, "out": f"{leading}, HV, V"}
