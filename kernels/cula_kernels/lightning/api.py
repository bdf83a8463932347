"""Lightning's torch functions. Each hands its arguments to an entry; the file's end says what prepares each."""

from dataclasses import replace
from numbers import Real
from typing import Any, Final, cast

import torch

from cula_kernels.chunked.problem import Shape
from cula_kernels.layer.excess import TERM_CHANNELS
from cula_kernels.lightning.decode import LightningTokenRule
from cula_kernels.lightning.gate import layer_slope
from cula_kernels.lightning.prefill import LightningChunkRule
from cula_kernels.runtime.arguments import FLOATS, SINGLE, Arguments, Expected
from cula_kernels.runtime.backward import Differentiate
from cula_kernels.runtime.chunked import ChunkedCall, ForwardCall, shape_of
from cula_kernels.runtime.chunked_entry import ChunkedEntry
from cula_kernels.runtime.decode import DECODE, DecodeCall
from cula_kernels.runtime.entry import Entry
from cula_kernels.runtime.launch import OutputAndState, Tensors
from cula_kernels.runtime.layer import check_with_layer
from cula_kernels.runtime.prefill import PREFILL, PrefillCall, check_prefill
from cula_kernels.runtime.sequences import SEQUENCES, SequenceCall
from cula_kernels.runtime.speculative import VerifyCall, VerifyEntry
from cula_kernels.runtime.verify_states import VERIFY_STATES, VerifyStatesCall

_TENSORS: Final = {
    "g_gamma": Expected("HV", SINGLE, any_shape=True, role="rates"),
    "excess": Expected("..., H, terms", SINGLE, role="beta"),
}
_POOL_TENSORS: Final = _TENSORS | {"q": Expected("..., H, K", FLOATS)}


def chunk_lightning_attn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    layer_idx: int,
    num_layers: int,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    *,
    chunk_size: int | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    state_v_first: bool = False,
    g_gamma: torch.Tensor | None = None,
    batch_invariant: bool = False,
    cp_context: Any = None,
    conv_weight: torch.Tensor | None = None,
    conv_bias: torch.Tensor | None = None,
    output_gate: torch.Tensor | None = None,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float = 1e-5,
    gate_activation: str = "sigmoid",
) -> OutputAndState:
    """Run Lightning Attention over whole sequences, with the arguments of fla's function. It is differentiable.

    q and k are `[B, T, H, K]`, and v is `[B, T, H, V]`. Head h decays by `exp(-8 h / H * (1 - layer_idx /
    num_layers))` a token, unless `g_gamma`, fp32 `[H]`, gives each head's log-decay. That gets no gradient. The other
    arguments, the results and the errors are those of `chunk_kda`.
    """
    return _CHUNKS.call(
        q, k, v, layer_idx, num_layers, scale, initial_state, output_final_state, cu_seqlens, chunk_size,
        cu_seqlens_cpu, state_v_first, g_gamma, batch_invariant, cp_context, conv_weight, conv_bias,
        output_gate, norm_weight, norm_eps, gate_activation,
    )  # fmt: skip


def fused_recurrent_lightning_attn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    layer_idx: int,
    num_layers: int,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    *,
    state_v_first: bool = False,
    g_gamma: torch.Tensor | None = None,
) -> OutputAndState:
    """Run Lightning Attention token by token in fp32, forward only, with the arguments of fla's function.

    The tensors, the decay and the results are those of `chunk_lightning_attn`. With `reverse`, each sequence
    runs from its last token to its first.
    """
    return _SEQUENCES.call(
        q, k, v, layer_idx, num_layers, scale, initial_state, output_final_state, reverse, cu_seqlens, out,
        state_v_first, g_gamma,
    )  # fmt: skip


def lightning_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g_gamma: torch.Tensor,
    state: torch.Tensor,
    indices: torch.Tensor,
    cu_seqlens: torch.Tensor,
    *,
    has_state: torch.Tensor | None = None,
    checkpoint_offsets: torch.Tensor | None = None,
    checkpoint_indices: torch.Tensor | None = None,
    scale: float | None = None,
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
    """Run packed sequences of any lengths through Lightning Attention, updating their states in place.

    `g_gamma` is each value head's log-decay, `[HV]` in fp32. q, k and v may be fp32: they and the output then pass
    through copies in bf16. The other arguments, the result and the errors are those of `kda_prefill`.
    """
    return _PREFILL.call(
        q, k, v, g_gamma, state, indices, cu_seqlens, has_state, checkpoint_offsets, checkpoint_indices,
        scale, null_slot, batch_invariant, out, journal, checkpoint_states, conv_state, conv_weight,
        conv_bias, output_gate, norm_weight, norm_eps, gate_activation,
    )  # fmt: skip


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
    """Advance N sequences by one Lightning Attention token each, updating their states in place.

    `g_gamma` is each value head's log-decay, HV numbers in fp32. q, k and v may be fp32. The other arguments, the
    result and the errors are those of `kda_decode`.
    """
    return _DECODE.call(
        q, k, v, g_gamma, state, indices, scale, out, null_slot, conv_state, conv_weight, conv_bias,
        output_gate, norm_weight, norm_eps, gate_activation, journal, has_journal, flush,
    )  # fmt: skip


def lightning_verify(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g_gamma: torch.Tensor,
    state: torch.Tensor,
    indices: torch.Tensor,
    *,
    scale: float | None = None,
    out: torch.Tensor | None = None,
    drafts: torch.Tensor | None = None,
    null_slot: int | None = None,
    cu_seqlens: torch.Tensor | None = None,
    max_drafts: int | None = None,
    parents: torch.Tensor | None = None,
    journal: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`kda_verify` for Lightning Attention, with the `g_gamma` and the dtypes of `lightning_decode`."""
    return _VERIFY.call(
        q, k, v, g_gamma, state, indices, scale, out, drafts, null_slot, cu_seqlens, max_drafts, parents, journal,
    )  # fmt: skip


def lightning_verify_states(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g_gamma: torch.Tensor,
    state: torch.Tensor,
    indices: torch.Tensor,
    *,
    scale: float | None = None,
    out: torch.Tensor | None = None,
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
    """`kda_verify_states` for Lightning Attention, with the `g_gamma` and the dtypes of `lightning_decode`."""
    return _VERIFY_STATES.call(
        q, k, v, g_gamma, state, indices, scale, out, null_slot, cu_seqlens, parents, accepted, token_states,
        token_indices, output_gate, norm_weight, norm_eps, gate_activation,
    )  # fmt: skip


def _prepare_chunks(arguments: Arguments) -> ChunkedCall[LightningChunkRule]:
    slope = _take_layer(arguments)
    arguments.measure_sequences()
    v_first = arguments.orient_states()
    arguments.sizes["terms"] = arguments.sizes["K"] // TERM_CHANNELS
    check_with_layer(arguments)
    return ChunkedCall.of(arguments, _chunk_rule(arguments), slope, {}, v_first)


def _chunk_rule(arguments: Arguments) -> LightningChunkRule:
    return LightningChunkRule(shape_of(arguments), bool(arguments.tensors.keys() & {"conv_weight", "beta"}))


def _prepare_sequences(arguments: Arguments) -> SequenceCall:
    return SequenceCall(arguments, LightningTokenRule(), _take_layer(arguments))


def _prepare_prefill(arguments: Arguments) -> PrefillCall:
    arguments.take(_POOL_TENSORS)
    check_prefill(arguments)
    return PrefillCall(arguments, ChunkedCall.of(arguments, _chunk_rule(arguments), 0.0, {}, v_first=True))


def _prepare_decode(arguments: Arguments) -> DecodeCall:
    arguments.take(_POOL_TENSORS)
    return DecodeCall(arguments, LightningTokenRule())


def _prepare_verify(arguments: Arguments) -> VerifyCall:
    arguments.take(_POOL_TENSORS)
    return VerifyCall(arguments, LightningTokenRule())


def _prepare_verify_states(arguments: Arguments) -> VerifyStatesCall:
    arguments.take(_POOL_TENSORS)
    return VerifyStatesCall(arguments, LightningTokenRule())


def _take_layer(arguments: Arguments) -> float:
    """Take the tensors of a call that names its layer. Returns the slope, which is 0 where `g_gamma` is given."""
    arguments.take(_TENSORS)
    layer, layers = arguments.given["layer_idx"], arguments.given["num_layers"]
    if not (isinstance(layer, Real) and isinstance(layers, Real) and 0 <= float(layer) <= float(layers) > 0):
        arguments.refuse(f"layer {layer!r} of {layers!r} has no decay; pass 0 <= layer_idx <= num_layers")
    arguments.measure_tokens("B, T")
    heads, value_heads = arguments.sizes["H"], arguments.sizes["HV"]
    if heads != value_heads:
        arguments.refuse(f"q has {heads} heads and v has {value_heads}; give them the same number")
    return 0.0 if "rates" in arguments.tensors else layer_slope(cast(int, layer), cast(int, layers), heads)


class _Gradients:
    """dq is `scale * S^T do`, dk is `dS^T v` and dv is `dS k`. Each is the forward with its tensors in other roles."""

    _ROLES: Final = (
        {"q": "do", "k": "v", "v": "k", "initial_state": "initial_state"},
        {"q": "v", "k": "do", "v": "q", "initial_state": "d_final"},
        {"q": "k", "k": "q", "v": "do", "initial_state": "d_final", "beta": "beta"},
    )

    def __init__(self, call: ChunkedCall[LightningChunkRule]) -> None:
        shape, back = call.rule.shape, {"reverse": 1}
        rule = LightningChunkRule(Shape(shape.value_size, shape.key_size, shape.dtype))
        transposed = replace(call, rule=rule, v_first=not call.v_first, output_final_state=False)
        self._dq, self._dk = transposed, replace(transposed, settings=back)
        self._dv = [
            replace(call, settings=back, output_final_state=has_initial) for has_initial in (False, True)
        ]

    def fill(self, tensors: Tensors) -> Differentiate:
        calls = self._dq, self._dk, self._dv["initial_state" in tensors]
        runs = [
            ForwardCall(call, each).fill(each)
            for call, each in zip(calls, self._recast(tensors), strict=True)
        ]

        def differentiate(tensors: Tensors) -> Tensors:
            pairs = zip(runs, self._recast(tensors), strict=True)
            (dq, _), (dk, _), (dv, d_initial) = (run(tuple(each.values())) for run, each in pairs)
            return {"q": dq, "k": dk, "v": dv} | ({} if d_initial is None else {"initial_state": d_initial})

        return differentiate

    def _recast(self, tensors: Tensors) -> list[Tensors]:
        shared = {role: tensors[role] for role in ("rates", "cu_seqlens") if role in tensors}
        return [
            shared | {new: tensors[old] for new, old in roles.items() if old in tensors}
            for roles in self._ROLES
        ]


def _backflow(call: ChunkedCall[Any], tensors: Tensors) -> tuple[ChunkedCall[Any], Tensors]:
    return call, tensors | {"q": tensors["k"], "k": tensors["q"], "v": tensors["do"]}


_DIFFERENTIATED: Final = ("q", "k", "v", "initial_state")
_CHUNKS: Final = ChunkedEntry(
    chunk_lightning_attn,
    _prepare_chunks,
    _Gradients,
    _backflow,
    _DIFFERENTIATED,
    constants=("g_gamma",),
    takes_excess=True,
)
_SEQUENCES: Final = Entry(
    fused_recurrent_lightning_attn,
    SEQUENCES._replace(constants=(*_DIFFERENTIATED, "g_gamma", "out")),
    _prepare_sequences,
)
_PREFILL: Final = Entry(lightning_prefill, PREFILL, _prepare_prefill)
_DECODE: Final = Entry(lightning_decode, DECODE, _prepare_decode)
_VERIFY: Final = VerifyEntry(lightning_verify, _prepare_verify)
_VERIFY_STATES: Final = Entry(lightning_verify_states, VERIFY_STATES, _prepare_verify_states)
