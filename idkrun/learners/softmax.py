"""A numerically stable log-softmax. `scipy.special` has one too, but is slow to import."""

import numpy as np

from idkrun.arrays import Float32Array, Floats


def compute_log_softmax(scores: Floats | Float32Array, axis: int) -> Floats:
    """Return the log-probabilities of the logits `scores`, normalized along the class `axis`.

    The result has the shape and the dtype of `scores`.
    """
    shifted_scores = scores - scores.max(axis=axis, keepdims=True)
    log_normalizers = np.log(np.exp(shifted_scores).sum(axis=axis, keepdims=True))
    return shifted_scores - log_normalizers
