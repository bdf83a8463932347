"""KDA's torch functions: `chunk_kda`, `fused_recurrent_kda`, `kda_decode` and `kda_verify`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from cula_kernels.chunked.checkpoints import count_intervals
from cula_kernels.chunked.problem import CHUNK
from cula_kernels.kda.backward.kernel import GradientKernel, SweepKernel
from cula_kernels.kda.backward.memory import STATE_CHUNKS, BackwardProblem
from cula_kernels.kda.decode import KdaTokenRule
from cula_kernels.kda.gate import gate_kind
from cula_kernels.kda.prefill import KdaChunkRule
from cula_kernels.runtime.arguments import NUMERIC, Arguments, Expected
from cula_kernels.runtime.autograd import differentiable
from cula_kernels.runtime.chunked import Addresses, ChunkedCall, Gradients, checked_shape, reachable
from cula_kernels.runtime.launch import OutputAndState, card_of, new_output
from cula_kernels.runtime.operators import compilable, operator_of
from cula_kernels.runtime.recurrent import TokenCall, run_decode, run_sequences
from cula_kernels.runtime.speculative import run_verify

_OWN = {
    "g": Expected("..., HV, K"),
    "beta": Expected("..., HV"),
    "A_log": Expected("HV"),
    "dt_bias": Expected("HV * K"),
}

_SPAN_CHUNKS = (64, 32, 16, 8, 4)
_WAVES = 6
"""The blocks that each multiprocessor should get, so that the last wave of them is a small share."""


def plan_chunk_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool = False,
) -> ChunkedCall[KdaChunkRule]:
    """Run Kimi Delta Attention over whole sequences, with the arguments of fla's `chunk_kda`.

    q and k are `[B, T, H, K]`, v is `[B, T, HV, V]`, g is `[B, T, HV, K]` and beta is `[B, T, HV]`. Returns the
    output, and the final state in fp32 if `output_final_state`. Anything wrong with the arguments raises
    `ArgumentError` before a launch.
    """
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    inputs, v_first = {"q": q, "k": k, "v": v, "g": g, "beta": beta}, state_v_first or transpose_state_layout
    optional = {"A_log": A_log, "dt_bias": dt_bias, "initial_state": initial_state, "cu_seqlens": cu_seqlens}
    arguments = Arguments("chunk_kda", inputs, optional, {"scale": scale, "lower_bound": lower_bound}, _OWN)
    if return_intermediate_states or cp_context is not None:
        arguments.refuse("return_intermediate_states and cp_context have no kernel here; use fla's chunk_kda")
    ceiling = _beta_ceiling(arguments, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    if use_gate_in_kernel and (safe_gate if lower_bound is None else not lower_bound < 0):
        arguments.refuse(
            f"lower_bound is {lower_bound}, but the bounded gate and safe_gate need a negative one"
        )
    shape = checked_shape(arguments, v_first)
    return ChunkedCall(
        KdaChunkRule(
            shape, gate_kind(use_gate_in_kernel, lower_bound), NUMERIC[g.dtype], NUMERIC[beta.dtype]
        ),
        inputs,
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_v_first=v_first,
        cu_seqlens=cu_seqlens,
        scale=scale,
        constant=lower_bound or 0.0,
        parameters={"rates": A_log, "dt_bias": dt_bias},
        settings={"l2norm": int(bool(use_qk_l2norm_in_kernel)), "beta_ceiling": ceiling},
    )


def _gradients(call: ChunkedCall[KdaChunkRule], do: torch.Tensor, d_final: torch.Tensor | None) -> Gradients:
    """The gradients of the arguments, from those of the results. `kda.backward` has the mathematics."""
    q, v, g = (call.inputs[name] for name in "qvg")
    (batch, length, heads, values), keys = v.shape, q.shape[3]
    dq, dk, dv, dg = q.new_empty(g.shape), q.new_empty(g.shape), new_output(v), new_output(g)
    dbeta = v.new_zeros(v.shape[:3], dtype=torch.float32)
    d_initial = None if call.initial_state is None else call.new_states()

    def intervals(chunks: int) -> int:
        return count_intervals(call.sequences, length, chunks, packed=call.cu_seqlens is not None)

    def checkpoints(chunks: int) -> torch.Tensor:
        return v.new_empty((intervals(chunks), heads, keys, values), dtype=torch.bfloat16)

    span = _span_chunks(batch * length * heads, card_of(v).processors)
    gate_sums = v.new_zeros((intervals(span), heads, 2, keys), dtype=torch.float32)

    def launch() -> None:
        addresses = Addresses()
        problem = call.problem(addresses, new_output(v), None, side_by_side=2)
        factors = v.new_empty((batch, length, heads, 4), dtype=torch.float32)
        tokens = {
            "do": reachable(do),
            "dq": dq,
            "dk": dk,
            "dv": dv,
            "dg": dg,
            "dbeta": dbeta,
            "factors": factors,
        }
        backward = BackwardProblem(
            problem,
            **{name: addresses.tokens(each) for name, each in tokens.items()},
            d_final=addresses.states(d_final, call.state_v_first),
            d_initial=addresses.states(d_initial, call.state_v_first),
            workspace=addresses.of(call.new_summaries(problem.segments)),
            states=addresses.of(checkpoints(STATE_CHUNKS)),
            d_states=addresses.of(checkpoints(span)),
            span_chunks=span,
            spans=intervals(span),
            gate_sums=addresses.of(gate_sums),
        )
        for kernel in (SweepKernel, GradientKernel):
            call.launch(kernel, backward, dv)

    if call.sequences:
        launch()
    else:
        dq, dk, dv, dg = (each.zero_() for each in (dq, dk, dv, dg))
    if heads != q.shape[2]:
        dq, dk = (each.unflatten(2, (q.shape[2], -1)).sum(3) for each in (dq, dk))
    by_channel = gate_sums.sum(0)
    gate = {"dt_bias": by_channel[:, 0].flatten(), "A_log": by_channel[:, 1].sum(1)}
    return {"q": dq, "k": dk, "v": dv, "g": dg, "beta": dbeta, "initial_state": d_initial, **gate}


def _span_chunks(tokens: int, processors: int) -> int:
    """The longest span that leaves enough of them, given the tokens of all heads."""
    return next(
        (each for each in _SPAN_CHUNKS if tokens >= each * CHUNK * _WAVES * processors), _SPAN_CHUNKS[-1]
    )


def _differentiated(arguments: dict[str, Any]) -> list[str]:
    gate = ["A_log", "dt_bias"] if arguments["use_gate_in_kernel"] else []
    return ["q", "k", "v", "g", "beta", "initial_state", *gate]


chunk_kda = differentiable("chunk_kda", plan_chunk_kda, _gradients, _differentiated)


@compilable("out", "final_state")
def fused_recurrent_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
    safe_gate: bool = False,
    cu_seqlens_cpu: torch.Tensor | None = None,
) -> OutputAndState:
    """Run Kimi Delta Attention token by token in fp32, with the arguments of fla's function.

    q and k are `[B, T, H, K]`, v is `[B, T, HV, V]`, g is `[B, T, HV, K]`, and beta is `[B, T, HV]` or
    `[B, T, HV, V]`. Returns the output, and the final state in fp32 if `output_final_state`; as in fla, neither
    carries a gradient. Anything wrong with the arguments raises `ArgumentError` before a launch.
    """
    call = _token_call(
        "fused_recurrent_kda",
        {"q": q, "k": k, "v": v, "g": g, "beta": beta},
        {"initial_state": initial_state, "cu_seqlens": cu_seqlens},
        A_log=A_log,
        dt_bias=dt_bias,
        scale=scale,
        lower_bound=lower_bound,
        l2norm=use_qk_l2norm_in_kernel,
        gate=use_gate_in_kernel,
        beta_sigmoid=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        own=_OWN | {"beta": Expected("..., HV, V")} if getattr(beta, "ndim", None) == 4 else _OWN,
    )
    v_first = state_v_first or transpose_state_layout
    call.arguments.check_sequences(v_first)
    return run_sequences(call, output_final_state=output_final_state, v_first=v_first)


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
        q: `[N, 1, H, K]`, bf16 or fp16. K is 64 or 128.
        k: Like `q`.
        v: `[N, 1, HV, V]` in the dtype of `q`. V is 64 or 128, and H divides HV.
        g: `[N, 1, HV, K]`: the log-decay, or the gate's input with `use_gate_in_kernel`.
        beta: `[N, 1, HV]`: beta, or its logit with `use_beta_sigmoid_in_kernel`.
        state: The pool, `[slots, HV, V, K]` in fp32.
        indices: `[N]`, int32 or int64: each sequence's slot, none twice. One that is negative or
            past the pool is padding: its output is zero and no state is touched.
        A_log: `[HV]`; zero if absent. Read only with `use_gate_in_kernel`.
        dt_bias: `[HV * K]`; zero if absent. Read only with `use_gate_in_kernel`.
        scale: Multiplies the output; `K ** -0.5` if absent.
        lower_bound: With `use_gate_in_kernel`, picks the bounded gate over the softplus one.
        use_qk_l2norm_in_kernel: Normalise `q` and `k`.
        use_gate_in_kernel: Compute the log-decay from `g`, `A_log` and `dt_bias`.
        use_beta_sigmoid_in_kernel: Take the sigmoid of `beta`.
        out: Where to write the output; a new tensor if absent.

    Returns:
        The output, `[N, 1, HV, V]` in the dtype of `q`.

    Raises:
        ArgumentError: For a wrong type, dtype, shape or device. Nothing has been launched.
    """
    if is_dynamo_compiling():
        return _decode_operator(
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
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, lower_bound is None)
    return run_decode(
        _decode_call, flags, q, k, v, g, beta, state, indices, A_log, dt_bias, out, scale, lower_bound
    )


_decode_operator = operator_of(kda_decode, "out", updates_state=True)


def _decode_call(flags: tuple[bool, ...], *values: Any) -> TokenCall:
    *tensors, A_log, dt_bias, out, scale, lower_bound = values
    return _token_call(
        "kda_decode",
        dict(zip(("q", "k", "v", "g", "beta", "state", "indices"), tensors, strict=True)),
        {"out": out},
        A_log=A_log,
        dt_bias=dt_bias,
        scale=scale,
        lower_bound=lower_bound,
        l2norm=flags[0],
        gate=flags[1],
        beta_sigmoid=flags[2],
    )


@compilable("out", "drafts")
def kda_verify(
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
    drafts: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs that `kda_decode` would give for T draft tokens of each sequence, with the pool left alone.

    The arguments are those of `kda_decode`, with tokens `[N, T, ...]` and T from 1 to 8. Returns the output, and
    the fp32 `drafts`, `[N, T, HV, V + 2 K]`, from which `commit_drafts` advances the states.
    """
    call = _token_call(
        "kda_verify",
        {"q": q, "k": k, "v": v, "g": g, "beta": beta, "state": state, "indices": indices},
        {"out": out, "drafts": drafts},
        A_log=A_log,
        dt_bias=dt_bias,
        scale=scale,
        lower_bound=lower_bound,
        l2norm=use_qk_l2norm_in_kernel,
        gate=use_gate_in_kernel,
        beta_sigmoid=use_beta_sigmoid_in_kernel,
    )
    return run_verify(call)


def _token_call(
    function: str,
    required: dict[str, torch.Tensor],
    optional: dict[str, torch.Tensor | None],
    *,
    A_log: torch.Tensor | None,
    dt_bias: torch.Tensor | None,
    scale: float | None,
    lower_bound: float | None,
    l2norm: bool,
    gate: bool,
    beta_sigmoid: bool,
    allow_neg_eigval: bool = False,
    own: Mapping[str, Expected] = _OWN,
) -> TokenCall:
    if not gate:
        A_log = dt_bias = lower_bound = None
    optional = {"A_log": A_log, "dt_bias": dt_bias, **optional}
    arguments = Arguments(function, required, optional, {"scale": scale, "lower_bound": lower_bound}, own)
    ceiling = _beta_ceiling(arguments, beta_sigmoid, allow_neg_eigval)
    return TokenCall(
        arguments,
        KdaTokenRule(gate_kind(gate, lower_bound), bool(l2norm), ceiling),
        scale,
        A_log,
        lower_bound or 0.0,
    )


def _beta_ceiling(arguments: Arguments, beta_sigmoid: bool, allow_neg_eigval: bool) -> int:
    if allow_neg_eigval and not beta_sigmoid:
        arguments.refuse("allow_neg_eigval doubles the sigmoid of beta; set use_beta_sigmoid_in_kernel too")
    return (2 if allow_neg_eigval else 1) if beta_sigmoid else 0
