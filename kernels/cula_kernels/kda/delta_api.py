"""What prepares the calls of a delta rule. KDA's functions and Gated DeltaNet's share it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Final

from cula_kernels.chunked.rule import ChunkRule
from cula_kernels.kda.decode import KdaTokenRule
from cula_kernels.kda.gate import gate_kind
from cula_kernels.kda.prefill import KdaChunkRule
from cula_kernels.runtime.arguments import NUMERIC, Arguments, Expected
from cula_kernels.runtime.chunked import ChunkedCall, shape_of
from cula_kernels.runtime.decode import DecodeCall
from cula_kernels.runtime.layer import check_with_layer
from cula_kernels.runtime.prefill import PrefillCall, check_prefill
from cula_kernels.runtime.sequences import SequenceCall
from cula_kernels.runtime.speculative import VerifyCall
from cula_kernels.runtime.verify_states import VerifyStatesCall

DELTA_DIFFERENTIATED: Final = ("q", "k", "v", "g", "beta", "initial_state", "A_log", "dt_bias")


@dataclass(frozen=True)
class DeltaRule:
    """Prepares the calls of a delta rule with KDA's gate and flags. Its rules have the fields of KDA's."""

    token_rule: type[KdaTokenRule]
    chunk_rule: Callable[..., ChunkRule]
    tensors: Mapping[str, Expected]
    """Those that it has besides the shared ones."""

    def chunks(self, arguments: Arguments) -> ChunkedCall[Any]:
        arguments.take(self.tensors)
        arguments.measure_sequences()
        v_first = arguments.orient_states()
        check_with_layer(arguments)
        return self._chunked(arguments, v_first)

    def prefill(self, arguments: Arguments) -> PrefillCall:
        arguments.take(self.tensors)
        check_prefill(arguments)
        return PrefillCall(arguments, self._chunked(arguments, v_first=True))

    def sequences(self, arguments: Arguments) -> SequenceCall:
        """Here beta may have a number for each row of the state."""
        rule = self._by_token(arguments)
        if not {"g", "beta"} <= arguments.tensors.keys():
            arguments.refuse("g or beta is None; pass a dense torch.Tensor")
        if arguments.tensors["beta"].ndim == 4:
            arguments.expect("beta", "..., HV, V")
        return SequenceCall(arguments, *rule)

    def decode(self, arguments: Arguments) -> DecodeCall:
        return DecodeCall(arguments, *self._by_token(arguments))

    def verify(self, arguments: Arguments) -> VerifyCall:
        return VerifyCall(arguments, *self._by_token(arguments))

    def verify_states(self, arguments: Arguments) -> VerifyStatesCall:
        return VerifyStatesCall(arguments, *self._by_token(arguments))

    def _by_token(self, arguments: Arguments) -> tuple[KdaTokenRule, float]:
        arguments.take(self.tensors)
        bound, given = arguments.real("lower_bound"), arguments.given
        gate, l2norm = gate_kind(given["use_gate_in_kernel"], bound), bool(given["use_qk_l2norm_in_kernel"])
        return self.token_rule(gate, l2norm, _beta_ceiling(arguments)), bound or 0.0

    def _chunked(self, arguments: Arguments, v_first: bool) -> ChunkedCall[Any]:
        bound, given = arguments.real("lower_bound"), arguments.given
        gate = gate_kind(given["use_gate_in_kernel"], bound)
        if (bound is not None and not bound < 0) or (gate == "softplus" and given.get("safe_gate")):
            arguments.refuse(
                f"lower_bound is {bound}, but the bounded gate and safe_gate need a negative one"
            )
        dtypes = (NUMERIC[arguments.tensors[role].dtype] for role in ("g", "beta"))
        settings = {
            "l2norm": int(bool(given["use_qk_l2norm_in_kernel"])),
            "beta_ceiling": _beta_ceiling(arguments),
        }
        rule = self.chunk_rule(shape_of(arguments), gate, *dtypes)
        return ChunkedCall.of(arguments, rule, bound or 0.0, settings, v_first)


def _beta_ceiling(arguments: Arguments) -> int:
    has_sigmoid, is_doubled = (
        arguments.given["use_beta_sigmoid_in_kernel"],
        arguments.given["allow_neg_eigval"],
    )
    if is_doubled and not has_sigmoid:
        arguments.refuse("allow_neg_eigval doubles the sigmoid of beta; set use_beta_sigmoid_in_kernel too")
    return (2 if is_doubled else 1) if has_sigmoid else 0


KDA: Final = DeltaRule(
    KdaTokenRule,
    KdaChunkRule,
    {
        "g": Expected("..., HV, K"),
        "beta": Expected("..., HV"),
        "A_log": Expected("HV", any_shape=True, role="rates"),
        "dt_bias": Expected("HV * K", any_shape=True),
    },
)
