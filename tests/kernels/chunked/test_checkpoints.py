from hypothesis import given, settings
from hypothesis import strategies as st

from cula_kernels.chunked.checkpoints import count_checkpoints
from cula_kernels.chunked.problem import CHUNK


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.integers(0, 300), min_size=1, max_size=8), st.sampled_from([2, 4, 8]))
def test_packed_sequences_have_checkpoints_of_their_own(lengths, chunks):
    """Number 0 is the edge that they share."""
    size, start, numbers = chunks * CHUNK, 0, [0]
    for length in lengths:
        numbers += [start // size + index for index in range(1, -(-length // size))]
        start += length
    assert len(set(numbers)) == len(numbers)
    assert max(numbers) < count_checkpoints(start, chunks, edges=0)
