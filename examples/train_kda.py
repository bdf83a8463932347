"""Train a small KDA language model twice from one seed, with fla's kernels and with ours, and plot both losses.

    pip install fla-core==0.6.2 matplotlib
    python examples/train_kda.py --plot losses.svg

The text is the source of Python's standard library, read as bytes, so nothing is downloaded.
"""

import argparse
import sysconfig
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cula_kernels

LAYERS, HEADS, SIZE = 2, 2, 128
WIDTH = HEADS * SIZE
BATCH, LENGTH = 16, 512

Attention = Callable[..., Any]


class Layer(nn.Module):
    def __init__(self, chunk_kda: Attention) -> None:
        super().__init__()
        self.chunk_kda, self.norm, self.head_norm = chunk_kda, nn.RMSNorm(WIDTH), nn.RMSNorm(SIZE)
        self.project, self.beta, self.out = (
            nn.Linear(WIDTH, n, bias=False) for n in (4 * WIDTH, HEADS, WIDTH)
        )
        self.A_log = nn.Parameter(torch.zeros(HEADS))
        self.dt_bias = nn.Parameter(torch.linspace(-8, 1, SIZE).repeat(HEADS))
        self.mlp = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        """There is no convolution, so all that a token learns of the others passes through the kernel."""
        normed = self.norm(x)
        o, _ = self.chunk_kda(
            *self.project(normed).unflatten(-1, (4, HEADS, SIZE)).unbind(2),
            self.beta(normed).sigmoid(),
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            safe_gate=True,
            lower_bound=-5.0,
        )
        x = x + self.out(self.head_norm(o.float()).flatten(2))
        return x + self.mlp(x)


def train(chunk_kda: Attention, text: Tensor, steps: int) -> list[float]:
    torch.manual_seed(0)
    layers = [Layer(chunk_kda) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(256, WIDTH), *layers, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=2e-3, total_steps=steps)
    losses = []
    for _ in range(steps):
        tokens = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)].long().cuda()
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def plot(ours: list[float], theirs: list[float], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cula"})
    figure, (top, bottom) = plt.subplots(2, sharex=True, height_ratios=(3, 1), layout="constrained")
    top.plot(theirs, color="#9aa3ad", linewidth=3, label="fla-core")
    top.plot(ours, color="#1f6feb", linewidth=1, label="cula-core")
    top.set(ylabel="loss, nats a byte")
    top.legend(frameon=False)
    bottom.plot([a - b for a, b in zip(ours, theirs, strict=True)], color="#1f6feb", linewidth=1)
    bottom.set(xlabel="step", ylabel="difference")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--plot", type=Path, default=Path("losses.svg"))
    options = parser.parse_args()
    if options.steps < 10:
        parser.error("--steps must be at least 10")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot is in {options.plot.parent}, which is no directory")
    if not torch.cuda.is_available():
        parser.error("training needs a CUDA GPU, and torch finds none")
    from fla.ops.kda import chunk_kda

    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
    ours, theirs = (train(kernel, text, options.steps) for kernel in (cula_kernels.chunk_kda, chunk_kda))
    print(
        f"mean loss of the last 10 steps: cula-core {mean(ours[-10:]):.4f}, fla-core {mean(theirs[-10:]):.4f}"
    )
    print(f"largest difference at one step: {max(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.4f}")
    plot(ours, theirs, options.plot)


if __name__ == "__main__":
    main()
