"""What verifying keeps of each draft token and head: the three vectors of ``S <- S Diag(decay) + u k^T``."""

from typing import Any, Final, NamedTuple

from cutlass import Float32, cute

from cula_kernels.recurrent.form import Size, aligned

MAX_DRAFTS: Final = 8


class Record(NamedTuple):
    u: cute.Tensor
    k: cute.Tensor
    decay: cute.Tensor

    @classmethod
    def of(cls, drafts: cute.Tensor, n: Any, t: Any, head: Any, key_size: int) -> "Record":
        """``drafts`` is fp32 ``[N, T, HV, V + 2 K]``."""
        start, value_size = drafts[n, t, head, None].iterator, drafts.shape[3] - 2 * key_size
        parts = ((0, value_size), (value_size, key_size), (value_size + key_size, key_size))
        return cls(*(cute.make_tensor(start + offset, cute.make_layout(size)) for offset, size in parts))


def fake_drafts(batch: Size, length: Size, state_shape: tuple[int, int, int]) -> cute.Tensor:
    heads, value_size, key_size = state_shape
    return aligned(Float32, batch, length, heads, value_size + 2 * key_size)
