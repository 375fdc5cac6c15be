"""Tests of `optimal_cascade` on tables of outcomes."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from idkrun import InputError, optimal_cascade
from tests.cascades.reference import compute_empirical_time, compute_min_empirical_time

# The first two classifiers succeed on disjoint inputs, and the third is deterministic.
DISJOINT_OUTCOMES = [[True, False, True], [False, True, True], [False, False, True]]


def test_optimal_cascade_includes_both_disjoint_classifiers():
    cascade = optimal_cascade([1, 1, 100], DISJOINT_OUTCOMES, counts=[45, 45, 10])
    assert cascade.order == [0, 1, 2]
    assert cascade.expected_time == pytest.approx(11.55)
    assert cascade.worst_case == 102
    frame = pd.DataFrame(np.repeat(DISJOINT_OUTCOMES, [45, 45, 10], axis=0))
    for outcomes in (frame, frame.astype(int), frame.astype("boolean")):
        assert optimal_cascade([1, 1, 100], outcomes) == cascade


def test_optimal_cascade_can_start_with_more_expensive_classifier():
    assert optimal_cascade([1, 2, 100], DISJOINT_OUTCOMES, counts=[10, 80, 10]).order == [1, 0, 2]


def test_optimal_cascade_ends_with_unreached_deterministic_classifier():
    cascade = optimal_cascade([1, 1, 100], DISJOINT_OUTCOMES, counts=[1, 1, 0])
    assert cascade.order == [0, 1, 2]
    assert cascade.expected_time == 1.5
    assert cascade.worst_case == 102


def test_optimal_cascade_covers_all_rows_without_deterministic_classifier():
    assert optimal_cascade([1, 1], [[True, False], [False, True]]).order == [0, 1]


def test_deadline_accepts_exact_decimal_sum_of_costs():
    cascade = optimal_cascade([0.1, 0.2], [[1, 1], [0, 1]], deadline=0.3, counts=[9, 1])
    assert cascade.order == [0, 1]
    assert cascade.worst_case == 0.3


@pytest.mark.parametrize("seed", range(150))
def test_optimal_cascade_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    row_count = 8
    size = rng.integers(1, 6)
    has_integer_costs = seed % 3 == 0
    has_deterministic_classifier = seed % 4 != 0
    costs = rng.integers(0, 5, size) if has_integer_costs else np.exp(rng.uniform(0, 4, size))
    success_mask = rng.random((row_count, size)) < rng.random(size)
    if has_deterministic_classifier:
        success_mask[:, costs.argmax()] = True
    unclassified_mask = ~success_mask.any(axis=1)
    success_mask[np.arange(row_count), rng.integers(0, size, row_count)] |= unclassified_mask
    counts = rng.integers(1, 30, row_count)

    for deadline in (np.inf, rng.uniform(0.5, 1) * costs.sum()):
        min_time = compute_min_empirical_time(costs, success_mask, counts, deadline)
        if min_time is None:
            with pytest.raises(InputError, match="deadline"):
                optimal_cascade(costs, success_mask, deadline, counts=counts)
            continue
        cascade = optimal_cascade(costs, success_mask, deadline, counts=counts)
        assert cascade.expected_time == pytest.approx(min_time)
        assert compute_empirical_time(cascade.order, costs, success_mask, counts) == pytest.approx(min_time)
        assert cascade.worst_case == pytest.approx(costs[cascade.order].sum())
        assert cascade.worst_case <= deadline
        assert optimal_cascade(costs, success_mask, cascade.worst_case, counts=counts) == cascade
        for position, classifier in enumerate(cascade.order[:-1]):
            reached_mask = ~success_mask[:, cascade.order[:position]].any(axis=1)
            assert success_mask[reached_mask, classifier].any(), f"classifier {classifier} is redundant"


@settings(max_examples=100)
@given(st.integers(0, 2**32), st.integers(1, 14), st.floats(0, 1.5))
def test_optimal_cascade_matches_optbuild_on_contained_outcomes(seed, size, relative_slack):
    rng = np.random.default_rng(seed)
    sorted_costs = np.exp(np.sort(rng.uniform(0, 6, size)))
    sorted_success = np.append(np.sort(rng.random(size - 1)), 1)
    deadline = sorted_costs[-1] * (1 + relative_slack)
    permutation = rng.permutation(size)
    costs = sorted_costs[permutation]
    success_mask = rng.random((200, 1)) < sorted_success[permutation]

    from_outcomes = optimal_cascade(costs, success_mask, deadline)
    from_rates = optimal_cascade(costs, success_mask.mean(axis=0), deadline)
    assert from_outcomes.order == from_rates.order
    assert from_outcomes.expected_time == pytest.approx(from_rates.expected_time)


def test_optimal_cascade_orders_independent_classifiers_by_cost_per_success():
    """That order is known to be optimal, and a table of every outcome weighted by its probability is exact."""
    rng = np.random.default_rng(0)
    size = 16
    deterministic_cost = 60
    success = rng.uniform(0.05, 0.3, size)
    costs = rng.uniform(1, 10, size)
    all_outcomes = (np.arange(2**size)[:, None] >> np.arange(size)) & 1
    probabilities = np.where(all_outcomes, success, 1 - success).prod(axis=1)
    success_table = np.column_stack([all_outcomes, np.ones(2**size)])

    cascade = optimal_cascade([*costs, deterministic_cost], success_table, counts=probabilities)
    ratios = costs / success
    expected_prefix = [classifier for classifier in np.argsort(ratios) if ratios[classifier] < deterministic_cost]
    assert cascade.order == [*expected_prefix, size]


@pytest.mark.parametrize(
    ("costs", "success", "options", "message"),
    [
        ([1, 2], [[1, 1], [0, 0]], {}, "No classifier succeeds on row 1"),
        ([1, 2], [[1, 1], [0.5, 1]], {}, r"success\[1, 0\] is 0.5"),
        ([1, 2], [[None, 1]], {}, r"success\[0, 0\] is nan"),
        ([1, 2], [[1, 1], [1]], {}, "not an array of numbers"),
        ([1, 2], [[1, 1, 1], [0, 1, 1]], {}, "a column for each classifier"),
        ([1, 2], np.ones((0, 2)), {}, "a row for each input"),
        ([1, -2], [[1, 1]], {}, r"costs\[1\] is -2"),
        ([1, 2], [[1, 1]], {"counts": [-1]}, r"counts\[0\] is -1"),
        ([1, 2], [[1, 1]], {"counts": [0]}, "not all 0"),
        ([1, 2], [[1, 1]], {"counts": [1, 1]}, "each of the 1 rows"),
        ([1, 2], [0.5, 1], {"counts": [1, 1]}, "without counts"),
        ([1, 2], [[0, 1]], {"deadline": 1.5}, "smallest feasible deadline is 2"),
        ([1, 2], [[0, 1]], {"deadline": "3"}, "deadline is '3'"),
        ([1] * 26, [[1] * 26], {}, "up to 25 classifiers"),
    ],
)
def test_optimal_cascade_rejects_invalid_outcomes(costs, success, options, message):
    with pytest.raises(InputError, match=message):
        optimal_cascade(costs, success, **options)
