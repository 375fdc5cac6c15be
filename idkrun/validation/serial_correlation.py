"""Detection of autocorrelation in the order of a table's rows, as in slowly changing sensor readings.

The statistic is the semivariance: half the squared difference between two rows in one column. Its mean is 1 for
independent rows of standardized features.
"""

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.validation.row_similarity import (
    MAX_SAMPLE_ROWS,
    MIN_GROUP_COUNT,
    MIN_TEST_SAMPLE_SIZE,
    is_mean_significantly_greater,
)

_DISTANT_LAG_DIVISOR = 10  # A distant row is a tenth of its class away.
_MAX_LAG_DIVISOR = 20  # The decorrelation lag is at most a twentieth of the table.
# For one column to be autocorrelated, its mean semivariance between adjacent rows must be below the first value, and
# below that between distant rows by the second.
_MAX_ADJACENT_SEMIVARIANCE = 0.5
_MIN_SEMIVARIANCE_DIFFERENCE = 0.3
_MAX_JOINT_SEMIVARIANCE_RATIO = 0.85  # Adjacent to distant, for all columns together.


def detect_autocorrelated_blocks(points: Floats, labels: Ints, rng: np.random.Generator) -> Ints | None:
    """Return the block index (n_rows,) of each row if adjacent rows are more similar than distant rows, or else None.

    `points` (n_rows, n_features) comes from `standardize_features`. Only rows with equal `labels` (n_rows,) are
    compared, so a table that is sorted by label is not detected. Neither is one that is sorted by a column, because
    distant rows are still close in that column.
    """
    row_count = len(points)
    sample_indices = rng.permutation(row_count - 1)[:MAX_SAMPLE_ROWS]
    # Adjacent and distant pairs start from the same rows. Otherwise a rare class with a large variance would appear
    # only among the distant pairs.
    anchor_indices = sample_indices[labels[sample_indices] == labels[sample_indices + 1]]
    adjacent = _compute_semivariances(points, labels, anchor_indices, anchor_indices + 1)
    distant = _compute_semivariances(points, labels, anchor_indices, _find_distant_rows(labels, anchor_indices))
    if min(len(adjacent), len(distant)) < MIN_TEST_SAMPLE_SIZE:
        return None
    column_mask = _select_autocorrelated_columns(points, labels, adjacent, distant)
    if not column_mask.any():
        return None

    # Find the lag at which 90% of the autocorrelation has decayed.
    decayed_semivariance = 0.9 * distant[:, column_mask].mean() + 0.1 * adjacent[:, column_mask].mean()
    max_lag = row_count // _MAX_LAG_DIVISOR
    lag = 2
    while lag < max_lag:
        lagged = _compute_semivariances(points, labels, sample_indices, (sample_indices + lag) % row_count)
        is_correlated = len(lagged) > 0 and lagged[:, column_mask].mean() < decayed_semivariance
        if not is_correlated:
            break
        lag += max(lag // 3, 1)

    squared_steps = np.square(np.diff(points[:, column_mask], axis=0)).sum(axis=1)
    return _split_at_largest_steps(squared_steps, min(lag, max_lag))


def _compute_semivariances(points: Floats, labels: Ints, left_indices: Ints, right_indices: Ints) -> Floats:
    """Return the semivariances (n_pairs, n_features) of those pairs that are two different rows of one class."""
    pair_mask = (labels[left_indices] == labels[right_indices]) & (left_indices != right_indices)
    return np.square(points[left_indices[pair_mask]] - points[right_indices[pair_mask]]) / 2


def _find_distant_rows(labels: Ints, anchor_indices: Ints) -> Ints:
    """Return a distant row for each of `anchor_indices`. The lag is counted within the class, so small ones get one."""
    rows_by_class = np.argsort(labels, kind="stable")
    anchor_ranks = np.argsort(rows_by_class)[anchor_indices]
    lags = np.maximum(np.bincount(labels)[labels[anchor_indices]] // _DISTANT_LAG_DIVISOR, 2)
    return rows_by_class[(anchor_ranks + lags) % len(labels)]


def _select_autocorrelated_columns(points: Floats, labels: Ints, adjacent: Floats, distant: Floats) -> Bools:
    """Return the mask (n_features,) of columns whose semivariances in `adjacent` are well below those in `distant`.

    If no column qualifies alone, all unsorted columns are tested jointly.
    """
    increase_counts = (points[1:] > points[:-1]).sum(axis=0)
    decrease_counts = (points[1:] < points[:-1]).sum(axis=0)
    # A column that is sorted within each class reverses direction once for each class.
    unsorted_mask = np.minimum(increase_counts, decrease_counts) > MIN_GROUP_COUNT + labels.max()

    max_semivariances = np.minimum(distant.mean(axis=0) - _MIN_SEMIVARIANCE_DIFFERENCE, _MAX_ADJACENT_SEMIVARIANCE)
    column_mask = unsorted_mask & (adjacent.mean(axis=0) < max_semivariances)
    column_mask &= [is_mean_significantly_greater(*samples) for samples in zip(distant.T, adjacent.T, strict=True)]
    if column_mask.any():
        return column_mask
    is_jointly_autocorrelated = is_mean_significantly_greater(
        _MAX_JOINT_SEMIVARIANCE_RATIO * distant[:, unsorted_mask].sum(axis=1), adjacent[:, unsorted_mask].sum(axis=1)
    )
    return unsorted_mask & is_jointly_autocorrelated


def _split_at_largest_steps(squared_steps: Floats, min_length: int) -> Ints:
    """Return the block index (n_rows,) of each row, for blocks of one to three times `min_length`.

    Each block ends at its largest value in `squared_steps` (n_rows - 1,), the likeliest boundary between two episodes.
    """
    max_length = 3 * min_length
    block_start_mask = np.zeros(len(squared_steps) + 1, bool)
    block_start = 0
    while block_start + max_length <= len(squared_steps):
        candidate_steps = squared_steps[block_start + min_length - 1 : block_start + max_length]
        block_start += min_length + int(candidate_steps.argmax())
        block_start_mask[block_start] = True
    return block_start_mask.cumsum()
