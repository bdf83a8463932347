"""KDA's torch functions. Each hands its arguments to an entry, and the end of the file says what prepares each."""

from dataclasses import dataclass
from typing import Any, Final

import torch

from cula_kernels.chunked.problem import CHUNK
from cula_kernels.kda.backward.kernel import GradientKernel, ReverseKernel, SavingKernel, SweepKernel
from cula_kernels.kda.backward.memory import STATE_CHUNKS
from cula_kernels.kda.delta_api import DELTA_DIFFERENTIATED, KDA
from cula_kernels.kda.prefill import KdaChunkRule
from cula_kernels.runtime.backward import BothWaysLaunches, Buffer, Differentiate, Spans, spans_of
from cula_kernels.runtime.chunked import Batch, ChunkedCall
from cula_kernels.runtime.chunked_entry import ChunkedEntry, ChunkedResults
from cula_kernels.runtime.decode import DECODE
from cula_kernels.runtime.entry import Entry
from cula_kernels.runtime.launch import OutputAndState, Tensors
from cula_kernels.runtime.parallel import backflow_of
from cula_kernels.runtime.prefill import PREFILL
from cula_kernels.runtime.sequences import SEQUENCES
from cula_kernels.runtime.speculative import VerifyEntry
from cula_kernels.runtime.terms import GateSumming
from cula_kernels.runtime.verify_states import VERIFY_STATES

_SPAN_CHUNKS: Final = (64, 32, 16, 8, 4)
_INVARIANT_SPAN: Final = 16
"""A span starts from a rounded gradient, so with `batch_invariant` its length may not follow the batch."""
_SPAN_COST: Final = 1.5
"""Of starting a span, in chunks."""
_WAVES: Final = 6
"""The blocks that each multiprocessor should get, so that the last wave of them is a small share."""


def chunk_kda(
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
    batch_invariant: bool = False,
    conv_weight: torch.Tensor | None = None,
    conv_bias: torch.Tensor | None = None,
    output_gate: torch.Tensor | None = None,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float = 1e-5,
    gate_activation: str = "sigmoid",
) -> ChunkedResults:
    """Run Kimi Delta Attention over whole sequences, with the arguments of fla's `chunk_kda`. It is differentiable.

    The arguments of the gate, the convolution and the norm mean what they do in `kda_decode`. Each sequence's
    convolution starts from zeros. `max_num_seqs` is accepted, and not needed.

    Args:
        q: `[B, T, H, K]`, bf16 or fp16. K is 64, 96 or 128.
        k: Like `q`.
        v: `[B, T, HV, V]` in the dtype of `q`. V is 64, 128, 192 or 256, and H divides HV.
        g: `[B, T, HV, K]`: the log-decay, or the gate's input with `use_gate_in_kernel`.
        beta: `[B, T, HV]`: beta, or its logit with `use_beta_sigmoid_in_kernel`.
        scale: Multiplies the output; `K ** -0.5` if absent.
        initial_state: fp32 `[N, HV, K, V]`; zeros if absent.
        output_final_state: Return each sequence's last state.
        safe_gate: Insist on the bounded gate, and so on a `lower_bound`.
        disable_recompute: Save the forward's states for the backward pass, which then takes less time.
        return_intermediate_states: Also return the state before each run of `chunk_size` tokens, as
            `[B, runs, HV, K, V]`. There is then no backward pass.
        state_v_first: All states are `[..., V, K]`. `transpose_state_layout` is fla's older name for it.
        cu_seqlens: `[N + 1]`: the bounds of sequences that are packed into a batch of one.
        cu_seqlens_cpu: A copy of those, which saves `return_intermediate_states` a wait for the GPU.
        cp_context: Shares the tokens out among ranks. `build_cp_context` makes it.
        use_graph: Give packed intermediate states a fixed shape, of `ceil(T / chunk_size) + N - 1` runs. Those that
            no sequence has are zeros.
        chunk_size: A multiple of 16. Only `return_intermediate_states` reads it.
        batch_invariant: Make each sequence's bits independent of the rest of the batch.

    Returns:
        The output, like `v`; the fp32 final states, or None; and the intermediate states if they were asked for.

    Raises:
        ArgumentError: For a wrong type, dtype, shape or device. Nothing has been launched.
    """
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    return _CHUNKS.call(
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, safe_gate, lower_bound,
        disable_recompute, return_intermediate_states, state_v_first, cu_seqlens, cu_seqlens_cpu, cp_context,
        use_graph, max_num_seqs, A_log, dt_bias, chunk_size, transpose_state_layout, batch_invariant,
        conv_weight, conv_bias, output_gate, norm_weight, norm_eps, gate_activation,
    )  # fmt: skip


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
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    return _SEQUENCES.call(
        q, k, v, g, beta, A_log, dt_bias, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, lower_bound, state_v_first,
        cu_seqlens, transpose_state_layout, safe_gate, cu_seqlens_cpu,
    )  # fmt: skip


def kda_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
    indices: torch.Tensor,
    cu_seqlens: torch.Tensor,
    *,
    has_state: torch.Tensor | None = None,
    checkpoint_offsets: torch.Tensor | None = None,
    checkpoint_indices: torch.Tensor | None = None,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    scale: float | None = None,
    lower_bound: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    null_slot: int | None = None,
    batch_invariant: bool = False,
    out: torch.Tensor | None = None,
    journal: torch.Tensor | None = None,
    checkpoint_states: torch.Tensor | None = None,
    conv_state: torch.Tensor | None = None,
    conv_weight: torch.Tensor | None = None,
    conv_bias: torch.Tensor | None = None,
    output_gate: torch.Tensor | None = None,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float = 1e-5,
    gate_activation: str = "sigmoid",
) -> torch.Tensor:
    """Run packed sequences of any lengths through KDA, updating their states in place. Returns the output.

    The tokens are `[1, T, ...]`. The arguments that are not named below are those of `kda_decode`. An empty sequence
    touches no state, and a padded row gives zeros.

    Args:
        cu_seqlens: `[N + 1]`: the bounds of the sequences.
        has_state: bool `[N]`. False starts a sequence from zeros, whatever its slot holds.
        checkpoint_offsets: `[N, C]`. The state after that many of the sequence's tokens is also kept. An offset that
            lies outside the sequence keeps nothing.
        checkpoint_indices: `[N, C]`: the slots for those states. A padding index keeps nothing.
        checkpoint_states: `[rows, HV, V, K]`. The checkpoints go here instead, and `null_slot` is a row like any other.
        conv_state: If absent, each sequence's convolution starts from zeros. It gets those checkpoints that go
            to the pool.
        batch_invariant: Make each sequence's bits independent of the rest of the batch.
    """
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    return _PREFILL.call(
        q, k, v, g, beta, state, indices, cu_seqlens, has_state, checkpoint_offsets, checkpoint_indices,
        A_log, dt_bias, scale, lower_bound, use_qk_l2norm_in_kernel, use_gate_in_kernel,
        use_beta_sigmoid_in_kernel, allow_neg_eigval, null_slot, batch_invariant, out, journal,
        checkpoint_states, conv_state, conv_weight, conv_bias, output_gate, norm_weight, norm_eps,
        gate_activation,
    )  # fmt: skip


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
    allow_neg_eigval: bool = False,
    null_slot: int | None = None,
    conv_state: torch.Tensor | None = None,
    conv_weight: torch.Tensor | None = None,
    conv_bias: torch.Tensor | None = None,
    output_gate: torch.Tensor | None = None,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float = 1e-5,
    gate_activation: str = "sigmoid",
    journal: torch.Tensor | None = None,
    has_journal: torch.Tensor | None = None,
    flush: torch.Tensor | None = None,
) -> torch.Tensor:
    """Advance N sequences by one KDA token each, updating their states in place.

    Args:
        q: `[N, 1, H, K]`, bf16 or fp16. K is 64, 96 or 128. All tokens may be `[1, N, ...]` instead.
        k: Like `q`.
        v: `[N, 1, HV, V]` in the dtype of `q`. V is 64, 128, 192 or 256, and H divides HV.
        g: `[N, 1, HV, K]`: the log-decay, or the gate's input with `use_gate_in_kernel`.
        beta: `[N, 1, HV]`: beta, or its logit with `use_beta_sigmoid_in_kernel`.
        state: The pool, `[slots, HV, V, K]` in fp32, bf16 or fp16. If stored `[slots, HV, K, V]`, pass its `.mT`.
        indices: `[N]`, int32 or int64: each sequence's slot, none twice. One that is negative or
            past the pool is padding: its output is zero and no state is touched.
        A_log: HV numbers; zero if absent. Read only with `use_gate_in_kernel`.
        dt_bias: HV * K numbers; zero if absent. Read only with `use_gate_in_kernel`.
        scale: Multiplies the output; `K ** -0.5` if absent.
        lower_bound: With `use_gate_in_kernel`, picks the bounded gate over the softplus one.
        use_qk_l2norm_in_kernel: Normalise `q` and `k`.
        use_gate_in_kernel: Compute the log-decay from `g`, `A_log` and `dt_bias`.
        use_beta_sigmoid_in_kernel: Take the sigmoid of `beta`.
        out: Where to write the output; a new tensor if absent.
        allow_neg_eigval: Double the sigmoid of `beta`.
        null_slot: One more index that means padding.
        conv_state: `[slots, C, W - 1]` or `[slots, C, W]`: each channel's latest inputs, oldest first, updated in
            place. With it q, k and v first pass a causal convolution and SiLU. C counts their channels, in that order.
        conv_weight: `[C, W]`, with W from 2 to 8.
        conv_bias: `[C]`; zero if absent.
        output_gate: Shaped like `v`. With it or with `norm_weight`, each head's output passes a gated RMSNorm.
        norm_weight: `[V]` or `[HV * V]`; one if absent.
        norm_eps: Added to the mean square.
        gate_activation: Of `output_gate`: "sigmoid", or "silu", also called "swish".
        journal: What `new_journal` made for the pool. Most steps then write it, and only read the state.
        has_journal: `[N]`, bool or integer. Where it is 0 the pool alone holds the state, whatever the journal says.
        flush: `[N]`, likewise. Where it is not 0 the step leaves the state in the pool, and the journal empty.

    Returns:
        The output, in the shape and dtype of `v`.

    Raises:
        ArgumentError: For a wrong type, dtype, shape or device. Nothing has been launched.
    """
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    return _DECODE.call(
        q, k, v, g, beta, state, indices, A_log, dt_bias, scale, lower_bound, use_qk_l2norm_in_kernel,
        use_gate_in_kernel, use_beta_sigmoid_in_kernel, out, allow_neg_eigval, null_slot, conv_state,
        conv_weight, conv_bias, output_gate, norm_weight, norm_eps, gate_activation, journal, has_journal,
        flush,
    )  # fmt: skip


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
    allow_neg_eigval: bool = False,
    null_slot: int | None = None,
    cu_seqlens: torch.Tensor | None = None,
    max_drafts: int | None = None,
    parents: torch.Tensor | None = None,
    journal: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs that `kda_decode` would give for T draft tokens of each sequence, with the pool left alone.

    The arguments that it shares with `kda_decode` mean the same, with tokens `[N, T, ...]` and T from 1 to 16.

    Args:
        drafts: Where to write the second result; a new tensor if absent.
        cu_seqlens: `[N + 1]`. With it the tokens are packed as `[1, tokens, ...]`, and a sequence has up to T.
        max_drafts: T for packed tokens. By default it is that of `drafts` or of `parents`, or else 16.
        parents: `[N, T]`: for each token the earlier one that it follows. Any other number makes it follow the state.
        journal: The pool's. The drafts then wait in it, so no slot may come twice, and `drafts` is not written.

    Returns:
        The output, and the fp32 `drafts`, `[N, T, HV, V + 2 K]`, from which `commit_drafts` advances the states.
        With a journal a new `drafts` is hollow: its last axis is 0.
    """
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    return _VERIFY.call(
        q, k, v, g, beta, state, indices, A_log, dt_bias, scale, lower_bound, use_qk_l2norm_in_kernel,
        use_gate_in_kernel, use_beta_sigmoid_in_kernel, out, drafts, allow_neg_eigval, null_slot, cu_seqlens,
        max_drafts, parents, journal,
    )  # fmt: skip


def kda_verify_states(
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
    allow_neg_eigval: bool = False,
    null_slot: int | None = None,
    cu_seqlens: torch.Tensor | None = None,
    parents: torch.Tensor | None = None,
    accepted: torch.Tensor | None = None,
    token_states: torch.Tensor | None = None,
    token_indices: torch.Tensor | None = None,
    output_gate: torch.Tensor | None = None,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float = 1e-5,
    gate_activation: str = "sigmoid",
) -> torch.Tensor:
    """The outputs of `kda_verify`, with the state after each token stored, for an engine that cannot commit.

    By default those states go into the pool. `indices` is then `[N, T]`, and has a slot for each token. The
    norm's arguments are those of `kda_decode`.

    Args:
        accepted: `[N]`: how many tokens the step before accepted, from 1 to T; 1 if absent. A sequence starts from the
            slot of the last of them.
        token_states: `[rows, T, HV, V, K]`. The states go here instead, and `indices` is `[N]`.
        token_indices: `[N]`: each sequence's row of `token_states`. A sequence with none is padding.
        parents: As in `kda_verify`. It needs `token_states`.
    """
    if not use_gate_in_kernel:
        A_log = dt_bias = lower_bound = None
    return _VERIFY_STATES.call(
        q, k, v, g, beta, state, indices, A_log, dt_bias, scale, lower_bound, use_qk_l2norm_in_kernel,
        use_gate_in_kernel, use_beta_sigmoid_in_kernel, out, allow_neg_eigval, null_slot, cu_seqlens, parents,
        accepted, token_states, token_indices, output_gate, norm_weight, norm_eps, gate_activation,
    )  # fmt: skip


@dataclass(frozen=True)
class _Gradients:
    """`kda.backward` has the mathematics. torch adds up the dq and dk of heads that share them."""

    call: ChunkedCall[KdaChunkRule]

    def fill(self, tensors: Tensors) -> Differentiate:
        q, v, g, spans = tensors["q"], tensors["v"], tensors["g"], self._spans(Batch.of(tensors))
        results = {
            "dq": Buffer(g.shape, q.dtype),
            "dk": Buffer(g.shape, q.dtype),
            "dv": Buffer(v.shape, v.dtype),
            "dg": Buffer(g.shape, g.dtype),
            "dbeta": Buffer(v.shape[:3], tensors["beta"].dtype, is_zeroed="cu_seqlens" in tensors),
        }
        if summing := GateSumming.of(self.call):
            results["gate_sums"] = Buffer((g.shape[2], 2, spans.blocks, g.shape[3]), torch.float32)
        sweep = ReverseKernel if "saved" in tensors else SweepKernel
        launches = BothWaysLaunches(self.call, (sweep, GradientKernel), tensors, results, spans)
        key_heads, is_grouped = q.shape[2], q.shape[2] != v.shape[2]

        def differentiate(tensors: Tensors) -> Tensors:
            found = launches.launch(tensors)
            if is_grouped:
                found |= {role: found[role].unflatten(2, (key_heads, -1)).sum(3) for role in "qk"}
            if summing:
                by_input, by_rate = found.pop("gate_sums").unbind(1)
                found |= summing.gradients(by_input.transpose(0, 1), by_rate.flatten(1).T[:, None])
            return found

        return differentiate

    def _spans(self, batch: Batch) -> Spans:
        """The length with which the card ends soonest. Long spans start less often, and short ones end together."""
        (rows, length, heads, sequences, _), processors = batch, max(self.call.card.processors, 1)

        def time(span: int) -> float:
            spans = rows * -(-length // (span * CHUNK)) * heads
            waves = -(-spans // processors) if sequences == rows else spans / processors + 1
            return float(waves * (min(span, length / CHUNK) + _SPAN_COST))

        span = _INVARIANT_SPAN if self.call.batch_invariant else min(_SPAN_CHUNKS, key=time)
        blocks = 2 * (rows * length // (span * CHUNK)) + -(-_WAVES * processors // heads)
        return Spans(STATE_CHUNKS, span, min(spans_of(batch, span), blocks))


_CHUNKS: Final = ChunkedEntry(
    chunk_kda, KDA.chunks, _Gradients, backflow_of(SweepKernel), DELTA_DIFFERENTIATED, saving=SavingKernel
)
_SEQUENCES: Final = Entry(fused_recurrent_kda, SEQUENCES, KDA.sequences)
_PREFILL: Final = Entry(kda_prefill, PREFILL, KDA.prefill)
_DECODE: Final = Entry(kda_decode, DECODE, KDA.decode)
_VERIFY: Final = VerifyEntry(kda_verify, KDA.verify)
_VERIFY_STATES: Final = Entry(kda_verify_states, VERIFY_STATES, KDA.verify_states)
