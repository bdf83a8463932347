"""A chunked call that takes its states from a pool, and leaves them there."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ParamSpec

import torch

from cula_kernels.chunked.kernel import PoolKernel
from cula_kernels.chunked.problem import LARGEST, Pool
from cula_kernels.runtime.arguments import Arguments, Expected
from cula_kernels.runtime.chunked import (
    ChunkedCall,
    Shortcut,
    is_reachable,
    states_of,
    table_of,
    whole_states,
)
from cula_kernels.runtime.launch import copied, new_output
from cula_kernels.runtime.operators import compilable
from cula_kernels.runtime.shortcuts import function_of

P = ParamSpec("P")
_INTEGERS = (torch.int32, torch.int64)
_EXPECTED = {
    "state": Expected("slots, HV, V, K", (torch.float32, torch.bfloat16)),
    "indices": Expected("N", _INTEGERS),
    "has_state": Expected("N", (torch.bool,)),
    "checkpoint_offsets": Expected("N, C", _INTEGERS),
    "checkpoint_indices": Expected("N, C", _INTEGERS),
}


@dataclass(frozen=True)
class PoolCall:
    """A call that has been checked."""

    call: ChunkedCall[Any]
    tensors: Mapping[str, torch.Tensor]
    null_slot: int
    out: torch.Tensor | None

    @classmethod
    def checked(
        cls,
        tokens: Arguments,
        call: ChunkedCall[Any],
        pool: torch.Tensor,
        indices: torch.Tensor,
        has_state: torch.Tensor | None,
        offsets: torch.Tensor | None,
        kept_indices: torch.Tensor | None,
        null_slot: int | None,
    ) -> "PoolCall":
        """`tokens` are the arguments from which `call` was made, and `out`."""
        q, v, out = call.inputs["q"], call.inputs["v"], tokens.tensors.get("out")
        optional = {"has_state": has_state, "checkpoint_offsets": offsets, "checkpoint_indices": kept_indices}
        arguments = Arguments(
            tokens.function, {"q": q, "state": pool, "indices": indices}, optional, {}, _EXPECTED
        )
        if (offsets is None) != (kept_indices is None):
            arguments.refuse("checkpoint_offsets and checkpoint_indices go together; pass both or neither")
        if null_slot is not None and not isinstance(null_slot, Integral):
            arguments.refuse(f"null_slot is a {type(null_slot).__name__}; pass a Python int, or None")
        sizes: dict[str, int | str] = {
            "N": call.sequences,
            "HV": v.shape[2],
            "V": v.shape[3],
            "K": q.shape[3],
        }
        sizes["slots"] = pool.shape[0] if pool.ndim == 4 else "slots"
        sizes["C"] = offsets.shape[1] if offsets is not None and offsets.ndim == 2 else "C"
        arguments.check_shapes(
            {name: each.axes for name, each in _EXPECTED.items()}, sizes, "q, v and cu_seqlens"
        )
        arguments.check_devices("q")
        for name, each in (("state", pool), ("out", out)):
            if each is not None and any(
                n > 1 and not step for n, step in zip(each.shape, each.stride(), strict=True)
            ):
                arguments.refuse(
                    f"{name} is expanded, so its entries share memory; pass one that can be written"
                )
        return cls(
            call,
            arguments.tensors,
            -1 if null_slot is None or not 0 <= null_slot < LARGEST else int(null_slot),
            out,
        )

    def record(self, arguments: Sequence[torch.Tensor]) -> tuple[torch.Tensor, Shortcut | None]:
        """As `ChunkedCall.record`. A pool or an `out` that the kernel cannot reach goes through a copy."""
        call, tensors, given = self.call, self.tensors, self.tensors["state"]
        pool = given if whole_states(given) else copied(given.detach())
        o = self.out if self.out is not None and is_reachable(self.out) else new_output(call.inputs["v"])
        states, offsets = states_of(pool, v_first=True), tensors.get("checkpoint_offsets")
        fields = Pool(
            indices=table_of(tensors["indices"]),
            has_state=table_of(tensors.get("has_state")),
            slots=min(len(pool), LARGEST),
            null_slot=self.null_slot,
            kept=states,
            offsets=table_of(offsets),
            kept_indices=table_of(tensors.get("checkpoint_indices")),
            columns=0 if offsets is None else offsets.shape[1],
        )
        launched = call.launch(PoolKernel, o, states, states, fields)
        written = [each for each in (given, self.out) if each is not None]
        torch.autograd.graph.increment_version(written)
        with torch.no_grad():
            if pool is not given:
                given.copy_(pool)
            if self.out is not None and o is not self.out:
                return self.out.copy_(o), None
        return o, launched and Shortcut.of(launched, arguments, call.inputs["v"], o, None, written)


def pool_function(name: str, plan: Callable[P, PoolCall]) -> Callable[P, torch.Tensor]:
    """The public function that checks a call with `plan` and runs it."""
    return compilable("out", updates_state=True)(function_of(name, plan))
