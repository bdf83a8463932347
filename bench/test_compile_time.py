"""What the default policy costs to compile, beside `asm`. Run it on each CuTeDSL build; it needs no GPU."""

import time
from importlib import import_module

import pytest

import cula_core

TARGET_RATIO = 1.25
SHIPPED = {
    **dict.fromkeys(
        (
            f"kda.decode:{name}"
            for name in ("example", "narrow_pool", "fused", "recurrent", "verify", "commit")
        ),
        "sm_90a",
    ),
    **dict.fromkeys((f"gdn.decode:{name}" for name in ("example", "fused", "recurrent", "verify")), "sm_90a"),
    **dict.fromkeys((f"lightning.decode:{name}" for name in ("example", "recurrent", "verify")), "sm_90a"),
    "kda.prefill:example": "sm_90a",
    "kda.backward.kernel:sweep_example": "sm_90a",
    "kda.backward.kernel:gradient_example": "sm_90a",
    "gdn.prefill:example": "sm_90a",
    "gdn.backward.kernel:sweep_example": "sm_90a",
    "gdn.backward.kernel:gradient_example": "sm_90a",
    "lightning.prefill:example": "sm_90a",
    "blackwell.nvfp4:example": "sm_120a",
    **dict.fromkeys(
        (
            f"blackwell.tiles:{name}"
            for name in ("masked_smem", "masked_tmem", "stationary_tf32", "stationary_f16")
        ),
        "sm_100a",
    ),
}


@pytest.mark.parametrize("name", SHIPPED)
def test_the_default_policy_compiles_nearly_as_fast_as_asm(name, monkeypatch):
    """The least CPU time of up to three compiles each, in turn. The default's first pays for what happens only once."""
    monkeypatch.delenv("CULA_BACKEND", raising=False)
    module, function = name.split(":")
    target = getattr(import_module(f"cula_kernels.{module}"), function)
    seconds, backends = {"": [], "asm": []}, {}
    for _ in range(3):
        for policy, times in seconds.items():
            start = time.process_time()
            artifact = cula_core.compile(*target(), arch=SHIPPED[name], backend=policy)
            times.append(time.process_time() - start)
            backends[policy] = {each.backend for each in artifact.decisions}
        default, asm = map(min, seconds.values())
        if default <= TARGET_RATIO * asm:
            break
    print(
        f"{name} on {cula_core.current_build()}: default {default:.2f} s, asm {asm:.2f} s, {default / asm:.2f}x"
    )
    assert backends["asm"] == {"asm"}
    assert default <= TARGET_RATIO * asm
