from hypothesis import given, settings
from hypothesis import strategies as st

from cula_kernels.chunked.checkpoints import count_intervals
from cula_kernels.chunked.problem import CHUNK


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.integers(0, 300), min_size=1, max_size=8), st.sampled_from([2, 4, 8]))
def test_packed_sequences_have_intervals_of_their_own(lengths, chunks):
    size, start, intervals = chunks * CHUNK, 0, []
    for sequence, length in enumerate(lengths):
        intervals += [start // size + sequence + run for run in range(-(-length // size))]
        start += length
    assert len(set(intervals)) == len(intervals)
    assert max(intervals, default=0) < count_intervals(len(lengths), start, chunks, packed=True)
