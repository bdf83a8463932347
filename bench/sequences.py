"""The inputs of the benchmarks over whole sequences: K = V = 128, in bf16."""

from typing import NamedTuple

import torch

SIZE = 128
UNEVEN = (4096, 17, 1500, 300, 1, 2048, 230)
BIAS = {"strong": 0, "weak": -10, "softplus": 0, "steep softplus": 100}


class Case(NamedTuple):
    family: str
    batch: int
    length: int
    heads: int
    target_us: float | None = None
    gate: str = "strong"
    packed: bool = False

    def __str__(self):
        notes = [self.gate] * (self.gate != "strong") + ["packed"] * self.packed
        return " ".join([self.family, f"{self.batch}x{self.length}x{self.heads}", *notes])


def arguments(case):
    def randn(*shape):
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)

    shape = (case.batch, case.length, case.heads)
    call = {name: randn(*shape, SIZE) for name in "qkv"} | {"output_final_state": True}
    if case.packed:
        call["cu_seqlens"] = torch.tensor([0, *UNEVEN], device="cuda").cumsum(0)
    if case.family == "Lightning":
        return call | {"layer_idx": 12, "num_layers": 24}
    return call | {
        "g": randn(*shape, SIZE),
        "beta": randn(*shape).sigmoid(),
        "A_log": 0.1 * randn(case.heads).float(),
        "dt_bias": randn(case.heads * SIZE).float() + BIAS[case.gate],
        "use_qk_l2norm_in_kernel": True,
        "use_gate_in_kernel": True,
        **({} if "softplus" in case.gate else {"lower_bound": -5.0, "safe_gate": True}),
    }


def function_of(module, case):
    return module.chunk_kda if case.family == "KDA" else module.chunk_lightning_attn
