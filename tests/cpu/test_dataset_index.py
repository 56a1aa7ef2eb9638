"""Our stand-in for the datasets' compiled helpers, against those of the wheel."""

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from megatron.core.datasets import helpers_cpp

from mcore_gradfix.cpu.kernels import dataset_index

SIZES = st.lists(st.integers(1, 20), min_size=1, max_size=8)
quick = settings(derandomize=True, max_examples=100, deadline=None)


@quick
@given(SIZES, st.integers(2, 9), st.integers(1, 3), st.booleans(), st.integers(0, 1))
def test_samples(sizes, length, epochs, drops, extra):
    assume(sum(sizes) > 1)
    documents = np.random.default_rng(0).permutation([*range(len(sizes))] * epochs)
    given = np.int32(sizes), np.int32(documents), length, epochs, sum(sizes), drops, extra
    ours, theirs = (each.build_sample_idx_int32(*given) for each in (dataset_index, helpers_cpp))
    assert (ours.dtype, ours.tolist()) == (theirs.dtype, theirs.tolist())


@quick
@given(SIZES)
def test_blends(sizes):
    def blends(helpers):
        found = [np.zeros(sum(sizes), kind) for kind in (np.int16, np.int64) * 2]
        weights = np.array(sizes) / sum(sizes)
        helpers.build_blending_indices(*found[:2], weights, len(sizes), sum(sizes), False)
        helpers.build_exhaustive_blending_indices(*found[2:], np.array(sizes), len(sizes))
        return [each.tolist() for each in found]

    assert blends(dataset_index) == blends(helpers_cpp)
