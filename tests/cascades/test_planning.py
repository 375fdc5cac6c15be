"""Tests of `plan_policy`: its cascades, its exploration, and its pool under a deadline."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from idkrun.cascades import pool_search
from idkrun.cascades.dependence import build_lambda_transitions
from idkrun.cascades.planning import plan_policy
from idkrun.cascades.policy_evaluation import MAX_EXACT_GAP_SIZE
from tests.cascades import reference
from tests.cascades.reference import FIGURE_2_COSTS, FIGURE_2_SUCCESS, ScenarioArrays, draw_scenario, simulate_input


def sample_scenario(seed, size, single_lambda):
    rng = np.random.default_rng(seed)
    success = np.append(np.sort(rng.random(size - 1)), 1)
    costs = np.sort(rng.uniform(0, 100, size))
    return ScenarioArrays(costs, success, build_lambda_transitions(success, single_lambda))


def simulate_all_boundaries(cascade, probes, costs):
    """Return the response times, execution times and identified boundaries, each indexed by the true boundary."""
    return np.array([simulate_input(cascade, probes, costs, boundary) for boundary in range(len(costs))]).T


@pytest.mark.parametrize(
    ("policy", "expected_order", "expected_time"),
    [("skip-2", [0, 1, 2, 3], 111.725), ("skip-1", [1, 2, 3], 111), ("skip-0", [2, 3], 105), ("opt", [0, 2, 3], 103.5)],
)
def test_plan_policy_reproduces_example_2(policy, expected_order, expected_time):
    transitions = build_lambda_transitions(FIGURE_2_SUCCESS, 0.75)
    cascade = plan_policy(FIGURE_2_COSTS, FIGURE_2_SUCCESS, transitions, policy=policy).cascade_by_boundary[2]
    assert cascade.order == expected_order
    assert cascade.expected_time == pytest.approx(expected_time)


@settings(max_examples=200)
@given(draw_scenario())
def test_plan_policy_cascades_and_probes_match_brute_force(scenario):
    costs, success, transitions = scenario
    plan = plan_policy(*scenario)
    pair_frequencies = reference.compute_pair_frequencies(success, transitions)
    collection = list(range(len(costs)))
    mean_response_time = 0.0
    mean_execution_time = 0.0
    for previous_boundary, probabilities in enumerate(transitions):
        cascade = plan.cascade_by_boundary[previous_boundary]
        conditional_success = np.cumsum(probabilities)
        best_cascade = reference.find_best_cascade(costs, conditional_success, collection)
        min_time = reference.compute_expected_time(best_cascade, costs, conditional_success)
        assert cascade.expected_time == pytest.approx(min_time, abs=1e-9)

        probes = plan.probes_by_boundary[previous_boundary]
        response_times, execution_times, boundaries = simulate_all_boundaries(cascade.order, probes, costs)
        min_exploration_time = sum(
            reference.compute_min_search_time(costs, probabilities, low, high)
            for low, high in reference.iter_gaps(cascade.order)
        )
        assert boundaries.tolist() == collection
        assert probabilities @ (execution_times - response_times) == pytest.approx(min_exploration_time, abs=1e-5)
        mean_response_time += pair_frequencies[previous_boundary] @ response_times
        mean_execution_time += pair_frequencies[previous_boundary] @ execution_times

    assert plan.expected_time == pytest.approx(mean_response_time, abs=1e-9)
    assert plan.execution_time == pytest.approx(mean_execution_time, abs=1e-9)
    static_times, _, _ = simulate_all_boundaries(plan.static_cascade.order, [], costs)
    assert plan.static_time == pytest.approx(pair_frequencies.sum(axis=0) @ static_times, abs=1e-9)


@settings(max_examples=200)
@given(draw_scenario(), st.integers(0, 60))
def test_plan_policy_meets_deadline_with_optimal_pool(scenario, slack):
    costs, success, transitions = scenario
    deadline = costs[-1] + slack
    plan = plan_policy(*scenario, deadline)
    cascades = [*plan.cascade_by_boundary, plan.initial_cascade]
    probe_lists = [*plan.probes_by_boundary, plan.initial_probes]
    for cascade, probes in zip(cascades, probe_lists, strict=True):
        for boundary in range(len(costs)):
            result = simulate_input(cascade.order, probes, costs, boundary)
            assert result.execution_time <= deadline
            assert result.boundary == min(member for member in plan.pool if member >= boundary)

    last = len(costs) - 1
    feasible_pools = [[*subset, last] for subset in reference.iter_subsets(range(last)) if costs[subset].sum() <= slack]
    pair_frequencies = reference.compute_pair_frequencies(success, transitions)
    min_time = min(reference.compute_pool_time(costs, pair_frequencies, pool) for pool in feasible_pools)
    assert plan.expected_time == pytest.approx(min_time, abs=1e-9)


def test_local_search_is_close_to_exhaustive_search():
    deadline = 280.0
    achieved_saving = 0.0
    optimal_saving = 0.0
    for seed in range(20):
        scenario = sample_scenario(seed, pool_search.MAX_EXHAUSTIVE_SIZE + 2, single_lambda=0.8)
        plan = plan_policy(*scenario, deadline)
        static_plan = plan_policy(*scenario, deadline, "opt-static")
        assert scenario.costs[plan.pool].sum() <= deadline

        pair_frequencies = reference.compute_pair_frequencies(scenario.success, scenario.transitions)
        tail_sums = pair_frequencies[:, ::-1].cumsum(axis=1)[:, ::-1]
        cumulative_pairs = np.pad(tail_sums.cumsum(axis=0), ((1, 0), (0, 1)))
        member_mask = np.isin(range(len(scenario.costs)), static_plan.pool)
        pool_search._run_exhaustive_search(scenario.costs, cumulative_pairs, deadline, member_mask)
        min_time = reference.compute_pool_time(scenario.costs, pair_frequencies, np.flatnonzero(member_mask).tolist())
        achieved_saving += static_plan.expected_time - plan.expected_time
        optimal_saving += static_plan.expected_time - min_time
    assert 0.97 * optimal_saving < achieved_saving < 1.000001 * optimal_saving


def test_greedy_exploration_of_large_gap_is_near_optimal():
    size = 3 * MAX_EXACT_GAP_SIZE
    scenario = sample_scenario(0, size, single_lambda=0.5)
    probes = plan_policy(*scenario, policy="boundary").probes_by_boundary[-1]
    response_times, execution_times, boundaries = simulate_all_boundaries([size - 1], probes, scenario.costs)
    probabilities = scenario.transitions[-1]
    min_exploration_time = reference.compute_min_search_time(scenario.costs, probabilities, 0, size - 1)
    assert boundaries.tolist() == list(range(size))
    assert probabilities @ (execution_times - response_times) < 1.1 * min_exploration_time


def test_plan_policy_excludes_second_deterministic_classifier():
    success = np.array([0.5, 1, 1])
    plan = plan_policy([1, 10, 20], success, build_lambda_transitions(success, 1))
    assert plan.pool == [0, 1]
    assert [cascade.order for cascade in plan.cascade_by_boundary] == [[0, 1], [1], [1]]
