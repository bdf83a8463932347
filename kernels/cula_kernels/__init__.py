"""Linear-attention and GEMM kernels written on `cula_core.ops`.

The functions here take torch tensors and load torch on first access. The device code under them
needs neither torch nor a GPU, so it can be compiled and compared anywhere.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cula_kernels import fla
    from cula_kernels.api import new_journal
    from cula_kernels.blackwell.api import nvfp4_gemm, nvfp4_quantize
    from cula_kernels.gdn.api import (
        chunk_gated_delta_rule,
        fused_recurrent_gated_delta_rule,
        gdn_decode,
        gdn_prefill,
        gdn_verify,
        gdn_verify_states,
    )
    from cula_kernels.kda.api import (
        chunk_kda,
        fused_recurrent_kda,
        kda_decode,
        kda_prefill,
        kda_verify,
        kda_verify_states,
    )
    from cula_kernels.lightning.api import (
        chunk_lightning_attn,
        fused_recurrent_lightning_attn,
        lightning_decode,
        lightning_prefill,
        lightning_verify,
        lightning_verify_states,
    )
    from cula_kernels.runtime.convolution import causal_conv1d
    from cula_kernels.runtime.flush import flush_journal
    from cula_kernels.runtime.launch import precompile
    from cula_kernels.runtime.norm import rms_norm_gated
    from cula_kernels.runtime.partition import build_cp_context
    from cula_kernels.runtime.speculative import commit_drafts

__all__ = [
    "build_cp_context",
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "chunk_lightning_attn",
    "commit_drafts",
    "fla",
    "flush_journal",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "fused_recurrent_lightning_attn",
    "gdn_decode",
    "gdn_prefill",
    "gdn_verify",
    "gdn_verify_states",
    "kda_decode",
    "kda_prefill",
    "kda_verify",
    "kda_verify_states",
    "lightning_decode",
    "lightning_prefill",
    "lightning_verify",
    "lightning_verify_states",
    "new_journal",
    "nvfp4_gemm",
    "nvfp4_quantize",
    "precompile",
    "rms_norm_gated",
]

_HOMES = {
    "build_cp_context": "runtime.partition",
    "causal_conv1d": "runtime.convolution",
    "chunk_gated_delta_rule": "gdn.api",
    "chunk_kda": "kda.api",
    "chunk_lightning_attn": "lightning.api",
    "commit_drafts": "runtime.speculative",
    "fla": "fla",
    "flush_journal": "runtime.flush",
    "fused_recurrent_gated_delta_rule": "gdn.api",
    "fused_recurrent_kda": "kda.api",
    "fused_recurrent_lightning_attn": "lightning.api",
    "gdn_decode": "gdn.api",
    "gdn_prefill": "gdn.api",
    "gdn_verify": "gdn.api",
    "gdn_verify_states": "gdn.api",
    "kda_decode": "kda.api",
    "kda_prefill": "kda.api",
    "kda_verify": "kda.api",
    "kda_verify_states": "kda.api",
    "lightning_decode": "lightning.api",
    "lightning_prefill": "lightning.api",
    "lightning_verify": "lightning.api",
    "lightning_verify_states": "lightning.api",
    "new_journal": "api",
    "nvfp4_gemm": "blackwell.api",
    "nvfp4_quantize": "blackwell.api",
    "precompile": "runtime.launch",
    "rms_norm_gated": "runtime.norm",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for needed in ("torch", "tvm_ffi"):
        try:
            import_module(needed)
        # CuTeDSL 4.6.3 puts a torch.py of its own on sys.path, so a missing torch is a plain ImportError.
        except ImportError as error:
            raise ImportError(
                f"{__name__}.{name} needs {needed}, which cannot be imported; install cula-core's `torch` extra"
            ) from error
    home = import_module(f"{__name__}.{_HOMES[name]}")
    globals()[name] = found = home if name == "fla" else getattr(home, name)
    return found
