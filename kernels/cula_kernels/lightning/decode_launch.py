"""`lightning_decode`: from torch tensors to a launch of the decode kernel."""

import torch
from torch.compiler import is_dynamo_compiling

import cula_core
from cula_kernels.arguments import Arguments
from cula_kernels.checks import MAX_STATES
from cula_kernels.device import device
from cula_kernels.lightning.rule import LightningRule
from cula_kernels.operators import operator_of
from cula_kernels.recurrent.call import Call
from cula_kernels.recurrent.launch import decode, shortcuts
from cula_kernels.results import new_output


def lightning_decode(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g_gamma: torch.Tensor,
    state: torch.Tensor,
    indices: torch.Tensor,
    *,
    scale: float | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Advance N sequences by one Lightning Attention token each, updating their states in place.

    `g_gamma` is each value head's log-decay, `[HV]` in fp32. The other arguments, the result and the errors are
    those of `kda_decode`.
    """
    if is_dynamo_compiling():
        return _operator(q, k, v, g_gamma, state, indices, scale=scale, out=out)
    key = None
    try:
        batch, _, heads, key_size = q.shape
        _, value_heads, value_size, _ = state.shape
        fingerprint = cula_core.fingerprint(device(state.get_device()).arch)
        key = (fingerprint, heads, value_heads, key_size, value_size, q.dtype)
        launch = shortcuts.get(key)
        if launch is not None and 0 < batch * value_heads <= MAX_STATES:
            o = new_output(v) if out is None else out
            factor = key_size**-0.5 if scale is None else scale
            launch(q, k, v, None, None, state, indices, g_gamma, None, o, factor, 0.0)
            return o
    except Exception:
        pass  # Nothing was launched. `decode` says why, or finds that the call needs another kernel.

    tensors = {"q": q, "k": k, "v": v, "g_gamma": g_gamma, "state": state, "indices": indices}
    arguments = Arguments("lightning_decode", tensors, {"out": out}, {"scale": scale})
    return decode(Call(arguments, LightningRule(), scale, 0.0), key)


_operator = operator_of(lightning_decode, "out", updates_state=True)
