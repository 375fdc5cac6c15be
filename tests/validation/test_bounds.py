"""Confidence bounds, against exact binomial results and simulated coverage."""

import numpy as np
import pytest
from scipy import stats

from idkrun.validation.bounds import compute_rate_interval, compute_upper_bound, estimate_skewed_design_effect


def test_upper_bound_matches_rule_of_three_without_errors():
    assert compute_upper_bound(np.ones(3000), 0, confidence_level=0.95) == pytest.approx(3 / 3000, rel=0.005)


@pytest.mark.parametrize(("event_count", "row_count"), [(40, 1000), (5, 5), (1, 3)])
def test_rate_interval_matches_exact_binomial_interval_for_independent_rows(event_count, row_count):
    expected = stats.binomtest(event_count, row_count).proportion_ci()
    assert compute_rate_interval(np.arange(row_count) < event_count) == pytest.approx((expected.low, expected.high))


def test_rate_interval_counts_duplicated_rows_once():
    event_mask = np.arange(200) < 30
    duplicated_interval = compute_rate_interval(event_mask.repeat(8), np.arange(200).repeat(8))
    assert duplicated_interval == pytest.approx(compute_rate_interval(event_mask))


def test_upper_bound_is_point_estimate_at_level_one_half():
    assert compute_upper_bound([10, 10], [3, 1], [0, 2], confidence_level=0.5) == pytest.approx(0.1)


def test_rate_interval_is_uninformative_without_rows():
    assert compute_rate_interval(np.zeros(0, bool)) == pytest.approx((0, 1))


@pytest.mark.parametrize(("group_count", "group_size"), [(400, 1), (20, 20), (8, 500)])
@pytest.mark.parametrize(("error_rate", "reference_error_rate"), [(0.01, 0), (0.06, 0.04), (0.3, 0.3)])
@pytest.mark.parametrize("gamma_shape", [2, 1000])
def test_upper_bound_has_nominal_coverage(group_count, group_size, error_rate, reference_error_rate, gamma_shape):
    rng = np.random.default_rng(0)
    # The error rate varies between groups, and more so with a small `gamma_shape`.
    group_rates = error_rate * rng.gamma(gamma_shape, 1 / gamma_shape, (2000, group_count))
    group_rates = group_rates.clip(max=1 - reference_error_rate)
    error_counts = rng.binomial(group_size, group_rates)
    conditional_reference_rates = (reference_error_rate / (1 - group_rates)).clip(max=1)
    reference_error_counts = rng.binomial(group_size - error_counts, conditional_reference_rates)

    upper_bounds = compute_upper_bound(group_size, error_counts, reference_error_counts, confidence_level=0.9)

    true_excess_error = group_rates.mean() - reference_error_rate
    assert 0.005 < (upper_bounds < true_excess_error).mean() < 0.125


@pytest.mark.parametrize(("group_count", "shape"), [(20, 0.3), (40, 0.08)])
def test_skewed_design_effect_restores_coverage_for_long_tailed_groups(group_count, shape):
    rng = np.random.default_rng(0)
    row_counts = np.full(group_count, 200.0)
    error_counts = rng.binomial(200, rng.beta(shape, 49 * shape, (4000, group_count)))  # The mean rate is 0.02.
    design_effects = [estimate_skewed_design_effect(row_counts, counts, 0 * counts, 0.9) for counts in error_counts]
    upper_bounds = compute_upper_bound(row_counts, error_counts, confidence_level=0.9, min_design_effect=design_effects)
    assert 0.07 < np.mean(upper_bounds < 0.02) < 0.125  # Without the adjustment it is 0.14 and 0.16.
