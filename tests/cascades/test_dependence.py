"""Tests of building the transition matrix Ψ, of its long-run distribution, and of estimating it."""

import numpy as np
import pytest
from hypothesis import given, settings

from idkrun.cascades.dependence import build_lambda_transitions, build_markov_transitions
from idkrun.cascades.estimation import DEPENDENCE_MODELS, fit_transitions
from tests.cascades.reference import FIGURE_2_SUCCESS, compute_pair_frequencies, draw_scenario, make_scenario_batch

PER_CLASSIFIER_LAMBDAS = np.array([0.9, 0.1, 0.5, 0.7])


@pytest.mark.parametrize(
    ("lambdas", "expected_success"),
    [(0.75, [0.025, 0.05, 0.975, 1]), (PER_CLASSIFIER_LAMBDAS, [0.05, 0.1, 0.95, 1])],
)
def test_lambda_transitions_match_equations_1_and_3(lambdas, expected_success):
    transitions = build_lambda_transitions(FIGURE_2_SUCCESS, lambdas)
    assert np.cumsum(transitions[2]) == pytest.approx(expected_success)


@pytest.mark.parametrize("success", [FIGURE_2_SUCCESS, np.array([0, 0.5, 0.5, 1])])
def test_markov_transitions_preserve_success_probabilities(success):
    transitions = build_markov_transitions(success, np.random.default_rng(0).random((4, 4)))
    assert transitions.min() >= 0
    assert transitions.sum(axis=1) == pytest.approx(1)
    assert np.cumsum(np.diff(success, prepend=0) @ transitions) == pytest.approx(success)


@settings(max_examples=400)
@given(draw_scenario())
def test_pair_frequencies_match_matrix_powers(scenario):
    expected = compute_pair_frequencies(scenario.success, scenario.transitions)
    assert make_scenario_batch(*scenario).pair_frequencies[0] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("true_model", "true_transitions"),
    [
        *(("single", build_lambda_transitions(FIGURE_2_SUCCESS, value)) for value in (0, 0.01, 0.6, 0.999, 1)),
        ("per-classifier", build_lambda_transitions(FIGURE_2_SUCCESS, PER_CLASSIFIER_LAMBDAS)),
        ("markov", build_markov_transitions(FIGURE_2_SUCCESS, np.random.default_rng(0).random((4, 4)))),
    ],
)
def test_fit_transitions_recovers_true_model_from_large_sample(true_model, true_transitions):
    counts = 1e6 * compute_pair_frequencies(FIGURE_2_SUCCESS, true_transitions)
    for model in (true_model, "auto", "markov"):
        assert fit_transitions(FIGURE_2_SUCCESS, counts, model) == pytest.approx(true_transitions, abs=1e-7)


@pytest.mark.parametrize("seed", range(10))
def test_fit_transitions_maximizes_single_lambda_likelihood(seed):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(1, (4, 4)) + np.diag(rng.poisson(seed, 4))

    def compute_log_likelihood(transitions):
        return np.sum(counts * np.log(transitions))

    grid_maximum = max(
        compute_log_likelihood(build_lambda_transitions(FIGURE_2_SUCCESS, single_lambda))
        for single_lambda in np.linspace(0, 0.999, 1000)
    )
    fitted_log_likelihood = compute_log_likelihood(fit_transitions(FIGURE_2_SUCCESS, counts, "single"))
    assert grid_maximum - 1e-9 <= fitted_log_likelihood <= grid_maximum + 1e-3


def test_fit_transitions_auto_selects_single_lambda_on_small_sample():
    counts = np.array([[1, 0, 1, 0], [0, 1, 0, 0], [0, 1, 9, 0], [0, 0, 1, 1]])
    transitions_by_model = {model: fit_transitions(FIGURE_2_SUCCESS, counts, model) for model in DEPENDENCE_MODELS}
    assert transitions_by_model["auto"] == pytest.approx(transitions_by_model["single"])
    assert transitions_by_model["auto"] != pytest.approx(transitions_by_model["markov"])


@pytest.mark.parametrize("model", DEPENDENCE_MODELS)
def test_fit_transitions_assumes_independence_without_data(model):
    transitions = fit_transitions(FIGURE_2_SUCCESS, np.zeros((4, 4)), model)
    assert transitions == pytest.approx(build_lambda_transitions(FIGURE_2_SUCCESS, 0))
