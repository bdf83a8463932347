"""Draw docs/prefill.svg from the JSON of `pytest bench/test_prefill.py --benchmark-json FILE`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

BARS = {
    "fla": ("fla-core 0.6.2", "#9aa3ad"),
    "cula": ("cula-core", "#1f6feb"),
    "copy": ("copy of the same bytes", "#d8dde3"),
}
CASES = ["KDA 1x8192x64", "KDA 2x8192x64", "KDA 1x8192x8", "KDA 1x512x64"]
CASES += ["Lightning 1x8192x64", "Lightning 2x8192x64", "Lightning 1x8192x8"]


def draw(results, path):
    times = {
        (each["group"], each["extra_info"].get("kernel")): each["stats"]["median"] * 1e6 for each in results
    }
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "cula"}
    figure, axes = plt.subplots(figsize=(7.5, 4.6), layout="constrained")
    for i, (kernel, (label, colour)) in enumerate(BARS.items()):
        places = [row + 0.27 * (i - 1) for row in range(len(CASES))]
        bars = axes.barh(places, [times[case, kernel] for case in CASES], 0.27, label=label, color=colour)
        axes.bar_label(bars, fmt="%.0f", padding=3, fontsize=8)
    axes.set(
        yticks=range(len(CASES)), yticklabels=CASES, xlabel="microseconds on an H100; shapes are B x T x H"
    )
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(
        json.loads(Path(sys.argv[1]).read_bytes())["benchmarks"],
        Path(__file__).parents[1] / "docs" / "prefill.svg",
    )
