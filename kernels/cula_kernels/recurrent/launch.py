"""From a call to a launch of the decode kernel or of the recurrent one."""

from collections.abc import Hashable

import torch

from cula_kernels.checks import check_pooled
from cula_kernels.compiled import Launch
from cula_kernels.device import device_of
from cula_kernels.recurrent.call import IN_RUNS, Call, is_aligned, is_packed
from cula_kernels.recurrent.decode import DecodeKernel
from cula_kernels.recurrent.scan import Ends, ScanKernel
from cula_kernels.results import Result, new_states

shortcuts: dict[Hashable, Launch] = {}
"""The latest aligned decode kernel for the few facts that tell one model's calls from another's.

The rest of a call (every shape, dtype, stride, alignment and device) is checked by the kernel's TVM-FFI entry, in
C, before it launches. A call that fails there, or has no shortcut, comes to `decode`.
"""


def decode(call: Call, shortcut: Hashable | None) -> torch.Tensor:
    check_pooled(call.arguments, 1)
    pool, indices = call.arguments.tensors["state"], call.arguments.tensors["indices"]
    o, form = call.output(), call.form()
    if len(o) > 0:
        launch = device_of(pool).launcher(DecodeKernel, form)
        if form.aligned and shortcut is not None:
            shortcuts[shortcut] = _without_keywords(launch)
        launch(*call.tokens(), pool, indices, *call.parameters(), o, *call.numbers())
    return o


def scan(call: Call, *, output_final_state: bool, v_first: bool, reverse: bool = False) -> Result:
    """The call has passed `check_sequences`."""
    tensors = call.arguments.tensors
    o, bounds, initial = call.output(), tensors.get("cu_seqlens"), tensors.get("initial_state")
    final = new_states(tensors["q"], o, bounds, v_first) if output_final_state else None
    if o.numel() == 0 or (bounds is not None and len(bounds) == 1):
        if final is not None:
            final = final.zero_() if initial is None else final.copy_(initial.detach())
        return o.zero_(), final

    for name in IN_RUNS:
        if name in tensors and not is_aligned(tensors[name]):
            tensors[name] = _copied(tensors[name])
    if initial is not None and not is_packed(initial):
        initial = _copied(initial)
    ends = Ends(initial is not None, final is not None, bool(v_first), bool(reverse))
    states = (each if v_first or each is None else each.mT for each in (initial, final))
    launch = device_of(o).launcher(ScanKernel, call.form(), ends)
    launch(*call.tokens(), *call.parameters(), bounds, *states, o, *call.numbers())
    return o, final


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _without_keywords(launch: Launch) -> Launch:
    """The TVM-FFI function itself, where CuTeDSL has put Python around it to take keywords."""
    unwrap = getattr(launch, "__tvm_ffi_object__", None)
    return launch if unwrap is None else unwrap()
