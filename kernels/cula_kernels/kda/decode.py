"""KDA token by token: its rule for the decode, sequence and verify kernels, and those kernels as targets."""

from dataclasses import dataclass, replace

from cutlass import BFloat16, Float32, Int32, cute

from cula_kernels.device.math import Channels, Floats, exp, inverse_norm, sigmoid
from cula_kernels.kda.gate import Gate, GateKind
from cula_kernels.layer.definition import ConvolutionForm, NormForm
from cula_kernels.recurrent.decode import DecodeKernel
from cula_kernels.recurrent.fused import FusedDecodeKernel
from cula_kernels.recurrent.sequence import Ends, SequenceKernel
from cula_kernels.recurrent.share import Share
from cula_kernels.recurrent.step import Prepared, Token, TokenTensors, Transform
from cula_kernels.recurrent.variant import PoolForm, Variant
from cula_kernels.speculative.commit import CommitKernel
from cula_kernels.speculative.states import Tables, VerifyStatesKernel
from cula_kernels.speculative.verify import VerifyKernel


@dataclass(frozen=True)
class KdaTokenRule:
    """The call's rates are `A_log`, and its constant is the gate's lower bound."""

    gate: GateKind
    l2norm: bool
    beta_ceiling: int
    """If not 0, beta is this number times the sigmoid of its input."""

    def transform(self, share: Share, inputs: TokenTensors, head: Int32) -> Transform:
        a_log = Float32(0) if inputs.rates is None else inputs.rates[head].to(Float32)
        biases = None if inputs.dt_bias is None else self.load_biases(share, inputs, head)

        def prepare(token: Token) -> Prepared:
            q, k = (_normalised(share, x) if self.l2norm else x for x in (token.q, token.k))
            beta = (
                tuple(self.beta_ceiling * sigmoid(x) for x in token.beta) if self.beta_ceiling else token.beta
            )
            gate = Gate.of(self.gate, a_log, biases or (Float32(0),) * len(token.g), inputs.constant)
            decay = tuple(map(exp, gate.log_decay(token.g)))
            return Prepared(q, k, decay * (len(k) // len(decay)), beta)

        return prepare

    def load_biases(self, share: Share, inputs: TokenTensors, head: Int32) -> Floats:
        """One for each entry of this thread's g."""
        return share.load_channels(cute.local_tile(inputs.dt_bias, inputs.q.shape[3:], (head,)))


def _normalised(share: Share, x: Channels) -> Channels:
    factor = inverse_norm(share.dot(x, x))
    return tuple(each * factor for each in x)


EXAMPLE = Variant(
    KdaTokenRule("softplus", l2norm=True, beta_ceiling=1),
    heads=64,
    value_heads=64,
    key_size=128,
    value_size=128,
    dtype=BFloat16,
    g_dtype=BFloat16,
    beta_dtype=BFloat16,
    rates_dtype=Float32,
    dt_bias_dtype=Float32,
    index_dtype=Int32,
    g_per_channel=True,
)
"""What the targets below compile: 64 heads of 128 in bf16, with every input transform."""


def example() -> tuple[object, ...]:
    return DecodeKernel(EXAMPLE, either_axis=False).as_target()


def narrow_pool() -> tuple[object, ...]:
    """Decode on a bf16 pool that is stored `[K, V]` and has a null slot."""
    return DecodeKernel(replace(EXAMPLE, pool=PoolForm(BFloat16, "channels", has_null=True))).as_target()


def fused() -> tuple[object, ...]:
    convolution, norm = ConvolutionForm(4, 3, BFloat16, Float32), NormForm("sigmoid", BFloat16, Float32, 128)
    return FusedDecodeKernel(EXAMPLE, convolution, norm).as_target()


def recurrent() -> tuple[object, ...]:
    return SequenceKernel(EXAMPLE, Ends(initial=True, final=True, v_first=False)).as_target()


def verify() -> tuple[object, ...]:
    return VerifyKernel(EXAMPLE).as_target()


def verify_states() -> tuple[object, ...]:
    """Of packed tokens, each with a slot of the pool."""
    return VerifyStatesKernel(EXAMPLE, Tables(bounds=Int32, accepted=Int32)).as_target()


def commit() -> tuple[object, ...]:
    return CommitKernel(EXAMPLE.state_shape, EXAMPLE.pool, (Int32, Int32)).as_target()
