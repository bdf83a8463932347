"""Linear-attention and GEMM kernels written on ``cula_core.ops``.

The functions here take torch tensors and load torch on first access. The device code under them
needs neither torch nor a GPU, so it can be compiled and compared anywhere.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cula_kernels import fla
    from cula_kernels.blackwell.nvfp4_launch import nvfp4_gemm
    from cula_kernels.blackwell.quantize import nvfp4_quantize
    from cula_kernels.device import precompile
    from cula_kernels.kda.decode_launch import kda_decode
    from cula_kernels.kda.prefill_launch import chunk_kda
    from cula_kernels.kda.recurrent_launch import fused_recurrent_kda
    from cula_kernels.kda.verify_launch import kda_verify
    from cula_kernels.lightning.decode_launch import lightning_decode
    from cula_kernels.lightning.prefill_launch import chunk_lightning_attn
    from cula_kernels.lightning.recurrent_launch import fused_recurrent_lightning_attn
    from cula_kernels.lightning.verify_launch import lightning_verify
    from cula_kernels.speculative.launch import commit_drafts

__all__ = [
    "chunk_kda",
    "chunk_lightning_attn",
    "commit_drafts",
    "fla",
    "fused_recurrent_kda",
    "fused_recurrent_lightning_attn",
    "kda_decode",
    "kda_verify",
    "lightning_decode",
    "lightning_verify",
    "nvfp4_gemm",
    "nvfp4_quantize",
    "precompile",
]

_HOMES = {
    "chunk_kda": "kda.prefill_launch",
    "chunk_lightning_attn": "lightning.prefill_launch",
    "commit_drafts": "speculative.launch",
    "fla": "fla",
    "fused_recurrent_kda": "kda.recurrent_launch",
    "fused_recurrent_lightning_attn": "lightning.recurrent_launch",
    "kda_decode": "kda.decode_launch",
    "kda_verify": "kda.verify_launch",
    "lightning_decode": "lightning.decode_launch",
    "lightning_verify": "lightning.verify_launch",
    "nvfp4_gemm": "blackwell.nvfp4_launch",
    "nvfp4_quantize": "blackwell.quantize",
    "precompile": "device",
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
