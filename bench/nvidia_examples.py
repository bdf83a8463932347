"""Runs NVIDIA's examples, unchanged, under `cula simulate`, and counts those that reach a verdict. It needs no GPU.

    python bench/nvidia_examples.py path/to/cutlass results/

A verdict is a hazard, or a run to the script's end with no hazard. A script that succeeds with no launch, as one that
exports for the next does, is not counted. Each leaves its output and its result in the second directory, and one that
has a result there is not run again.
"""

import argparse
import json
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

TARGET_SHARE, TARGET_COUNT = 0.95, 60
SECONDS = 600
PROCESSORS = 16
"""Examples size their persistent grids by the card, so a small card keeps them small."""


def examples():
    lines = Path(__file__).with_suffix(".txt").read_text().splitlines()
    return list(filter(None, (shlex.split(line, comments=True) for line in lines)))


def simulate(script, arch, arguments, log):
    """The JSON of `cula simulate`."""
    command = ["timeout", str(SECONDS), Path(sys.executable).with_name("cula"), "simulate", script, "--json"]
    command += ["--arch", arch, "--processors", str(PROCESSORS), "--", *arguments]
    with log.open("w") as output:
        done = subprocess.run(command, cwd=log.parent, stdout=subprocess.PIPE, stderr=output, check=False)
    return json.loads(done.stdout or "null") or {"hazards": [], "error": f"exit status {done.returncode}"}


def outcome(result):
    if result["hazards"]:
        return "reported", ", ".join(sorted({each["kind"] for each in result["hazards"]}))
    if "launched no kernel" in (result["error"] or ""):
        return "no kernel", ""
    return ("no verdict", result["error"].splitlines()[0][:160]) if result["error"] else ("clean", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--only", default="", help="run the scripts whose path has this in it")
    options = parser.parse_args()
    root, results = options.checkout.resolve() / "examples/python/CuTeDSL", options.results.resolve()
    if not root.is_dir():
        parser.error(f"{options.checkout} has no examples/python/CuTeDSL.")
    results.mkdir(parents=True, exist_ok=True)
    counts = Counter()
    for arch, script, *arguments in examples():
        if options.only not in script:
            continue
        kept = results / f"{script.replace('/', '-')}.json"
        if not kept.exists():
            kept.write_text(json.dumps(simulate(root / script, arch, arguments, kept.with_suffix(".log"))))
        word, detail = outcome(json.loads(kept.read_text()))
        counts[word] += 1
        print(f"{word:10}  {script}  {detail}", flush=True)
    tried, verdicts = counts.total() - counts["no kernel"], counts["clean"] + counts["reported"]
    print(f"{verdicts} of {tried} reach a verdict: {counts['clean']} clean, {counts['reported']} reported.")
    return verdicts < TARGET_SHARE * tried or (not options.only and tried < TARGET_COUNT)


if __name__ == "__main__":
    sys.exit(main())
