"""Our KDA and Gated DeltaNet kernels as SGLang's backends call them.

They derive from its Triton kernels, since SGLang asks for those classes before it uses a bounded gate or a prefill
graph. A call that ours refuse goes to those.
"""

import re
from collections.abc import Callable, Collection
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from sglang.kernels.ops.attention.linear.fused_gdn_gating import fused_gdn_gating
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.layers.attention.linear.kernels.kda_triton import TritonKDAKernel
from sglang.srt.layers.attention.linear.kernels.kernel_backend import LinearAttnKernelBase

from cula_core.errors import UnsupportedError
from cula_kernels.gdn.api import gdn_verify
from cula_kernels.integrations.serving import GDN, KDA, REFUSALS, DeltaFunctions, raw_gates, split_qkv
from cula_kernels.integrations.sglang import SGLANG
from cula_kernels.integrations.sglang.replay import Replay


def _or_triton(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def either(kernel: "DeltaKernel", *args: Any, **kwargs: Any) -> Any:
        try:
            return method(kernel, *args, **kwargs)
        except REFUSALS as error:
            SGLANG.hand_back(f"some calls of {method.__name__}", re.sub(r"\[[\d, ]*\]", "[...]", str(error)))
            return kernel.on_triton(method.__name__, *args, **kwargs)

    return either


class DeltaKernel(LinearAttnKernelBase):
    """Its methods keep the names of SGLang's parameters, and take the others as `more`."""

    functions: ClassVar[DeltaFunctions]
    kind: ClassVar[str]
    supports_packed_decode = supports_track_state_snapshot = True
    supports_fused_chain_verify = False

    def __init__(self, backend: Any, is_deterministic: bool) -> None:
        super().__init__()
        self.name, self._backend, self._is_deterministic = self.functions.name, backend, is_deterministic
        self.fuses = False
        """Whether we take the convolution too."""
        self.replay: Replay | None = None
        self._convolution: tuple[dict[str, Any], Callable[[], Any]] | None = None
        """One that SGLang has asked for, and that the next prefill owes: our keywords for it, and SGLang's call."""

    def convolve_later(
        self, stock: Any, layer: Any, batch: Any, mixed: Any, histories: Any, *more: Any
    ) -> Any:
        """In place of a backend's `_convolve_prefill`."""
        keywords = _filter(layer, histories) | {"has_state": batch.extend_prefix_lens > 0}
        self._convolution = keywords, partial(stock, layer, batch, mixed, histories, *more)
        return mixed

    def on_triton(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if self._convolution:
            (_, convolve), self._convolution = self._convolution, None
            mixed = each if isinstance(each := convolve(), torch.Tensor) else torch.cat(each, 1)
            args = *split_qkv(mixed[None], kwargs["ssm_states"]), *args[3:]
        return getattr(super(), method)(*args, **kwargs)

    def histories(self, states: Any) -> torch.Tensor:
        """The convolution's states, as `[slots, C, inputs]`."""
        return states.conv[0]

    def gates(self, a: torch.Tensor, b: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """g and beta, as `[1, tokens, HV, ...]`."""
        return a.reshape(v.shape[:3]), b.reshape(v.shape[:3])

    def prefill(self, tokens: tuple[Any, ...], gates: dict[str, Any], more: dict[str, Any]) -> torch.Tensor:
        """SGLang copies `track_state` to the prefix cache. It counts a checkpoint's tokens in chunks."""
        if (kept := more.get("track_state")) is not None:
            gates = gates | {
                "checkpoint_states": kept,
                "checkpoint_offsets": more["track_chunk_idx"][:, None] * self._backend.mamba_chunk_size,
                "checkpoint_indices": torch.arange(len(kept), device=kept.device)[:, None],
            }
        tables = more["ssm_states"], more["cache_indices"], more["query_start_loc"]
        gates = gates | (self._convolution[0] if self._convolution else {})
        o = self.functions.prefill(*tokens, *tables, batch_invariant=self._is_deterministic, **gates)
        self._convolution = None
        return o

    @_or_triton
    def packed_decode(self, mixed_qkv: Any, a: Any, b: Any, **more: Any) -> Any:
        q, k, v = split_qkv(mixed_qkv[None], pool := more["ssm_states"])
        return self.functions.decode(
            q, k, v, *self.gates(a, b, v), pool, more["cache_indices"], scale=more["scale"], **_raw(more)
        )

    def fused_decode(
        self, layer: Any, states: Any, step: Any, mixed_qkv: Any, a: Any, b: Any
    ) -> torch.Tensor:
        """A model that offers the norm's gate learns from `_k3_onorm_consumed` that the norm has been taken."""
        (q, k, v), norm = split_qkv(mixed_qkv[None], states.temporal), {}
        gate, constants = (getattr(layer, name, None) for name in ("_k3_onorm_gate", "_k3_fused_decode_args"))
        if gate is not None and constants is not None:
            norm = {
                "output_gate": gate.reshape(v.shape),
                "norm_weight": constants[-2],
                "norm_eps": constants[-1],
            }
        o = self.functions.decode(
            *(q, k, v, *self.gates(a, b, v), states.temporal, step.mamba_cache_indices),
            **_filter(layer, self.histories(states)) | norm,
            **raw_gates(layer.A_log, layer.dt_bias, layer.lower_bound),
            **self.replay.keywords(layer.layer_id, states, step) if self.replay else {},
        )
        if norm:
            layer._k3_onorm_consumed = True
        return o

    @_or_triton
    def target_verify(self, *, q: Any, k: Any, v: Any, a: Any, b: Any, **more: Any) -> Any:
        count, steps, parents = (
            len(more["query_start_loc"]) - 1,
            more["cache_steps"],
            more["retrieve_parent_token"],
        )
        arguments = q, k, v, *self.gates(a, b, v), more["ssm_states"], more["cache_indices"][:count]
        keywords = _raw(more) | {"cu_seqlens": more["query_start_loc"]}
        rows = more["intermediate_state_indices"][:count]
        if more.get("u_states_buffer") is None:
            kept, tree = (
                more["intermediate_states_buffer"][:, :steps],
                None if parents is None else parents[:count],
            )
            return self.functions.verify_states(
                *arguments, token_states=kept, token_indices=rows, parents=tree, **keywords
            )
        # For a chain of Gated DeltaNet SGLang keeps what our drafts hold, but the decay as a logarithm.
        o, drafts = gdn_verify(*arguments, max_drafts=steps, **keywords)
        u, keys, decays = drafts.split([v.shape[3], k.shape[3], k.shape[3]], 3)
        for name, values in (("u", u), ("k", keys), ("g", decays[..., 0].log())):
            more[f"{name}_states_buffer"][rows, :steps] = values
        return o

    def rehearse(self, phases: Collection[str], states: Any, layer: Any) -> None:
        pool = states.temporal
        mixed = pool.new_zeros(
            1, layer.q_dim + layer.k_dim + layer.v_dim, dtype=self._backend._model_runner.dtype
        )
        (q, k, v), padding = split_qkv(mixed[None], pool), pool.new_full((1,), -1, dtype=torch.int32)
        a, b = mixed.new_zeros(1, layer.dt_bias.numel()), mixed.new_zeros(1, v.shape[2])
        more = {
            "A_log": layer.A_log,
            "dt_bias": layer.dt_bias,
            "lower_bound": layer.lower_bound,
            "ssm_states": pool,
            "cache_indices": padding,
            "query_start_loc": padding.new_zeros(2),
        }
        tokens = q, k, v, *self.gates(a, b, v)
        step = SimpleNamespace(
            mamba_cache_indices=padding, replayssm_write_pos=padding, replayssm_force_flush=None
        )
        try:
            self.check_activation(layer)
            if "prefill" in phases:
                convolution = _filter(layer, self.histories(states)) | {"has_state": padding.bool()}
                self.prefill(tokens, _raw(more) | convolution, more)
            if "decode" in phases:
                self.fused_decode(layer, states, step, mixed, a, b)
            self.fuses = True
        except REFUSALS as error:
            if self.replay:
                raise
            if "prefill" in phases:
                self.prefill(tokens, _raw(more), more)
            if "decode" in phases:
                DeltaKernel.packed_decode.__wrapped__(self, mixed, a, b, scale=None, **more)  # type: ignore[attr-defined]
            SGLANG.hand_back("the convolution", error)
        if "verify" in phases:
            buffers = {
                f"{name}_states_buffer": getattr(states, f"intermediate_ssm_{name}", None) for name in "ukg"
            }
            buffers["intermediate_states_buffer"] = states.intermediate_ssm
            more |= buffers | {
                "intermediate_state_indices": padding,
                "cache_steps": states.intermediate_conv_window[0].shape[1],
            }
            more["retrieve_parent_token"] = (
                padding.new_zeros(1, more["cache_steps"]) if self._backend.topk > 1 else None
            )
            DeltaKernel.target_verify.__wrapped__(self, q=q, k=k, v=v, a=a, b=b, **more)  # type: ignore[attr-defined]

    def check_activation(self, layer: Any) -> None:
        """KDA's backend always takes SiLU."""


def _filter(layer: Any, histories: torch.Tensor) -> dict[str, Any]:
    return {"conv_state": histories, "conv_weight": layer.conv_weights, "conv_bias": layer.bias}


def _raw(more: dict[str, Any]) -> dict[str, Any]:
    return raw_gates(more["A_log"], more["dt_bias"], more.get("lower_bound"))


class KdaKernel(DeltaKernel, TritonKDAKernel):
    functions, kind = KDA, "kda"

    def convolve_later(self, stock: Any, layer: Any, *more: Any) -> Any:
        return super().convolve_later(stock, layer, *more).split([layer.q_dim, layer.k_dim, layer.v_dim], 1)

    def histories(self, states: Any) -> torch.Tensor:
        return states.conv[0].mT

    def gates(self, a: torch.Tensor, b: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return a.reshape(*v.shape[:3], -1), b.reshape(v.shape[:3])

    @_or_triton
    def extend(self, q: Any, k: Any, v: Any, g: Any, beta: Any, **more: Any) -> Any:
        gates = _raw(more) | {"use_beta_sigmoid_in_kernel": more["beta_is_raw"]}
        o = self.prefill((q, k, v, *self.gates(g, beta, v)), gates, more)
        return (o, None) if more.get("return_intermediate_states") else o


class GdnKernel(DeltaKernel, TritonGDNKernel):
    functions, kind = GDN, "gdn"
    defers_prefill_gates = True

    def check_activation(self, layer: Any) -> None:
        if layer.activation not in ("silu", "swish"):
            raise UnsupportedError(f"its convolution ends in {layer.activation}, and ours in SiLU.")

    def on_triton(self, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "extend" and args[3] is None:
            args = *args[:3], *fused_gdn_gating(kwargs["A_log"], kwargs["a"], kwargs["b"], kwargs["dt_bias"])
        return super().on_triton(method, *args, **kwargs)

    @_or_triton
    def extend(self, q: Any, k: Any, v: Any, g: Any, beta: Any, **more: Any) -> Any:
        """In a prefill graph the gates come finished."""
        if "inplace_update" in more:
            raise UnsupportedError("multi-item scoring has no kernel of ours.")
        if g is None:
            return self.prefill((q, k, v, *self.gates(more["a"], more["b"], v)), _raw(more), more), None, None
        return self.prefill((q, k, v, g, beta), {"use_qk_l2norm_in_kernel": True}, more), None, None
