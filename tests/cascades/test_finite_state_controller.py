"""Tests of simulating, fitting and validating finite-state controllers."""

import numpy as np
import pytest

from idkrun.cascades.finite_state_controller import FiniteStateController, fit_controller, validate_on_holdout
from idkrun.cascades.subsets import NO_CLASSIFIER, encode_failure_sets, find_optimal_orders
from tests.cascades.reference import sample_autocorrelated_outcomes

COSTS = np.array([5.0, 8, 12, 40])
SUCCESS = [0.3, 0.4, 0.6]


def sample_failure_sets(seed, single_lambda, input_count, success=SUCCESS):
    rng = np.random.default_rng(seed)
    return encode_failure_sets(sample_autocorrelated_outcomes(rng, success, single_lambda, input_count))


def find_static_cascade(failure_sets, costs=COSTS, time_limit=np.inf):
    set_counts = np.bincount(failure_sets, minlength=2 ** (len(costs) - 1)).astype(float)
    return find_optimal_orders(costs, set_counts[None], time_limit)[0]


def make_static_controller(failure_sets, costs=COSTS):
    return FiniteStateController.from_cascade(find_static_cascade(failure_sets, costs))


def run_holdout_validation(failure_sets, costs=COSTS, time_limit=np.inf):
    """Fit a controller on `failure_sets`, taken as one sequence, and compare it with their static cascade."""
    static_cascade = find_static_cascade(failure_sets, costs, time_limit)
    return validate_on_holdout(costs, static_cascade, failure_sets, np.zeros(len(failure_sets), bool), time_limit)


def compute_mean_time(controller, failure_sets, costs=COSTS):
    return controller.simulate_stream(costs, failure_sets, np.zeros(len(failure_sets), bool)).response_times.mean()


def test_simulate_stream_matches_worked_example():
    controller = FiniteStateController(
        cascades=np.array([[0, 1, 2], [1, 2, NO_CLASSIFIER]]), next_state=np.array([[0, 1, 0], [0, 1, 0]])
    )
    failure_sets = np.array([0b01, 0b01, 0b10, 0b10, 0b01, 0b00])
    rollout = controller.simulate_stream(np.array([1.0, 10, 100]), failure_sets, start_mask=np.arange(6) == 5)
    assert rollout.response_times.tolist() == [11, 10, 110, 1, 11, 1]


def test_controller_learns_alternating_classifiers():
    holdout = run_holdout_validation(np.tile([0b01, 0b10], 150), costs=np.array([10.0, 10, 100]))
    assert holdout.is_significant
    assert holdout.controller_time == pytest.approx(10, abs=0.11)
    assert holdout.static_time == 15


def test_controller_skips_cheap_classifier_during_failure_runs_but_retries_it():
    costs = np.array([30.0, 100])
    training_sets = sample_failure_sets(0, 0.95, 6000, success=[0.5])
    test_sets = sample_failure_sets(1, 0.95, 20_000, success=[0.5])
    static_controller = make_static_controller(training_sets, costs)
    controller = run_holdout_validation(training_sets, costs).controller
    static_time = compute_mean_time(static_controller, test_sets, costs)
    assert compute_mean_time(controller, test_sets, costs) < 0.93 * static_time

    # This stream ends with so many failures that never retrying would minimize the training time.
    failing_sets = np.append(sample_failure_sets(0, 0.5, 50, success=[0.5]), np.ones(2000, int))
    controller = fit_controller(costs, static_controller, failing_sets, np.zeros(len(failing_sets), bool), np.inf)
    recovering_sets = np.repeat([1, 0], [100, 900])
    assert controller.node_count > 1
    assert compute_mean_time(controller, recovering_sets, costs) < 45


@pytest.mark.parametrize("input_count", [300, 3000])
def test_significant_controller_saves_time_on_new_inputs(input_count):
    test_sets = sample_failure_sets(99, 0.9, 20_000)
    savings = []
    for seed in range(20):
        training_sets = sample_failure_sets(seed, 0.9, input_count)
        holdout = run_holdout_validation(training_sets)
        if holdout.is_significant:
            static_time = compute_mean_time(make_static_controller(training_sets), test_sets)
            savings.append(1 - compute_mean_time(holdout.controller, test_sets) / static_time)
    assert len(savings) >= 15
    assert np.mean(savings) > 0.12
    assert np.mean(np.array(savings) < 0) <= 0.1  # The t-test has confidence level 0.9.


def test_validate_on_holdout_returns_none_for_independent_inputs():
    for seed in range(100):
        assert run_holdout_validation(sample_failure_sets(seed, 0, 1000)) is None


def test_validate_on_holdout_rejects_controller_when_holdout_is_independent():
    for seed in range(10):
        failure_sets = np.append(sample_failure_sets(seed, 0.95, 2000), sample_failure_sets(seed, 0, 1000))
        holdout = run_holdout_validation(failure_sets)
        assert holdout.controller.node_count > 1
        assert not holdout.is_significant


def test_controller_cascades_meet_time_limit():
    def compute_max_worst_case(time_limit):
        controller = run_holdout_validation(sample_failure_sets(0, 0.9, 3000), time_limit=time_limit).controller
        assert controller.node_count > 1
        return max(COSTS[cascade[cascade != NO_CLASSIFIER]].sum() for cascade in controller.cascades)

    assert compute_max_worst_case(57) <= 57
    assert compute_max_worst_case(np.inf) > 57
