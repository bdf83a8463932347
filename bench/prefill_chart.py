"""Draw docs/prefill.svg from the `--benchmark-json` of test_prefill.py and test_training.py."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

PEERS = {"flashkda": "FlashKDA", "cudnn": "cuDNN", "fla": "fla"}
ROWS = {
    "KDA_8192_h64": "8192 tokens, 64 heads",
    "KDA_2x8192_h64": "2 x 8192 tokens, 64 heads",
    "KDA_8192_h32": "8192 tokens, 32 heads",
    "KDA_8192_h8": "8192 tokens, 8 heads",
    "KDA_8161+31x1_h12": "a prompt and 31 decodes, 12 heads",
    "KDA_256x32_h32": "256 x 32 tokens, 32 heads",
    "training_KDA_8192_h64_ready": "training, 64 heads",
    "training_KDA_8192_h32_ready": "training, 32 heads",
    "training_KDA_8192_h8_ready": "training, 8 heads",
}


def draw_panel(axes, times):
    """`times` has each row's microseconds, by library."""
    peers = [min((us, PEERS[name]) for name, us in row.items() if name in PEERS) for row in times]
    places = range(len(times))
    bars = axes.barh(
        [y - 0.2 for y in places], [us for us, _ in peers], 0.4, label="fastest peer", color="#9aa3ad"
    )
    axes.bar_label(bars, [f"{us:.0f} {name}" for us, name in peers], padding=3, fontsize=8)
    bars = axes.barh(
        [y + 0.2 for y in places], [row["cula"] for row in times], 0.4, label="cula-core", color="#1f6feb"
    )
    axes.bar_label(bars, fmt="%.0f", padding=3, fontsize=8)
    axes.set(yticks=places, yticklabels=ROWS.values(), xlabel="microseconds on an H100")
    axes.margins(x=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results, path):
    times = defaultdict(dict)
    for each in results:
        times[each["group"]][each["extra_info"].get("kernel")] = each["stats"]["median"] * 1e6
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "cula"}
    figure, panels = plt.subplots(1, 2, figsize=(9, 4.6), sharex=True, sharey=True, layout="constrained")
    for axes, (suffix, title) in zip(
        panels, (("", "KDA, strong gates"), ("_weak", "KDA, weak gates")), strict=True
    ):
        draw_panel(axes, [times[row + suffix] for row in ROWS])
        axes.set_title(title, fontsize=10)
    panels[0].invert_yaxis()
    panels[1].legend(frameon=False, loc="upper right")
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(
        json.loads(Path(sys.argv[1]).read_bytes())["benchmarks"],
        Path(__file__).parents[1] / "docs" / "prefill.svg",
    )
