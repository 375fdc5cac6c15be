"""Naive reference implementations of the streams paper's algorithms, and Hypothesis strategies for their edge cases."""

from functools import cache
from itertools import combinations, pairwise, permutations
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from idkrun.cascades.dependence import build_lambda_transitions
from idkrun.cascades.scenarios import Scenarios

FIGURE_2_COSTS = np.array([1.0, 11, 100, 200])
FIGURE_2_SUCCESS = np.array([0.1, 0.2, 0.9, 1])

COST_STRATEGY = st.one_of(
    st.integers(0, 6).map(float), st.floats(0, 100), st.floats(-3, 6).map(lambda exponent: 10**exponent)
)
PROBABILITY_STRATEGY = st.one_of(st.sampled_from([0.0, 0.25, 0.5, 1.0]), st.floats(0, 1))


class ScenarioArrays(NamedTuple):
    """One scenario, weakest classifier first and without padding."""

    costs: np.ndarray
    success: np.ndarray
    transitions: np.ndarray


class SimulatedInput(NamedTuple):
    """The result of classifying one input and exploring for its boundary."""

    response_time: float
    execution_time: float
    boundary: int


@st.composite
def draw_collection(draw, max_size=7):
    """Draw costs and success probabilities in any order, with ties, zeros and dominated classifiers."""
    classifiers = draw(st.lists(st.tuples(COST_STRATEGY, PROBABILITY_STRATEGY), max_size=max_size - 1))
    deterministic_classifier = (draw(COST_STRATEGY), 1.0)
    costs, success = zip(*draw(st.permutations([*classifiers, deterministic_classifier])), strict=True)
    return np.array(costs), np.array(success)


@st.composite
def draw_transitions(draw, size):
    """Draw a transition matrix (size, size) with many zeros, so that it is often reducible or periodic."""
    row_strategy = st.lists(st.sampled_from([0, 0, 0, 1, 2, 7]), min_size=size, max_size=size).filter(any)
    weights = np.array(draw(st.lists(row_strategy, min_size=size, max_size=size)), float)
    return weights / weights.sum(axis=1, keepdims=True)


@st.composite
def draw_scenario(draw, max_size=6):
    """Draw `ScenarioArrays` in which only the last classifier is deterministic."""
    size = draw(st.integers(1, max_size))
    costs = np.array(draw(st.lists(st.integers(0, 40), min_size=size, max_size=size)), float)
    if draw(st.booleans()):
        costs = np.sort(costs)
    success_twentieths = draw(st.lists(st.integers(0, 19), min_size=size - 1, max_size=size - 1))
    success = np.array([*sorted(success_twentieths), 20]) / 20
    if draw(st.booleans()):
        return ScenarioArrays(costs, success, draw(draw_transitions(size)))
    lambdas = draw(st.lists(st.sampled_from([0, 0.3, 0.8, 1]), min_size=size, max_size=size))
    return ScenarioArrays(costs, success, build_lambda_transitions(success, np.array(lambdas)))


def make_scenario_batch(costs, success, transitions, copy_count=1):
    """Return `Scenarios` with `copy_count` copies of one scenario."""
    arrays = (costs, success, np.array(len(costs)), transitions)
    return Scenarios(*(np.repeat(array[None], copy_count, axis=0) for array in arrays))


def iter_subsets(items):
    """Yield every subset of `items` as a list, smallest first."""
    for length in range(len(items) + 1):
        yield from map(list, combinations(items, length))


def iter_gaps(cascade):
    """Yield (low, high) for each classifier of `cascade`: the boundaries for which it is the first to succeed."""
    for previous_classifier, classifier in pairwise([-1, *cascade]):
        yield previous_classifier + 1, classifier


def compute_expected_time(cascade, costs, success):
    """Return the expected response time of `cascade`, for contained classifiers."""
    expected_time = 0.0
    classified_probability = 0.0
    for classifier in cascade:
        expected_time += (1 - classified_probability) * costs[classifier]
        classified_probability = max(classified_probability, success[classifier])
    return expected_time


def compute_min_expected_time(costs, success, deadline=np.inf):
    """Return the lowest expected time of any cascade that always succeeds and meets `deadline`, by brute force."""
    weakest_first = sorted(range(len(costs)), key=lambda classifier: (success[classifier], costs[classifier]))
    return min(
        compute_expected_time(cascade, costs, success)
        for cascade in iter_subsets(weakest_first)
        if cascade and success[cascade[-1]] == 1 and sum(costs[cascade]) <= deadline
    )


def find_best_cascade(costs, success, pool):
    """Return the best cascade that ends with the last classifier of `pool`, by brute force. The shortest wins ties."""
    cascades = ([*prefix, pool[-1]] for prefix in iter_subsets(pool[:-1]))
    return min(cascades, key=lambda cascade: compute_expected_time(cascade, costs, success))


def compute_empirical_time(order, costs, success_mask, counts=None):
    """Return the mean response time of the cascade `order` on `success_mask` (n_rows, n_classifiers), row by row."""
    response_times = []
    for row in success_mask:
        response_time = 0
        for classifier in order:
            response_time += costs[classifier]
            if row[classifier]:
                break
        response_times.append(response_time)
    return np.average(response_times, weights=counts)


def compute_min_empirical_time(costs, success_mask, counts=None, deadline=np.inf):
    """Return the lowest mean response time over every order of every subset within `deadline`, or None if none is.

    If any classifier is deterministic, the subset must include one. Otherwise it must succeed on every row.
    """
    deterministic_mask = success_mask.all(axis=0)

    def is_complete(subset):
        if deterministic_mask.any():
            return deterministic_mask[subset].any()
        return success_mask[:, subset].any(axis=1).all()

    mean_times = [
        compute_empirical_time(order, costs, success_mask, counts)
        for subset in iter_subsets(range(len(costs)))
        if is_complete(subset) and sum(costs[subset]) <= deadline
        for order in permutations(subset)
    ]
    return min(mean_times, default=None)


def simulate_plan_on_outcomes(plan, costs, success_mask):
    """Return the mean response and execution time of Algorithm 3 on `success_mask`, which need not be contained."""
    total_response_time = 0
    total_exploration_time = 0
    boundary = 0
    for row in success_mask:
        cascade = plan.cascade_by_boundary[boundary].order
        probes = plan.probes_by_boundary[boundary]
        low = 0
        for boundary in cascade:
            total_response_time += costs[boundary]
            if row[boundary]:
                break
            low = boundary + 1
        for probe in probes:
            if low <= probe < boundary:
                total_exploration_time += costs[probe]
                if row[probe]:
                    boundary = probe
                else:
                    low = probe + 1
    return total_response_time / len(success_mask), (total_response_time + total_exploration_time) / len(success_mask)


def sample_autocorrelated_outcomes(rng, success, single_lambda, input_count):
    """Return a success mask (input_count, len(success) + 1) of independent classifiers and a deterministic one.

    Each row repeats the previous row with probability `single_lambda`.
    """
    independent_rows = rng.random((input_count, len(success) + 1)) < [*success, 1]
    redrawn_mask = rng.random(input_count) >= single_lambda
    return independent_rows[np.maximum.accumulate(np.arange(input_count) * redrawn_mask)]


def compute_pair_frequencies(success, transitions):
    """Return the long-run joint distribution of consecutive boundaries, by repeated squaring of `transitions`."""
    # The lazy chain has the same long-run distribution, and is aperiodic.
    lazy_chain = (np.eye(len(success)) + transitions) / 2
    for _ in range(60):
        lazy_chain = lazy_chain @ lazy_chain
        lazy_chain /= lazy_chain.sum(axis=1, keepdims=True)
    long_run_distribution = np.diff(success, prepend=0) @ lazy_chain
    return long_run_distribution[:, None] * transitions


def compute_pool_time(costs, pair_frequencies, pool):
    """Return the long-run response time when the best cascade from `pool` runs after each of its boundaries."""
    total_time = 0.0
    for low, high in iter_gaps(pool):
        next_frequencies = pair_frequencies[low : high + 1].sum(axis=0)
        frequency = next_frequencies.sum()
        if frequency > 0:
            success = np.cumsum(next_frequencies) / frequency
            total_time += frequency * compute_expected_time(find_best_cascade(costs, success, pool), costs, success)
    return total_time


def compute_min_search_time(costs, probabilities, low, high, groups=None):
    """Return the lowest expected time, over every search tree, to locate a boundary from `low` to `high`.

    With `groups` (n_classifiers,), the search stops when all remaining boundaries have the same group.
    """

    @cache
    def search_interval(start, end):
        is_resolved = start == end if groups is None else groups[start] == groups[end]
        if is_resolved:
            return 0.0
        probability = sum(probabilities[start : end + 1])
        return min(
            probability * costs[probe] + search_interval(start, probe) + search_interval(probe + 1, end)
            for probe in range(start, end)
        )

    return search_interval(low, high)


def simulate_input(cascade, probes, costs, boundary):
    """Run `cascade` and then `probes` on an input with the true `boundary`, step by step."""
    response_time = 0.0
    low = 0
    for high in cascade:
        response_time += costs[high]
        if high >= boundary:
            break
        low = high + 1
    execution_time = response_time
    for probe in probes:
        if low <= probe < high:
            execution_time += costs[probe]
            if probe >= boundary:
                high = probe
            else:
                low = probe + 1
    return SimulatedInput(response_time, execution_time, high)


def build_reference_tables(costs, success, transitions):
    """Return each policy's cascade after each boundary, as the paper defines them for a single λ."""
    collection = list(range(len(costs)))
    static_cascade = find_best_cascade(costs, success, collection)
    conditional_success = np.cumsum(transitions, axis=1)
    # The position in the static cascade of the first classifier that succeeds, for each boundary.
    static_positions = np.searchsorted(static_cascade, collection).tolist()
    tables = {
        "first": [static_cascade] * len(costs),
        "boundary": [collection[boundary:] for boundary in collection],
    }
    for skip_factor in range(3):
        starts = [max(position - skip_factor, 0) for position in static_positions]
        tables[f"skip-{skip_factor}"] = [static_cascade[start:] for start in starts]
    tables["opt"] = [find_best_cascade(costs, conditional_success[boundary], collection) for boundary in collection]
    tables["opt-static"] = [
        find_best_cascade(costs, conditional_success[static_cascade[position]], static_cascade)
        for position in static_positions
    ]
    return tables
