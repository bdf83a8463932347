"""Checks on the arguments of a call: over whole sequences, or of a few tokens on a pool of states."""

from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import NamedTuple, NoReturn

import cutlass
import torch

from cula_core.errors import ArgumentError
from cula_kernels.runtime.launch import is_precompiled

KEY_SIZES = (64, 96, 128)
VALUE_SIZES = (64, 128, 192, 256)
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
    "state": (torch.float32, torch.bfloat16),
    **dict.fromkeys(("initial_state", "drafts"), (torch.float32,)),
    **dict.fromkeys(
        ("indices", "cu_seqlens", "counts", "parents", "path"),
        (torch.int32, torch.int64),
    ),
}
_INTEGERS = ("null_slot", "max_drafts")


class Expected(NamedTuple):
    """What a recurrence asks of a tensor of its own."""

    axes: str
    """Among `H`, `HV`, `K`, `V` and `HV * K`, after `...` for the tokens: `"..., HV, K"`."""
    dtypes: Collection[torch.dtype] | None = None
    """By default, fp32 or the dtype of q."""
    any_shape: bool = False
    """Whether any shape with as many elements will do. Checking then flattens the tensor."""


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
        self.function, self.numbers, self._own = function, numbers, own
        self.tensors = {**required, **{name: each for name, each in optional.items() if each is not None}}
        for name, tensor in self.tensors.items():
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
                self.refuse(
                    f"{name} is a {getattr(tensor, 'layout', type(tensor).__name__)}; pass a dense torch.Tensor"
                )
        for name, number in numbers.items():
            kind, wanted = (Integral, "int") if name in _INTEGERS else (Real, "float")
            if number is not None and not isinstance(number, kind):
                self.refuse(f"{name} is a {type(number).__name__}; pass a Python {wanted}, or None")
            if isinstance(number, int) and kind is Integral and not -(2**63) <= number < 2**63:
                self.refuse(f"{name} is {number}, which does not fit 64 bits")
        self._check_dtypes()

    def check_sequences(self, state_v_first: bool) -> None:
        """Raise an `ArgumentError` for the first thing wrong with a call that has fla's interface."""
        sizes = self._checked_sizes("B, T")
        states = {"initial_state": "N, HV, V, K" if state_v_first else "N, HV, K, V"}
        self.check_shapes(self._token_axes("B, T") | states, {**sizes, "N": self._count_sequences(sizes)})
        self.check_devices("q")

    def check_packed(self) -> dict[str, int]:
        """The same for a call with packed sequences and a pool. Gives the sizes of the axes."""
        sizes = self._checked_sizes("1, T")
        sizes["N"] = self._count_sequences(sizes)
        self._check_pool(self._token_axes("1, T"), sizes)
        self.check_devices("state")
        return sizes

    def check_decode(self) -> None:
        """The same for one token a sequence, on either of the first two axes. It leaves the devices unchecked."""
        q = self.tensors["q"]
        if q.ndim != 4 or 1 not in q.shape[:2]:
            self.refuse(
                f"q has shape {list(q.shape)}, but decode takes one token a sequence; "
                "pass [N, 1, H, K] or [1, N, H, K]"
            )
        leading = "N, 1" if q.shape[1] == 1 else "1, N"
        sizes = self._checked_sizes(leading)
        sizes["N"] = sizes["B"] * sizes["T"]
        self.check_batch(sizes["N"] * sizes["HV"])
        self._check_pool(self._token_axes(leading) | {"output_gate": f"{leading}, HV, V"}, sizes)

    def check_drafted(self, most_tokens: int) -> dict[str, int]:
        """The same for T tokens a sequence, from 1 to `most_tokens`. Gives the sizes of the axes."""
        sizes = self._checked_sizes("N, T")
        if not 1 <= sizes["T"] <= most_tokens:
            self.refuse(
                f"q has shape {list(self.tensors['q'].shape)}, but verify takes 1 to {most_tokens} tokens a sequence; "
                "pass [N, T, H, K], or [1, tokens, H, K] with cu_seqlens"
            )
        sizes["N"] = sizes["B"]
        self.check_batch(sizes["N"] * sizes["HV"])
        self._check_pool(self._token_axes("N, T") | {"drafts": "N, T, HV, V + 2 K", "parents": "N, T"}, sizes)
        self.check_devices("state")
        return sizes

    def check_batch(self, states: int) -> None:
        if states > MAX_STATES:
            self.refuse(f"N * HV is {states}, above the {MAX_STATES} of one launch; split N")

    def check_shapes(
        self, expected: Mapping[str, str], sizes: Mapping[str, int | str], others: str = "q and v"
    ) -> None:
        """`expected` has the axes of each tensor, and `sizes` the size of each axis."""
        for name, axes in expected.items():
            if (tensor := self.tensors.get(name)) is None:
                continue
            shape = tuple(map(sizes.get, axes.split(", ")))
            if tensor.shape == shape:
                continue
            if name in self._own and self._own[name].any_shape and (tensor.numel(),) == shape:
                self.tensors[name] = tensor.reshape(-1)
            else:
                self.refuse(
                    f"{name} has shape {list(tensor.shape)}, which does not go with {others}; "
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

    def _count_sequences(self, sizes: Mapping[str, int]) -> int:
        n = b = sizes["B"]
        if (bounds := self.tensors.get("cu_seqlens")) is not None:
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
        return n

    def _check_pool(self, expected: Mapping[str, str], sizes: Mapping[str, int | str]) -> None:
        pool = self.tensors["state"]
        slots = pool.shape[0] if pool.ndim == 4 else "slots"
        if sizes["K"] != sizes["V"] and pool.shape[2:] == (sizes["K"], sizes["V"]):
            self.refuse(
                f"state has shape {list(pool.shape)}, with K before V; pass state.mT, which is as fast"
            )
        self.check_shapes({"state": "slots, HV, V, K", "indices": "N", **expected}, {**sizes, "slots": slots})

    def _checked_sizes(self, leading: str) -> dict[str, int]:
        """The sizes of the axes, as q and v give them."""
        for name, axes, known in (("q", "H, K", KEY_SIZES), ("v", "HV, V", VALUE_SIZES)):
            if len(shape := self.tensors[name].shape) != 4:
                self.refuse(f"{name} has shape {list(shape)}; pass [{leading}, {axes}]")
            if shape[3] not in known:
                self.refuse(f"{name} has head size {shape[3]}, which has no kernel; use {listed(known)}")
        (b, t, heads, k), (_, _, value_heads, v) = self.tensors["q"].shape, self.tensors["v"].shape
        if not 0 < heads <= value_heads or value_heads % heads:
            self.refuse(
                f"the {value_heads} heads of v cannot be shared out among the {heads} of q; "
                "HV must be a positive multiple of H"
            )
        sizes = {"B": b, "T": t, "H": heads, "HV": value_heads, "K": k, "V": v, "1": 1}
        return sizes | {"HV * K": value_heads * k, "V + 2 K": v + 2 * k}

    def _token_axes(self, leading: str) -> dict[str, str]:
        own = {name: each.axes.replace("...", leading) for name, each in self._own.items()}
        return {"k": f"{leading}, H, K", "v": f"{leading}, HV, V", **own, "out": f"{leading}, HV, V"}


def listed(sizes: Collection[int]) -> str:
    *others, last = map(str, sizes)
    return f"{', '.join(others)} or {last}"
