"""Tests of the log-softmax."""

import numpy as np
import pytest
from scipy.special import log_softmax

from idkrun.learners.softmax import compute_log_softmax


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_log_softmax_matches_scipy_for_large_logits(axis, dtype):
    scores = np.random.default_rng(0).normal(loc=1000, size=(4, 6)).astype(dtype)
    log_probabilities = compute_log_softmax(scores, axis)
    assert log_probabilities.dtype == dtype
    np.testing.assert_allclose(log_probabilities, log_softmax(scores, axis), rtol=1e-5)
