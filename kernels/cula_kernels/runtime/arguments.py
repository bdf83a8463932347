"""The checks that prepare a call. They also note which of its sizes another call may change."""

import inspect
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from types import NoneType
from typing import Any, Final, NamedTuple, NoReturn, get_args

import cutlass
import torch

from cula_core.errors import ArgumentError
from cula_core.plugin import targets
from cula_kernels.runtime.launch import Card, Tensors, card_of

KEY_SIZES = (64, 96, 128)
VALUE_SIZES = (64, 128, 192, 256)
MAX_TOKENS = 2**30
"""The longest T. Tokens are counted in 32 bits, and addresses in 64."""
MAX_STATES = 2**26
"""The most head states in one call, N * HV. It keeps the grid within CUDA's limit."""
ANY_SIZE = range(2**63)

NUMERIC = {
    torch.bfloat16: cutlass.BFloat16,
    torch.float16: cutlass.Float16,
    torch.float32: cutlass.Float32,
    torch.int32: cutlass.Int32,
    torch.int64: cutlass.Int64,
    torch.int8: cutlass.Int8,
    torch.uint8: cutlass.Uint8,
    torch.bool: cutlass.Uint8,
}
LIKE_Q: Final = ()
SINGLE: Final = (torch.float32,)
FLOATS: Final = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS: Final = (torch.int32, torch.int64)
FLAGS: Final = (torch.bool, torch.int8, torch.uint8, *INTEGERS)

Parameters = Mapping[str, inspect.Parameter]


class Expected(NamedTuple):
    """What a kernel asks of a tensor."""

    axes: str
    """Their names, with `...` for the two that count tokens: `"..., HV, K"`."""
    dtypes: Collection[torch.dtype] | None = None
    """By default, fp32 or the dtype of q, and any of `FLOATS` if that is fp32 too. `LIKE_Q` is only the latter."""
    any_shape: bool = False
    """Whether any shape with as many elements will do."""
    role: str = ""
    """What shared code calls it, if not by the name of its argument."""


_QKV: Final = {
    "q": Expected("..., H, K", (torch.bfloat16, torch.float16)),
    "k": Expected("..., H, K", LIKE_Q),
    "v": Expected("..., HV, V", LIKE_Q),
}
_SHARED: Final = {
    "state": Expected("slots, HV, V, K", FLOATS),
    "journal": Expected("slots, n", SINGLE),
    "indices": Expected("N", INTEGERS),
    "cu_seqlens": Expected("N + 1", INTEGERS),
    "initial_state": Expected("N, HV, K, V", SINGLE),
    "out": Expected("..., HV, V", LIKE_Q),
    "do": Expected("..., HV, V", LIKE_Q),
    "d_final": Expected("N, HV, K, V", SINGLE),
    "has_state": Expected("N", (torch.bool,)),
    "checkpoint_offsets": Expected("N, checkpoints", INTEGERS),
    "checkpoint_indices": Expected("N, checkpoints", INTEGERS),
    "checkpoint_states": Expected("rows, HV, V, K", FLOATS),
    "has_journal": Expected("N", FLAGS),
    "flush": Expected("N", FLAGS),
    "accepted": Expected("N", INTEGERS),
    "token_states": Expected("rows, T, HV, V, K", FLOATS),
    "token_indices": Expected("N", INTEGERS),
    "drafts": Expected("N, T, HV, V + 2 K", SINGLE),
    "counts": Expected("N", INTEGERS),
    "parents": Expected("N, T", INTEGERS),
    "path": Expected("N, P", INTEGERS),
    "conv_state": Expected("slots, C, W - 1"),
    "conv_weight": Expected("C, W"),
    "conv_bias": Expected("C"),
    "output_gate": Expected("..., HV, V"),
    "norm_weight": Expected("V"),
}


class Arguments:
    """Those of one call of `function`. A method that finds something wrong raises `ArgumentError`."""

    def __init__(
        self, function: str, parameters: Parameters, values: tuple[Any, ...], written: Collection[str]
    ) -> None:
        self.function, self._parameters, self.written = function, parameters, written
        self.given: dict[str, Any] = dict(zip(parameters, values, strict=True))
        self.tensors: Tensors = {}
        """Those that have been taken, which are all that the call reads or writes. The latter come first."""
        self.names: dict[str, str] = {}
        """The argument that has each role."""
        self.sizes: dict[str, Any] = {"1": 1}
        """Of each axis, by its name."""
        self.axes: dict[str, list[str]] = {}
        """Of each tensor, by its role."""
        self.free: dict[str, range] = {}
        """The axes whose sizes are filled in for each call, and the sizes that they may have."""
        self.linked: dict[str, tuple[str, int]] = {"N + 1": ("N", 1)}
        """The axes that are longer than another by a constant."""
        self.in_vectors = {"journal"}
        """The tensors whose alignment decides how they are read, besides those with four axes."""
        self._known: dict[str, Expected] = {}
        self._expected: dict[str, Expected] = {}
        self._leading = ""

    def refuse(self, reason: str) -> NoReturn:
        raise ArgumentError(f"{self.function}: {reason}")

    def take(self, own: Mapping[str, Expected]) -> None:
        """Check the types of the tensors that are given: those that all recurrences share, and these."""
        self._known = {**_QKV, **_SHARED, **own}
        for name, expected in self._known.items():
            tensor = self.given.get(name)
            if tensor is None and (
                name not in self.given or NoneType in get_args(self._parameters[name].annotation)
            ):
                continue
            if not isinstance(tensor, torch.Tensor):
                self.refuse(f"{name} is a {type(tensor).__name__}; pass a dense torch.Tensor")
            self._check_dtype(name, tensor.dtype, expected.dtypes)
            role = expected.role or name
            self.tensors[role], self.names[role], self._expected[role] = tensor, name, expected
        self.tensors = dict(sorted(self.tensors.items(), key=lambda each: each[0] not in self.written))

    def take_any_shape(self, name: str) -> None:
        """A tensor whose dtype the caller has checked, and whose sizes its `KernelCall.fill` checks."""
        self.tensors[name], self.names[name] = self.given[name], name
        self.axes[name] = [f"{name} {axis}" for axis in range(self.given[name].ndim)]
        self.free |= dict.fromkeys(self.axes[name], ANY_SIZE)

    def roles_of(self, names: Collection[str]) -> list[str]:
        """Also of arguments that are None."""
        return [self._known[name].role or name for name in names]

    def real(self, name: str) -> float | None:
        if (number := self.given.get(name)) is not None and not isinstance(number, Real):
            self.refuse(f"{name} is a {type(number).__name__}; pass a Python float, or None")
        return None if number is None else float(number)

    def integer(self, name: str) -> int | None:
        if (number := self.given.get(name)) is None:
            return None
        if not isinstance(number, Integral):
            self.refuse(f"{name} is a {type(number).__name__}; pass a Python int, or None")
        if not -(2**63) <= int(number) < 2**63:
            self.refuse(f"{name} is {number}, which does not fit 64 bits")
        return int(number)

    def scale(self) -> float:
        scale = self.real("scale")
        return float(self.sizes["K"] ** -0.5) if scale is None else scale

    def measure_tokens(self, leading: str) -> None:
        """Take the sizes from q and v. `leading` names their first two axes."""
        for name, axes, known in (("q", "H, K", KEY_SIZES), ("v", "HV, V", VALUE_SIZES)):
            if len(shape := self.tensors[name].shape) != 4:
                self.refuse(f"{name} has shape {list(shape)}; pass [{leading}, {axes}]")
            if shape[3] not in known:
                self.refuse(f"{name} has head size {shape[3]}, which has no kernel; use {listed(known)}")
        (*counts, heads, keys), (_, _, value_heads, values) = (self.tensors[name].shape for name in "qv")
        if not 0 < heads <= value_heads or value_heads % heads:
            self.refuse(
                f"the {value_heads} heads of v cannot be shared out among the {heads} of q; "
                "HV must be a positive multiple of H"
            )
        self._leading = leading
        self.sizes = dict(zip(leading.split(", "), counts, strict=True)) | self.sizes | {"H": heads}
        self.measure_state(value_heads, values, keys)

    def measure_state(self, heads: int, values: int, keys: int) -> None:
        self.sizes |= {"HV": heads, "V": values, "K": keys, "V + 2 K": values + 2 * keys}
        self.sizes |= {"HV * K": heads * keys, "HV * V": heads * values}

    def measure_sequences(self, leading: str = "B, T") -> None:
        """The same for whole sequences, which are the rows of a batch unless there is `cu_seqlens`."""
        self.measure_tokens(leading)
        self.measure_batch("q", leading)

    def measure_batch(self, leader: str, leading: str) -> None:
        """Count the sequences in the first two axes of that tensor."""
        (batch, length), bounds = self.tensors[leader].shape[:2], self.tensors.get("cu_seqlens")
        if length > MAX_TOKENS:
            self.refuse(f"T is {length}, but the limit is {MAX_TOKENS}; split the call")
        self.free[leading.split(", ")[1]] = range(MAX_TOKENS + 1)
        if bounds is None:
            self.linked["B"] = ("N", 0)
        elif bounds.ndim != 1 or len(bounds) == 0:
            self.refuse(f"cu_seqlens has shape {list(bounds.shape)}; pass [N + 1]")
        elif batch != 1:
            self.refuse(f"the batch size is {batch}, but with cu_seqlens it must be 1; flatten the sequences")
        self.count_sequences(batch if bounds is None else len(bounds) - 1)

    def count_sequences(self, count: int) -> None:
        if (states := count * self.sizes["HV"]) > MAX_STATES:
            self.refuse(f"N * HV is {states}, above the {MAX_STATES} of one launch; split N")
        self.sizes |= {"N": count, "N + 1": count + 1}
        self.free["N"] = range(MAX_STATES // self.sizes["HV"] + 1)

    def measure_pool(self) -> None:
        pool, keys, values = self.tensors["state"], self.sizes["K"], self.sizes["V"]
        if keys != values and pool.shape[2:] == (keys, values):
            self.refuse(
                f"state has shape {list(pool.shape)}, with K before V; pass state.mT, which is as fast"
            )
        if pool.ndim == 4:
            self.sizes["slots"], self.free["slots"] = len(pool), ANY_SIZE
        if (kept := self.tensors.get("checkpoint_states")) is not None and kept.ndim:
            self.sizes["rows"], self.free["rows"] = len(kept), ANY_SIZE
        if (journal := self.tensors.get("journal")) is not None and journal.ndim == 2:
            self.sizes["n"] = journal.shape[1]

    def measure_checkpoints(self) -> None:
        offsets = self.tensors.get("checkpoint_offsets")
        if (offsets is None) == ("checkpoint_indices" in self.tensors):
            self.refuse("checkpoint_offsets and checkpoint_indices go together; pass both or neither")
        if offsets is not None and offsets.ndim == 2:
            self.sizes["checkpoints"] = offsets.shape[1]

    def orient_states(self) -> bool:
        """Whether the initial and the final states are `[V, K]`."""
        v_first = is_v_first(self.given)
        for role in self._expected.keys() & {"initial_state", "d_final"} if v_first else ():
            self.expect(role, "N, HV, V, K")
        return v_first

    def expect(self, role: str, axes: str) -> None:
        """Other axes than the usual ones."""
        self._expected[role] = self._expected[role]._replace(axes=axes)

    def check_shapes(self) -> None:
        """Hold every tensor to the sizes that have been measured."""
        for role, expected in self._expected.items():
            tensor = self.tensors[role]
            axes = expected.axes.replace("...", self._leading).split(", ")
            shape = tuple(self.sizes.get(axis, axis) for axis in axes)
            if tensor.shape == shape:
                self.axes[role] = axes
            elif not (expected.any_shape and (tensor.numel(),) == shape):
                self.refuse(
                    f"{self.names[role]} has shape {list(tensor.shape)}, which does not go with the others; "
                    f"pass [{', '.join(axes)}] = [{', '.join(map(str, shape))}]"
                )

    def card(self, leader: str, anywhere: Collection[str] = ()) -> Card:
        """The one that `leader` is on. So must all tensors be, but for those that may be `anywhere`."""
        device = self.tensors[leader].device
        if (card := card_of(self.tensors[leader])) is None:
            self.refuse(f"{leader} is on {device}, but the kernel runs on CUDA; move every tensor to one GPU")
        for role, tensor in self.tensors.items():
            if tensor.device != device and role not in anywhere:
                self.refuse(
                    f"{self.names[role]} is on {tensor.device}, but {leader} is on {device}; move it there"
                )
        if card.processors and (torch.version.hip or card.arch not in targets.ALL):
            name = torch.cuda.get_device_name(device)
            self.refuse(f"there is no kernel for {name}; they need an NVIDIA card, from sm_80 on")
        return card

    def _check_dtype(self, name: str, dtype: torch.dtype, fixed: Collection[torch.dtype] | None) -> None:
        activation = self.tensors["q"].dtype if "q" in self.tensors else None
        usual = FLOATS if activation == torch.float32 else (activation, torch.float32)
        allowed = fixed or (usual if fixed is None else (activation,))
        if dtype not in allowed:
            given, choices = "" if fixed else f"with q in {activation} ", " or ".join(map(str, allowed))
            self.refuse(f"{name} is {dtype}, but {given}the kernel takes {choices}; convert it")


def pool_fault(state: torch.Tensor) -> str | None:
    """Why no kernel takes a pool of this shape, if none does."""
    if state.ndim == 4 and state.shape[1] and state.shape[2] in VALUE_SIZES and state.shape[3] in KEY_SIZES:
        return None
    sizes = f"V of {listed(VALUE_SIZES)} and K of {listed(KEY_SIZES)}"
    return f"state has shape {list(state.shape)}; pass [slots, HV, V, K] with {sizes}"


def is_v_first(given: Mapping[str, Any]) -> bool:
    return bool(given["state_v_first"] or given.get("transpose_state_layout", False))


def listed(sizes: Collection[object]) -> str:
    *others, last = map(str, sizes)
    return f"{', '.join(others)} or {last}"
