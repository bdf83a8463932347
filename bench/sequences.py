"""The inputs of the benchmarks over whole sequences: K = V = 128, in bf16."""

from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F

SIZE, LOWER_BOUND = 128, -5.0
UNEVEN = (4096, 17, 1500, 300, 1, 2048, 230)
IN_KERNEL = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")


class Case(NamedTuple):
    family: str
    lengths: tuple[int, ...]
    heads: int
    target_us: float | None = None
    gate: str = "bounded"
    """Or `softplus`, or `ready`: the bounded gate in fp32, and the norms and beta's sigmoid, all applied beforehand."""
    strength: str = "strong"
    """`weak` lowers `dt_bias` by 10. `steep` raises it by 100, and `one-steep` does that to one head."""

    def __str__(self):
        runs = [(len(list(same)), length) for length, same in groupby(self.lengths)]
        tokens = "+".join(f"{count}x{length}" if count > 1 else str(length) for count, length in runs)
        notes = [self.gate] * (self.gate != "bounded") + [self.strength] * (self.strength != "strong")
        return "_".join(
            [self.family, "uneven" if self.lengths == UNEVEN else tokens, f"h{self.heads}", *notes]
        )


def arguments(case):
    """The same for every library, and in the form that fla takes.

    Under strong gates cuDNN's time depends on the draw. Of seeds 0 to 7, this one is its best at 64 heads.
    """
    generator = torch.Generator("cuda").manual_seed(1)

    def randn(*shape, dtype=torch.bfloat16):
        return torch.randn(*shape, device="cuda", dtype=dtype, generator=generator)

    shape = (1, sum(case.lengths), case.heads)
    call = {name: randn(*shape, SIZE) for name in "qkv"} | {"output_final_state": True}
    call["cu_seqlens"] = torch.tensor([0, *case.lengths], device="cuda").cumsum(0).int()
    if case.family == "Lightning":
        return call | {"layer_idx": 12, "num_layers": 24}
    g, beta, rates = randn(*shape, SIZE), randn(*shape), 0.1 * randn(case.heads, dtype=torch.float32)
    bias = randn(case.heads, SIZE, dtype=torch.float32) + {"weak": -10, "steep": 100}.get(case.strength, 0)
    bias[0] += 100 * (case.strength == "one-steep")
    if case.gate == "ready":
        call |= {name: F.normalize(call[name].float(), dim=-1).bfloat16() for name in "qk"}
        g = LOWER_BOUND * torch.sigmoid(rates.exp()[:, None] * (g + bias))
        return call | {"g": g, "beta": beta.float().sigmoid()}
    call |= {
        "g": g,
        "beta": beta,
        "A_log": rates,
        "dt_bias": bias.flatten(),
        **dict.fromkeys(IN_KERNEL, True),
    }
    return call | ({"lower_bound": LOWER_BOUND, "safe_gate": True} if case.gate == "bounded" else {})
