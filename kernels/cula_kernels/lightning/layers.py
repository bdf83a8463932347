"""fla's way to name Lightning's decay: by a layer's place in the model."""

from numbers import Real

from cula_kernels.arguments import Arguments


def checked_slope(arguments: Arguments, layer_idx: int, num_layers: int) -> float:
    """Head h of H has h / H times this log-decay. It is 0 where `g_gamma` gives the decay."""
    if not (
        isinstance(layer_idx, Real) and isinstance(num_layers, Real) and 0 <= layer_idx <= num_layers > 0
    ):
        arguments.refuse(
            f"layer {layer_idx!r} of {num_layers!r} has no decay; pass 0 <= layer_idx <= num_layers"
        )
    q, v = arguments.tensors["q"], arguments.tensors["v"]
    if q.ndim == v.ndim == 4 and q.shape[2] != v.shape[2]:
        arguments.refuse(f"q has {q.shape[2]} heads and v has {v.shape[2]}; give them the same number")
    return 0.0 if "g_gamma" in arguments.tensors else float(-8 * (1 - layer_idx / num_layers))
