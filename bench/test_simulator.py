"""FlashAttention-4's forward on the simulator, with every hazard check on. It needs no GPU.

Each architecture gets a process, since FlashAttention remembers its card. As a script, this is that process.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
import time
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest

TARGET_SECONDS, TOKENS, HEADS = 20, 256, (2, 20, 200)
SLACK = 1.3
"""How far above tenfold the time and the memory may grow, at ten times the blocks."""


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(arch):
    import torch

    import cula_core
    from cula_core.simulator.device import Device

    def timed(*arguments):
        start = time.perf_counter()
        launch(*arguments)
        walls.append(time.perf_counter() - start)

    launch, walls, rows = Device.launch, [], []
    with cula_core.simulate(arch) as launches, patch.object(Device, "launch", timed):
        from flash_attn.cute import flash_attn_func

        for heads in (HEADS[0], *HEADS):
            ctypes.CDLL(None).malloc_trim(0)  # what was freed would be used again unseen
            Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
            before = resident("VmRSS")
            inputs = [torch.randn(1, TOKENS, heads, 128, dtype=torch.bfloat16) for _ in "qkv"]
            assert flash_attn_func(*inputs)[0].isfinite().all()
            rows.append((launches[-1].seconds, resident("VmHWM") - before))
            del inputs
    return walls[0], rows[1:]


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_flash_attention_is_quick_and_grows_linearly(arch, tmp_path):
    """The first launch includes the translation to C, and gcc."""
    if not find_spec("flash_attn"):
        pytest.skip("needs flash-attn-4")
    variables = os.environ | {"CULA_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-W", "ignore", __file__, arch], env=variables)
    first, rows = json.loads(output.splitlines()[-1])
    print(f"\n{arch}: the first launch takes {first:.1f} s")
    for heads, (seconds, memory) in zip(HEADS, rows, strict=True):
        print(f"{heads:4} heads: {seconds:.2f} s of CPU time, and {memory:.0f} MiB more at the peak")
    assert first <= TARGET_SECONDS
    for smaller, larger in pairwise(rows):
        assert all(more <= 10 * SLACK * less for less, more in zip(smaller, larger, strict=True))


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
