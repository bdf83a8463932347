"""``kda_decode``: from torch tensors to a launch of the right compiled kernel."""

from collections.abc import Callable, Hashable
from functools import cache

import torch
from cutlass.cute.runtime import make_fake_stream

import cula_core
from cula_core.dsl.target import arch_of
from cula_kernels.kda.decode import DecodeKernel
from cula_kernels.kda.decode_checks import MAX_STATES, checked_form
from cula_kernels.kda.decode_form import DecodeForm

Launch = Callable[..., None]

# The latest aligned kernel for the few facts that tell one model's calls from another's. The rest of a call
# (every shape, dtype, stride, alignment and device) is checked by the kernel's TVM-FFI entry, in C, before it launches.
_shortcuts: dict[Hashable, Launch] = {}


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
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    key = None
    try:
        batch, _, heads, key_size = q.shape
        _, value_heads, value_size, _ = state.shape
        key = (
            cula_core.fingerprint(_arch(state.get_device())),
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
        launch = _shortcuts.get(key)
        if launch is not None and 0 < batch * value_heads <= MAX_STATES:
            o = _new_output(v) if out is None else out
            factor = key_size**-0.5 if scale is None else scale
            bound = 0.0 if lower_bound is None else lower_bound
            launch(q, k, v, g, beta, state, indices, A_log, dt_bias, o, factor, bound)
            return o
    except Exception:
        # Nothing was launched. The checks below say why in the caller's terms, or find that the
        # call needs another kernel. Any other failure happens again there, and is raised.
        pass

    form = checked_form(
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
    o = _new_output(v) if out is None else out
    if len(q) > 0:
        arch = _arch(state.get_device())
        launch = _cached_launch(form, arch, cula_core.fingerprint(arch))
        if form.aligned and key is not None:
            _shortcuts[key] = _without_keywords(launch)
        launch(
            *(q, k, v, g, beta, state, indices, A_log, dt_bias, o),
            form.key_size**-0.5 if scale is None else float(scale),
            0.0 if lower_bound is None else float(lower_bound),
        )
    return o


def compile_launch(kernel: DecodeKernel, arch: str) -> Launch:
    """Compile ``kernel`` to run on its tensors' device, on torch's current stream there."""
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    arguments = (*kernel.form.fake_arguments(), stream)
    launch: Launch = cula_core.compile(kernel, *arguments, arch=arch, options="--enable-tvm-ffi").function
    return launch


@cache
def _cached_launch(form: DecodeForm, arch: str, _fingerprint: str) -> Launch:
    return compile_launch(DecodeKernel(form), arch)


def _new_output(v: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor like ``v``. torch parses a keyword slowly, so it is given only where it matters."""
    return (
        torch.empty_like(v)
        if v.is_contiguous()
        else torch.empty_like(v, memory_format=torch.contiguous_format)
    )


def _without_keywords(launch: Launch) -> Launch:
    """The TVM-FFI function itself, where CuTeDSL has put Python around it to take keywords."""
    unwrap = getattr(launch, "__tvm_ffi_object__", None)
    return launch if unwrap is None else unwrap()


@cache
def _arch(device: int) -> str:
    return arch_of(*torch.cuda.get_device_capability(device))
