"""What KDA's token-by-token functions share: from their flags to a rule."""

import torch

from cula_kernels.arguments import Arguments
from cula_kernels.kda.rule import KdaRule, gate_kind
from cula_kernels.recurrent.call import Call


def kda_call(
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
) -> Call:
    if not gate:
        A_log = dt_bias = lower_bound = None
    optional = {"A_log": A_log, "dt_bias": dt_bias, **optional}
    arguments = Arguments(function, required, optional, {"scale": scale, "lower_bound": lower_bound})
    ceiling = beta_ceiling(arguments, beta_sigmoid, allow_neg_eigval)
    return Call(
        arguments, KdaRule(gate_kind(gate, lower_bound), bool(l2norm), ceiling), scale, lower_bound or 0.0
    )


def beta_ceiling(arguments: Arguments, beta_sigmoid: bool, allow_neg_eigval: bool) -> int:
    if allow_neg_eigval and not beta_sigmoid:
        arguments.refuse("allow_neg_eigval doubles the sigmoid of beta; set use_beta_sigmoid_in_kernel too")
    return (2 if allow_neg_eigval else 1) if beta_sigmoid else 0
