"""Gated DeltaNet's gate in the chunked kernels: KDA's, with one entry a token."""

from typing import Final

from cutlass import Float32, Int64

from cula_kernels.chunked.problem import Work, load_parameters
from cula_kernels.kda.gate import Gate, GateKind

STEEPEST_LOG: Final = -150.0
"""A base-2 log-decay that gives zero in fp32. No token takes more, so running sums keep their differences."""


def head_gate(kind: GateKind, work: Work, lower_bound: Float32) -> Gate:
    if kind == "ready":
        return Gate(kind)
    problem = work.problem
    (a_log,), bias = (load_parameters(each, Int64(work.head), 1) for each in (problem.rates, problem.dt_bias))
    return Gate.of(kind, a_log, bias, lower_bound)
