"""``kda_decode``: from torch tensors to a launch of the right compiled kernel."""

import torch
from torch.compiler import is_dynamo_compiling

import cula_core
from cula_kernels.checks import MAX_STATES
from cula_kernels.device import device
from cula_kernels.kda.call import kda_call
from cula_kernels.operators import operator_of
from cula_kernels.recurrent.launch import decode, shortcuts
from cula_kernels.results import new_output


def kda_decode(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
    indices: torch.Tensor,
    *,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    scale: float | None = None,
    lower_bound: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Advance N sequences by one KDA token each, updating their states in place.

    Args:
        q: ``[N, 1, H, K]``, bf16 or fp16. K is 64 or 128.
        k: Like ``q``.
        v: ``[N, 1, HV, V]`` in the dtype of ``q``. V is 64 or 128, and H divides HV.
        g: ``[N, 1, HV, K]``: the log-decay, or the gate's input with ``use_gate_in_kernel``.
        beta: ``[N, 1, HV]``: beta, or its logit with ``use_beta_sigmoid_in_kernel``.
        state: The pool, ``[slots, HV, V, K]`` in fp32.
        indices: ``[N]``, int32 or int64: each sequence's slot, none twice. One that is negative or
            past the pool is padding: its output is zero and no state is touched.
        A_log: ``[HV]``; zero if absent. Read only with ``use_gate_in_kernel``.
        dt_bias: ``[HV * K]``; zero if absent. Read only with ``use_gate_in_kernel``.
        scale: Multiplies the output; ``K ** -0.5`` if absent.
        lower_bound: With ``use_gate_in_kernel``, picks the bounded gate over the softplus one.
        use_qk_l2norm_in_kernel: Normalise ``q`` and ``k``.
        use_gate_in_kernel: Compute the log-decay from ``g``, ``A_log`` and ``dt_bias``.
        use_beta_sigmoid_in_kernel: Take the sigmoid of ``beta``.
        out: Where to write the output; a new tensor if absent.

    Returns:
        The output, ``[N, 1, HV, V]`` in the dtype of ``q``.

    Raises:
        ArgumentError: For a wrong type, dtype, shape or device. Nothing has been launched.
    """
    if is_dynamo_compiling():
        return _operator(
            *(q, k, v, g, beta, state, indices),
            A_log=A_log,
            dt_bias=dt_bias,
            scale=scale,
            lower_bound=lower_bound,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            use_gate_in_kernel=use_gate_in_kernel,
            use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
            out=out,
        )
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    key = None
    try:
        batch, _, heads, key_size = q.shape
        _, value_heads, value_size, _ = state.shape
        key = (
            cula_core.fingerprint(device(state.get_device()).arch),
            use_qk_l2norm_in_kernel,
            use_gate_in_kernel,
            use_beta_sigmoid_in_kernel,
            lower_bound is None,
            heads,
            value_heads,
            key_size,
            value_size,
            q.dtype,
            A_log is None,
            dt_bias is None,
        )
        launch = shortcuts.get(key)
        if launch is not None and 0 < batch * value_heads <= MAX_STATES:
            o = new_output(v) if out is None else out
            factor = key_size**-0.5 if scale is None else scale
            bound = 0.0 if lower_bound is None else lower_bound
            launch(q, k, v, g, beta, state, indices, A_log, dt_bias, o, factor, bound)
            return o
    except Exception:
        pass  # Nothing was launched. `decode` says why, or finds that the call needs another kernel.

    call = kda_call(
        "kda_decode",
        {"q": q, "k": k, "v": v, "g": g, "beta": beta, "state": state, "indices": indices},
        {"out": out},
        A_log=A_log,
        dt_bias=dt_bias,
        scale=scale,
        lower_bound=lower_bound,
        l2norm=use_qk_l2norm_in_kernel,
        gate=use_gate_in_kernel,
        beta_sigmoid=use_beta_sigmoid_in_kernel,
    )
    return decode(call, key)


_operator = operator_of(kda_decode, "out", updates_state=True)
