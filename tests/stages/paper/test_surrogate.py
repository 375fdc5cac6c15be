"""Tests of `global` against the paper's theorems and baselines."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from idkrun.stages.paper.boosted_stages import make_stage_boosters
from idkrun.stages.paper.centralized import fit_centralized
from idkrun.stages.paper.myopic import fit_myopic
from idkrun.stages.paper.surrogate import (
    GlobalCoordinateDescent,
    compute_stage_risk,
    fit_global,
    fit_global_at_reject_costs,
)
from idkrun.stages.paper.synthetic import MIXTURES, compute_bayes_curve
from idkrun.stages.paper.utility import fit_utility
from idkrun.stages.protocols import MethodOptions
from tests.stages.problems import make_noisy_sensors


@given(st.floats(0, 1), st.floats(0, 1.5))
def test_theorem_2_optimal_classifier_pair_equals_optimal_reject_rule(posterior, cost_to_go):
    def compute_expected_risk(predictions):
        f_p, f_n = predictions
        return sum(
            probability * compute_stage_risk(float(f_p != label), float(f_n != label), cost_to_go)
            for label, probability in ((1, posterior), (-1, 1 - posterior))
        )

    risk_by_decision = {1: 1 - posterior, -1: posterior, "reject": cost_to_go}  # Theorem 1.
    bayes_risk = min(risk_by_decision.values())
    f_p, f_n = min(product((1, -1), repeat=2), key=compute_expected_risk)
    decision = f_p if f_p == f_n else "reject"
    assert compute_expected_risk((f_p, f_n)) == pytest.approx(bayes_risk)
    assert risk_by_decision[decision] == pytest.approx(bayes_risk)


def compute_reference_risk(descent, dataset, reject_costs):
    """Compute the global surrogate risk (Equation 51) from the stumps of `descent`, forward from the first stage."""
    signs = 2 * dataset.labels - 1
    row_class_weights = dataset.class_weights[dataset.labels]
    state = 1
    risks = 0
    for stage, (classifiers, booster) in enumerate(zip(descent.stumps, descent.boosters, strict=True)):
        losses = [1 / (1 + np.exp(signs * stumps.predict_scores(booster.binned)[0])) for stumps in classifiers]
        risks += state * (reject_costs[stage] + row_class_weights * np.prod(losses, axis=0))
        state = state * (losses[0] * (1 - losses[-1]) + losses[-1] * (1 - losses[0]))
    return risks.mean()


# The second pair of class weights makes the cost-to-go exceed 1, and hence some boosting weights negative.
@pytest.mark.parametrize("class_weights", [[1, 1], [0.2, 3]])
@pytest.mark.parametrize(("stage_count", "reject_cost"), [(2, 0.03), (3, 0.1), (4, 0.15)])
def test_theorem_3_surrogate_risk_never_increases(stage_count, reject_cost, class_weights):
    dataset = make_noisy_sensors(seed=stage_count, stage_count=stage_count, class_weights=class_weights)
    reject_costs = np.array([0] + [reject_cost] * (stage_count - 1))
    boosters = [booster for _, booster in make_stage_boosters(dataset, MethodOptions(rounds=12))]
    descent = GlobalCoordinateDescent(boosters, dataset, reject_costs)
    risks = [compute_reference_risk(descent, dataset, reject_costs)]
    stages_per_pass = [*reversed(range(stage_count)), *range(1, stage_count - 1)]
    for stage in stages_per_pass * 5:
        descent.refit_stage(stage)
        risks.append(compute_reference_risk(descent, dataset, reject_costs))
        assert descent.risk == pytest.approx(risks[-1])
    assert (np.diff(risks) <= 1e-12).all()
    assert risks[-1] < 0.7 * risks[0]


@pytest.mark.parametrize("costs", [[0, 1], [5, 0], [0, 1, 1], [0, 0, 9], [0, 9, 0], [1, 1e-9, 1e9], [4, 26, 89, 205]])
@pytest.mark.parametrize("class_weights", [[1, 1], [30, 400]])
def test_delta_sweep_spans_all_stages_to_first_stage_only(costs, class_weights):
    dataset = make_noisy_sensors(stage_count=len(costs), costs=costs, class_weights=class_weights)
    policy = fit_global(dataset, MethodOptions(rounds=10))
    _, exit_stages = policy.predict_at_operating_points(policy.operating_points, dataset)
    last_stage = len(costs) - 1
    assert (np.diff(policy.operating_points) > 0).all()
    assert (exit_stages[0] == last_stage).all()
    assert (exit_stages[-1] == 0).all()
    assert any(0 < mean_exit_stage < last_stage for mean_exit_stage in exit_stages.mean(axis=1))


def test_global_equals_myopic_at_extreme_operating_points():
    training_set = make_noisy_sensors(0)
    test_set = make_noisy_sensors(1)
    global_policy = fit_global(training_set, MethodOptions())
    myopic_policy = fit_myopic(training_set, MethodOptions())
    global_labels, _ = global_policy.predict_at_operating_points(global_policy.operating_points[[0, -1]], test_set)
    myopic_labels, _ = myopic_policy.predict_at_operating_points(np.array([0.0, 1.0]), test_set)
    np.testing.assert_array_equal(global_labels, myopic_labels)


def test_global_acquires_stages_according_to_their_reject_costs():
    dataset = make_noisy_sensors(row_count=2000)
    reject_costs = np.array([[0, 0.01, 0.01], [0, 0.01, 0.4], [0, 0, 0.5]])
    policy = fit_global_at_reject_costs(dataset, MethodOptions(), reject_costs, np.arange(3.0))
    _, exit_stages = policy.predict_at_operating_points(policy.operating_points, dataset)
    cheap_exits, expensive_exits, prohibitive_exits = exit_stages
    assert (cheap_exits == 2).mean() > 0.1 + (expensive_exits == 2).mean()
    assert (expensive_exits == 1).mean() > 0.3
    assert (prohibitive_exits == 1).all()


def test_false_negative_rate_decreases_with_positive_class_weight():
    test_set = make_noisy_sensors(1, row_count=2000)
    false_negative_rates = []
    for class_weights in ([4, 1], [1, 1], [1, 4]):
        policy = fit_global(make_noisy_sensors(class_weights=class_weights), MethodOptions())
        (labels,), _ = policy.predict_at_operating_points(np.array([0.1]), test_set)
        false_negative_rates.append(np.mean(labels[test_set.labels == 1] == 0))
    assert false_negative_rates[0] > false_negative_rates[1] + 0.02
    assert false_negative_rates[1] > false_negative_rates[2] + 0.02


def test_global_nears_bayes_error_on_complementary_sensors_and_myopic_does_not():
    mixture = MIXTURES["complementary"]
    rng = np.random.default_rng(0)
    training_set = mixture.sample_dataset(2000, rng)
    test_set = mixture.sample_dataset(20_000, rng)
    max_reject_rate = 0.35

    def compute_min_error_rate(policy):
        labels, exit_stages = policy.predict_at_operating_points(policy.operating_points, test_set)
        error_rates = (labels != test_set.labels).mean(axis=1)
        return error_rates[exit_stages.mean(axis=1) <= max_reject_rate].min()

    global_error_rate = compute_min_error_rate(fit_global(training_set, MethodOptions()))
    myopic_error_rate = compute_min_error_rate(fit_myopic(training_set, MethodOptions()))
    bayes_error_rate = np.interp(max_reject_rate, *compute_bayes_curve(mixture.compute_joint_distribution()))
    assert global_error_rate == pytest.approx(bayes_error_rate, abs=0.015)
    assert myopic_error_rate > bayes_error_rate + 0.05


def test_theorem_4_margin_is_negative_exactly_where_stage_misclassifies():
    dataset = make_noisy_sensors()
    policy = fit_global(dataset, MethodOptions())
    labels, exit_stages = policy.predict_at_operating_points(policy.operating_points, dataset)
    for stage, width in enumerate(dataset.cumulative_widths):
        margins = policy.compute_margins(stage, dataset.features[:, :width], dataset.labels == 1)
        error_mask = (exit_stages == stage) & (labels != dataset.labels)
        assert error_mask.any()
        np.testing.assert_array_equal((exit_stages >= stage) & (margins < 0), error_mask)
        assert np.abs(margins).max() <= 1


@pytest.mark.parametrize("fit_on_all_rows", [True, False])
def test_last_stage_equals_centralized_classifier_only_when_fitted_on_all_rows(fit_on_all_rows):
    dataset = make_noisy_sensors(stage_count=2)
    centralized_scores = fit_centralized(dataset, MethodOptions()).last_stage.predict_scores(dataset.features)
    options = MethodOptions(fit_on_all_rows=fit_on_all_rows)
    policy = fit_global_at_reject_costs(dataset, options, np.array([[0, 0.05], [0, 0.1]]), np.arange(2.0))
    last_stage_scores = policy.stages[-1].predict_scores(dataset.features)
    assert (last_stage_scores == centralized_scores).all() == fit_on_all_rows


@pytest.mark.parametrize("fit_policy", [fit_global, fit_myopic, fit_utility, fit_centralized])
def test_mislabeled_rows_of_low_sample_weight_have_little_effect(fit_policy):
    mixture = MIXTURES["gaussian"]
    rng = np.random.default_rng(0)
    training_set = mixture.sample_dataset(900, rng)
    test_set = mixture.sample_dataset(2000, rng)
    flipped_mask = np.arange(900) >= 300
    training_set = replace(
        training_set, labels=training_set.labels ^ flipped_mask, sample_weights=np.where(flipped_mask, 0.003, 3)
    )
    policy = fit_policy(training_set, MethodOptions())
    labels, _ = policy.predict_at_operating_points(policy.operating_points, test_set)
    assert (labels != test_set.labels).mean(axis=1).max() < 0.22
