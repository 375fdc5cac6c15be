"""The components of the fit, each against a brute-force or analytical result."""

from itertools import product

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit

from idkrun.learners.logistic import WeightedSamples, fit_logistic_regression
from idkrun.streams.evaluation.error_statistics import estimate_rate, is_significant_increase
from idkrun.streams.fitting.calibration import fit_calibration_curve
from idkrun.streams.fitting.hmm_em import discretize_trace, fit_hmm, run_forward_backward
from idkrun.streams.fitting.prepared_trace import prepare_trace
from idkrun.streams.trace.reading import read_trace
from tests.streams.synthetic_traces import make_trace_frame


def prepare_frame(frame):
    return prepare_trace(read_trace(frame), reference_name=None, deadline=np.inf, is_independent=False)


@pytest.mark.parametrize("prior_mean", [1.0, 30.0])
def test_logistic_regression_converges_from_any_prior_mean(prior_mean):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3, 700))
    sample_weights = rng.random(700)
    outcomes = rng.logistic(size=700) < 2 * features[0] - features[1]
    prior = np.full(3, prior_mean)
    l2_penalties = np.array([0.5, 2, 9])

    def compute_loss(coefficients):
        margins = np.where(outcomes, 1, -1) * (coefficients @ features)
        return sample_weights @ np.logaddexp(0, -margins) + l2_penalties @ (coefficients - prior) ** 2 / 2

    coefficients = fit_logistic_regression(WeightedSamples(features, outcomes, sample_weights), prior, l2_penalties)
    assert coefficients == pytest.approx(minimize(compute_loss, prior).x, abs=0.01)


@pytest.mark.parametrize("sign", [1, -1])
def test_calibration_curve_recovers_log_odds_in_either_direction(sign):
    rng = np.random.default_rng(0)
    log_odds = rng.normal(1, 1.5, 20_000)
    correct_mask = rng.random(len(log_odds)) < expit(log_odds)
    knots, knot_log_odds = fit_calibration_curve(sign * np.exp(log_odds), correct_mask)
    assert knot_log_odds[2:-2] == pytest.approx(np.log(sign * knots[2:-2]), abs=0.25)


def test_forward_backward_matches_enumeration_of_all_paths():
    rng = np.random.default_rng(0)
    labels = np.array([0, 0, 1, 1, 0])
    outcomes = np.array([[0, 2, -1, 1, 2], [1, 1, 0, 2, 0]])
    transition_mask = np.array([False, True, True, False, True])
    prior = rng.random(4)
    transitions = rng.random((4, 4))
    emissions = rng.random((2, 4, 3))

    posterior = np.empty((5, 2))
    transition_counts = np.zeros((4, 4))
    run_forward_backward(labels, outcomes, transition_mask, prior, transitions, emissions, posterior, transition_counts)

    expected_posterior = np.zeros((5, 2))
    expected_counts = np.zeros((4, 4))
    model_indices = [[0], [1]]
    for substates in product(range(2), repeat=5):
        states = 2 * labels + substates
        previous_states = np.roll(states, 1)
        probability = np.where(transition_mask, transitions[previous_states, states], prior[states]).prod()
        probability *= np.where(outcomes < 0, 1, emissions[model_indices, states, outcomes]).prod()
        expected_posterior[range(5), substates] += probability
        np.add.at(expected_counts, (previous_states[transition_mask], states[transition_mask]), probability)
    total_probability = expected_posterior[0].sum()
    assert posterior == pytest.approx(expected_posterior / total_probability)
    assert transition_counts == pytest.approx(expected_counts / total_probability)


def test_fit_hmm_recovers_label_transitions_and_model_accuracies():
    prepared_trace = prepare_frame(make_trace_frame(10_000, stay_probability=0.85))
    discretized = discretize_trace(prepared_trace)

    hmm = fit_hmm(prepared_trace, discretized, np.arange(10_000), substate_count=1, pseudo_count=10)

    assert hmm.transitions[:3, :3] == pytest.approx(0.85 * np.eye(3) + 0.05, abs=0.015)
    confusion_matrices = hmm.emissions.reshape(3, 4, 4, -1).sum(axis=3)  # (model, label, prediction)
    accuracies = confusion_matrices[:, range(3), range(3)].mean(axis=1)
    assert accuracies == pytest.approx(1 - prepared_trace.trace.error_mask.mean(axis=1), abs=0.01)


@pytest.mark.parametrize("run_length", [1, 25])
def test_significant_increase_has_nominal_size_and_high_power(run_length):
    rng = np.random.default_rng(0)
    groups = np.arange(2000) // 100

    def sample_rate_estimate(error_probability):
        error_mask = (rng.random(2000 // run_length) < error_probability).repeat(run_length)
        return estimate_rate(error_mask, np.ones(2000, bool), groups)

    def estimate_rejection_rate(new_error_probability, trial_count):
        rejections = [
            is_significant_increase(sample_rate_estimate(0.1), sample_rate_estimate(new_error_probability), 1)
            for _ in range(trial_count)
        ]
        return np.mean(rejections)

    assert estimate_rejection_rate(0.1, trial_count=300) <= 0.06
    assert estimate_rejection_rate(0.35, trial_count=50) > 0.9


@pytest.mark.parametrize(("stay_probability", "expected"), [(0, False), (0.3, True)])
def test_prepared_trace_detects_label_autocorrelation(stay_probability, expected):
    assert prepare_frame(make_trace_frame(stay_probability=stay_probability)).has_label_autocorrelation == expected
