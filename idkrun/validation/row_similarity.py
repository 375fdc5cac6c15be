"""The feature space and the significance test that the detectors of related rows share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from idkrun.arrays import Bools, Floats
from idkrun.validation.folds import FOLD_COUNT

MIN_GROUP_COUNT = FOLD_COUNT  # Each fold needs a group.
MAX_SAMPLE_ROWS = 4096  # The rows from which the statistics of a column are estimated.
MIN_TEST_SAMPLE_SIZE = 10  # For each side of `is_mean_significantly_greater`.

_CRITICAL_Z_SCORE = 4.0  # One false positive in about 30,000 tests.


def standardize_features(features: Floats, categorical_mask: Bools, rng: np.random.Generator) -> Floats:
    """Return `features` (n_rows, n_features) as float32 points in which each column has unit variance.

    Outliers are clipped, and a missing value becomes the median. A column that is nearly constant becomes 0. The
    columns in `categorical_mask` (n_features,) hold category codes.
    """
    sample_indices = rng.permutation(len(features))[:MAX_SAMPLE_ROWS]
    points = np.zeros(features.shape, np.float32, order="F")
    for column_index, values in enumerate(features.T):
        if categorical_mask[column_index]:  # The order of the codes is meaningless, so it is randomized.
            codes = np.nan_to_num(values + 1).astype(np.intp)
            values = rng.permutation(codes.max() + 1)[codes].astype(float)
        sampled_values = values[sample_indices]
        sorted_values = np.sort(sampled_values[~np.isnan(sampled_values)])
        trim_count = len(sorted_values) // 100  # 1% of each tail.
        trimmed_values = sorted_values[trim_count : len(sorted_values) - trim_count]
        if len(trimmed_values) and trimmed_values[0] < trimmed_values[-1]:
            median = trimmed_values[len(trimmed_values) // 2]
            # Dividing before subtracting avoids overflow, here and below.
            half_range = trimmed_values[-1] / 2 - trimmed_values[0] / 2
            clipped_values = values.clip(trimmed_values[0] - half_range, trimmed_values[-1] + half_range)
            centered_values = np.nan_to_num(clipped_values / half_range - median / half_range)
            points[:, column_index] = centered_values / centered_values[sample_indices].std()
    return np.ascontiguousarray(points)


def is_mean_significantly_greater(sample: NDArray[Any], other_sample: NDArray[Any]) -> bool:
    """Return whether the mean of `sample` exceeds that of `other_sample`, by a one-sided two-sample z-test."""
    if min(len(sample), len(other_sample)) < MIN_TEST_SAMPLE_SIZE:
        return False
    standard_error = np.sqrt(sample.var() / len(sample) + other_sample.var() / len(other_sample))
    return bool(sample.mean() - other_sample.mean() > _CRITICAL_Z_SCORE * standard_error)
