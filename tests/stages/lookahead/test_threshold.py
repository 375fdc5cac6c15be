"""Tests of the `threshold` baseline."""

import numpy as np
import pytest

from idkrun.stages.lookahead.method import fit_lookahead
from idkrun.stages.lookahead.threshold import cross_fit_threshold, fit_lookahead_and_threshold, fit_threshold
from idkrun.stages.paper.synthetic import MIXTURES
from idkrun.stages.protocols import MethodOptions
from tests.stages.problems import make_noisy_sensors


def test_threshold_stops_at_first_confident_lookahead_classifier():
    training_set = make_noisy_sensors(0)
    test_set = make_noisy_sensors(1, row_count=2000)
    policy, out_of_fold = cross_fit_threshold(training_set, MethodOptions())
    lookahead_policy = fit_lookahead(training_set, MethodOptions())
    probabilities_by_stage = []
    for stage, width in enumerate(test_set.cumulative_widths):
        (probabilities,), _ = lookahead_policy.predict_stage(stage, test_set.features[:, :width], np.zeros(1))
        probabilities_by_stage.append(probabilities)
    threshold = policy.thresholds[240]  # The grid index of operating point 0.6.
    stop_mask = 1 - np.max(probabilities_by_stage, axis=2) <= threshold
    stop_mask[-1] = True

    labels, exit_stages = policy.predict_at_operating_points(np.array([0, 0.6, 1]), test_set)
    assert exit_stages[1].tolist() == stop_mask.argmax(axis=0).tolist()
    expected_labels = np.argmax(probabilities_by_stage, axis=2)[exit_stages[1], np.arange(2000)]
    assert labels[1].tolist() == expected_labels.tolist()
    test_cost_fractions = test_set.cost_fractions.cumsum()[exit_stages]
    assert test_cost_fractions.mean(axis=1) == pytest.approx([1, 0.4, 0], abs=0.06)
    out_of_fold_cost_fractions = training_set.cost_fractions.cumsum()[out_of_fold.decide(0.6).exit_stages]
    assert out_of_fold_cost_fractions.mean() == pytest.approx(0.4, abs=0.01)


def test_joint_fit_equals_separate_fits_and_lookahead_has_lower_error_on_complementary_sensors():
    mixture = MIXTURES["complementary"]
    rng = np.random.default_rng(0)
    training_set = mixture.sample_dataset(600, rng)
    test_set = mixture.sample_dataset(4000, rng)
    separate_policies = {
        "lookahead": fit_lookahead(training_set, MethodOptions()),
        "threshold": fit_threshold(training_set, MethodOptions()),
    }
    operating_points = np.array([0.65])
    error_rates = {}
    for method, policy in fit_lookahead_and_threshold(training_set, MethodOptions()).items():
        labels, exit_stages = policy.predict_at_operating_points(operating_points, test_set)
        expected = separate_policies[method].predict_at_operating_points(operating_points, test_set)
        np.testing.assert_equal((labels, exit_stages), expected)
        error_rates[method] = (labels != test_set.labels).mean()
    assert error_rates["lookahead"] < error_rates["threshold"] - 0.03
