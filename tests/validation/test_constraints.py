"""Risk constraints on arrays, against counts by hand and SciPy's tests."""

import numpy as np
import pytest
from scipy import stats

from idkrun.validation.constraints import (
    COST_TEST_BATCH_COUNT,
    COST_TEST_CRITICAL_VALUE,
    Constraint,
    ConstraintMetric,
    ErrorCounts,
    WeightedGroups,
    apply_bonferroni_correction,
    is_cost_reduction_significant,
)
from idkrun.validation.partial_labels import compute_excess_error_bound, estimate_selection_bias

GROUPS = np.array([0, 0, 0, 1, 1, 1])
ERROR_MASK = np.array([1, 1, 0, 1, 0, 0], bool)
REFERENCE_ERROR_MASK = np.array([1, 0, 0, 0, 1, 0], bool)


def make_independent_counts(row_count, error_count, reference_error_count=0):
    """Return the counts for `row_count` groups of one row."""
    row_indices = np.arange(row_count)
    error_mask = row_indices < error_count
    reference_error_mask = row_indices >= row_count - reference_error_count
    return ErrorCounts(np.ones(row_count), error_mask.astype(float), reference_error_mask.astype(float))


@pytest.mark.parametrize(
    ("metric", "row_indices", "expected_counts", "expected_rate"),
    [
        (ConstraintMetric.ERROR, slice(None), [[3, 3], [2, 1], [0, 0]], 3 / 6),
        (ConstraintMetric.EXCESS_ERROR, slice(None), [[3, 3], [1, 1], [0, 1]], 1 / 6),
        (ConstraintMetric.MISS_RATE, np.array([0, 1, 2]), [[3, 0], [2, 0], [0, 0]], 2 / 3),
        (ConstraintMetric.RECALL_DROP, np.array([0, 4]), [[1, 1], [0, 0], [0, 1]], -1 / 2),
        (ConstraintMetric.MISS_RATE, np.array([], int), [[0, 0], [0, 0], [0, 0]], 0),
    ],
)
def test_count_errors_matches_counts_by_hand(metric, row_indices, expected_counts, expected_rate):
    counts = Constraint(metric, 0.1, 0.9, row_indices).count_errors(ERROR_MASK, GROUPS, 2, REFERENCE_ERROR_MASK)
    assert np.array(counts).tolist() == expected_counts
    assert counts.rate == pytest.approx(expected_rate)


def test_count_errors_requires_reference_for_relative_constraint():
    with pytest.raises(ValueError, match="reference_error_mask"):
        Constraint(ConstraintMetric.EXCESS_ERROR, 0.1, 0.9).count_errors(ERROR_MASK, GROUPS, 2)


@pytest.mark.parametrize("error_count", range(0, 40, 3))
def test_recall_constraint_agrees_with_exact_binomial_tests(error_count):
    constraint = Constraint.from_min_recall(0.9, confidence_level=0.9)
    counts = make_independent_counts(200, error_count)
    assert constraint.is_certified(counts) == (stats.binom.cdf(error_count, 200, 0.1) <= 0.1)
    assert constraint.is_refuted(counts, 0.95) == (stats.binom.sf(error_count - 1, 200, 0.1) < 0.05)


@pytest.mark.parametrize(
    ("error_count", "is_certified", "is_refuted"), [(20, True, False), (40, False, False), (70, False, True)]
)
def test_excess_error_constraint_is_undecided_near_its_limit(error_count, is_certified, is_refuted):
    constraint = Constraint(ConstraintMetric.EXCESS_ERROR, 0.02, 0.9)
    counts = make_independent_counts(1000, error_count, reference_error_count=20)
    assert constraint.is_certified(counts) == is_certified
    assert constraint.is_refuted(counts, 0.9) == is_refuted


def test_upper_bound_equals_rate_with_point_estimate():
    constraint = Constraint(ConstraintMetric.ERROR, 0.1, 0.9, uses_point_estimate=True)
    assert constraint.compute_upper_bound(make_independent_counts(50, 4)) == pytest.approx(0.08)


def test_min_design_effect_divides_sample_size():
    constraint = Constraint.from_min_recall(0.9, confidence_level=0.9)
    counts = ErrorCounts.from_row_counts(np.full(100, 4.0))
    assert constraint.compute_upper_bound(counts, min_design_effect=2) == pytest.approx(1 - 0.1 ** (1 / 200))


def test_weighted_groups_rescale_weights_and_renumber_groups():
    weighted_groups = WeightedGroups(np.array([70, 30, 70, 30]), np.array([10.0, 20.0, 30.0, 20.0]))
    counts = weighted_groups.count_errors(np.array([2, 1]))
    assert np.array(counts).tolist() == [[2, 2], [1, 1.5], [0, 0]]


def test_weighted_groups_without_rows_certify_nothing():
    no_rows = np.empty(0, np.intp)
    counts = WeightedGroups(no_rows, np.empty(0)).count_errors(no_rows)
    assert not Constraint.from_min_recall(0.5, confidence_level=0.9).is_certified(counts)


def test_bonferroni_correction_divides_failure_probability():
    assert apply_bonferroni_correction(0.9, 4) == pytest.approx(0.975)


def test_cost_test_critical_value_is_student_t_quantile():
    assert round(stats.t.ppf(0.9, COST_TEST_BATCH_COUNT - 1), 3) == COST_TEST_CRITICAL_VALUE


@pytest.mark.parametrize("mean_saving", [-0.1, 0, 0.05, 0.1, 0.3])
def test_cost_reduction_agrees_with_t_test_on_batch_means(mean_saving):
    rng = np.random.default_rng(0)
    costs = 10 + rng.normal(size=400)
    savings = mean_saving + rng.normal(size=400)
    batch_means = savings.reshape(COST_TEST_BATCH_COUNT, -1).mean(axis=1)
    p_value = stats.ttest_1samp(batch_means, 0, alternative="greater").pvalue
    assert is_cost_reduction_significant(costs, costs + savings) == (p_value < 0.1)


def test_cost_reduction_is_not_significant_for_equal_costs():
    assert not is_cost_reduction_significant(np.ones(60), np.ones(60))


def test_selection_bias_corrects_labels_on_easy_rows():
    all_counts = make_independent_counts(1000, 96, 4)  # 10% of all rows are discordant,
    labeled_counts = make_independent_counts(500, 15, 4)  # but only 3.8% of the labeled rows.
    net_loss = (15 - 4 + 1) / (15 + 4 + 1)
    assert estimate_selection_bias(all_counts, labeled_counts) == pytest.approx(0.1 * net_loss - 11 / 500)


def test_selection_bias_is_zero_for_labels_on_hard_rows():
    assert estimate_selection_bias(make_independent_counts(1000, 40, 4), make_independent_counts(100, 15, 4)) == 0


def test_excess_error_bound_has_nominal_coverage_with_selective_labels():
    rng = np.random.default_rng(0)
    upper_bounds = []
    for _ in range(400):
        outcomes = rng.choice(["concordant", "error", "reference error"], 2000, p=[0.9, 0.07, 0.03])
        labeled_mask = rng.random(2000) < np.where(outcomes == "concordant", 0.6, 0.2)
        # An unlabeled disagreement counts as an error of the classifier.
        reference_error_mask = labeled_mask & (outcomes == "reference error")
        error_mask = (outcomes != "concordant") & ~reference_error_mask
        counts = np.array([np.ones(2000), error_mask, reference_error_mask])
        upper_bounds.append(
            compute_excess_error_bound(ErrorCounts(*counts), ErrorCounts(*counts[:, labeled_mask]), 0.9)
        )
    assert 0.005 < np.mean(np.array(upper_bounds) < 0.07 - 0.03) < 0.125
