"""Lightning's gradients. Each is the forward kernel again, with the tensors in other roles."""

from dataclasses import replace

import torch

from cula_kernels.chunked.launch import Prefill
from cula_kernels.chunked.problem import Shape
from cula_kernels.lightning.prefill import Lightning
from cula_kernels.results import Gradients, Result


def gradients(call: Prefill[Lightning], do: torch.Tensor, d_final: torch.Tensor | None) -> Gradients:
    """With D for the gradient of the state S: dq is `scale * S^T do`, dk is `D^T v` and dv is `D k`."""
    q, k, v = (call.inputs[name] for name in "qkv")

    def run(
        reads: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *, reverse: bool, transposed: bool
    ) -> Result:
        return replace(
            call,
            recurrence=Lightning(Shape(keys.shape[3], values.shape[3], call.recurrence.shape.dtype)),
            inputs={"q": reads, "k": keys, "v": values},
            initial_state=d_final if reverse else call.initial_state,
            output_final_state=not transposed and call.initial_state is not None,
            state_v_first=bool(call.state_v_first) != transposed,
            scale=call.output_scale,
            settings={"reverse": int(reverse)},
        ).run()

    dq, _ = run(do, v, k, reverse=False, transposed=True)
    dk, _ = run(v, do, q, reverse=True, transposed=True)
    dv, d_initial = run(k, q, do, reverse=True, transposed=False)
    return {"q": dq, "k": dk, "v": dv, "initial_state": d_initial}
