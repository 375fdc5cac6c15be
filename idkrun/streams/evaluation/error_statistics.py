"""The error, disagreement and failure rates of a model or policy, and a test for their increase between traces."""

import numpy as np
from scipy.special import stdtr

from idkrun.arrays import Bools, Ints
from idkrun.streams.evaluation.evaluation_trace import EvaluationTrace
from idkrun.streams.policy import ErrorStatistics, RateEstimate
from idkrun.streams.sentinels import FAILED
from idkrun.validation.bounds import estimate_design_effect

SIGNIFICANCE_LEVEL = 0.05  # The family-wise false positive rate of the tests for change, over all models.


def compute_error_statistics(
    evaluation_trace: EvaluationTrace, predictions: Ints, row_mask: Bools | bool = True
) -> ErrorStatistics:
    """Return the rates at which `predictions` (n_rows,) are wrong, differ from the reference's, and are missing.

    `row_mask` (n_rows,) restricts the rows of the first two rates.
    """
    trace = evaluation_trace.trace
    groups = evaluation_trace.groups
    reference_predictions = trace.predictions[evaluation_trace.reference_index]
    # A correctness-only trace does not show whether two wrong predictions differ.
    comparable_mask = (reference_predictions != FAILED) & (trace.class_labels is not None)
    return ErrorStatistics(
        error=estimate_rate(predictions != trace.y_true, trace.labeled_mask & row_mask, groups),
        disagreement=estimate_rate(predictions != reference_predictions, comparable_mask & row_mask, groups),
        failures=estimate_rate(predictions < 0, np.ones(len(predictions), bool), groups),
    )


def estimate_rate(event_mask: Bools, row_mask: Bools, groups: Ints) -> RateEstimate | None:
    """Return the rate of `event_mask` within `row_mask`, with a cluster-robust standard error, or None with no rows.

    All three arrays are (n_rows,), and `groups` is numbered from 0.
    """
    if not row_mask.any():
        return None
    row_counts = np.bincount(groups, row_mask)
    event_counts = np.bincount(groups, event_mask & row_mask)
    # Laplace smoothing gives a rate of 0 a positive standard error.
    smoothed_rate = (event_counts.sum() + 1) / (row_counts.sum() + 2)
    variance = estimate_design_effect(row_counts, event_counts) * smoothed_rate * (1 - smoothed_rate) / row_counts.sum()
    return RateEstimate(
        rate=event_counts.sum() / row_counts.sum(),
        standard_error=float(np.sqrt(variance)),
        group_count=int((row_counts > 0).sum()),
    )


def is_significant_increase(
    before: RateEstimate | None, after: RateEstimate | None, test_count: int, tolerance: float = 0
) -> bool:
    """Return whether `after` exceeds `before` by more than `tolerance`, or False if either is None.

    This is Welch's one-sided t-test, with a Bonferroni correction for `test_count` tests.
    """
    if before is None or after is None:
        return False
    t_statistic = (after.rate - before.rate - tolerance) / np.hypot(before.standard_error, after.standard_error)
    degrees_of_freedom = max(min(before.group_count, after.group_count) - 1, 1)
    p_value = stdtr(degrees_of_freedom, -t_statistic)
    return bool(p_value < SIGNIFICANCE_LEVEL / test_count)
