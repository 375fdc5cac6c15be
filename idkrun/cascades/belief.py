"""The `no-explore` policy: nothing runs after the first success, so it keeps a belief state over the boundary.

This is a partially observable Markov decision process. The action is a cascade, and the observation is the interval of
boundaries between its last IDK and its first success. The value of a cascade therefore depends on the information that
it yields as well as on its cost.

Point-based value iteration (Pineau, Gordon and Thrun, 2003) computes a few dozen alpha vectors. Each belongs to one
cascade, and holds for each boundary the cost-to-go: the time of this input and of all later ones. For every input, the
policy runs the cascade of the alpha vector with the lowest expected cost-to-go under the exact belief state.
"""

from collections.abc import Iterable

import numpy as np

from idkrun.arrays import Floats, Ints
from idkrun.cascades.scenarios import Scenarios
from idkrun.jit import compile_kernel

_MAX_BELIEF_POINTS = 128
_MIN_BELIEF_DISTANCE = 0.03  # A new belief point must exceed this L1 distance from every existing one.
_ROUND_COUNT = 5  # Each round expands the set of belief points, and then backs up the alpha vectors.
_EXPANSION_INPUT_COUNT = 200  # Length of the simulated stream that expands the set.
_BACKUPS_PER_ROUND = 3  # Each backup extends the horizon by one input.
_PROBABILITY_FLOOR = 1e-12  # Added to each belief entry, so that no boundary is excluded permanently.
_IMPROVEMENT_FACTOR = 1 - 1e-12  # A cascade must be cheaper by more than rounding error to replace another.
_GOLDEN_RATIO_FRACTION = 0.6180339887498949  # Its multiples modulo 1 are a low-discrepancy sequence on [0, 1).

# `alpha_vectors` has shape (_FIELD_COUNT, n_boundaries, n_vectors). For an input with a given boundary, the fields are
# the cost-to-go, the response time, and the first and last boundary that are consistent with the observation.
_FIELD_COUNT = 4
_COST_TO_GO, _RESPONSE_TIME, _INTERVAL_LOW, _INTERVAL_HIGH = range(_FIELD_COUNT)

# Columns of the statistics that are accumulated for each stream.
_TOTAL_TIME, _MAX_TIME = range(2)


def evaluate_no_explore_policy(pool: Scenarios, boundary_chunks: Iterable[Ints]) -> Floats:
    """Return the total response time, total execution time and maximum execution time, with shape (n_scenarios, 3).

    `boundary_chunks` yields consecutive parts (n_scenarios, n_inputs) of each scenario's stream of boundaries over
    `pool`. The two totals are equal, because this policy never explores.
    """
    alpha_vectors = [
        _run_value_iteration(
            pool.costs[scenario, :size], pool.boundary_probabilities[scenario, :size], pool.transitions[scenario]
        )
        for scenario, size in enumerate(pool.sizes)
    ]
    beliefs = pool.boundary_probabilities.copy()
    statistics = np.zeros((len(pool), 2))
    for boundaries in boundary_chunks:
        for scenario in range(len(pool)):
            _simulate_stream(
                alpha_vectors[scenario],
                pool.transitions[scenario],
                boundaries[scenario],
                beliefs[scenario],
                statistics[scenario],
            )
    return statistics[:, [_TOTAL_TIME, _TOTAL_TIME, _MAX_TIME]]


@compile_kernel
def _simulate_stream(
    alpha_vectors: Floats, transitions: Floats, boundaries: Ints, belief: Floats, statistics: Floats
) -> None:
    """Classify one input for each of `boundaries` (n_inputs,), and update `belief` and `statistics` in place."""
    expected_costs = np.empty(alpha_vectors.shape[2])
    prior = np.empty(alpha_vectors.shape[1])
    for boundary in boundaries:
        response_time = _simulate_input(alpha_vectors, transitions, boundary, belief, expected_costs, prior)
        statistics[_TOTAL_TIME] += response_time
        statistics[_MAX_TIME] = max(statistics[_MAX_TIME], response_time)


@compile_kernel(inline="always")
def _simulate_input(
    alpha_vectors: Floats, transitions: Floats, boundary: int, belief: Floats, expected_costs: Floats, prior: Floats
) -> float:
    """Return the response time of an input with `boundary`, and advance `belief` (n_boundaries,) to the next input.

    `expected_costs` (n_vectors,) and `prior` (n_boundaries,) are scratch buffers.
    """
    _, size, vector_count = alpha_vectors.shape
    for vector in range(vector_count):
        expected_costs[vector] = 0.0
    for j in range(size):
        probability = belief[j] + _PROBABILITY_FLOOR
        prior[j] = probability
        belief[j] = 0.0
        for vector in range(vector_count):
            expected_costs[vector] += probability * alpha_vectors[_COST_TO_GO, j, vector]
    best_vector = 0
    for vector in range(vector_count):
        if expected_costs[vector] < expected_costs[best_vector]:
            best_vector = vector

    # Condition on the observed interval by Bayes' rule, and then apply one step of Ψ.
    low = int(alpha_vectors[_INTERVAL_LOW, boundary, best_vector])
    high = int(alpha_vectors[_INTERVAL_HIGH, boundary, best_vector])
    interval_probability = 0.0
    for b in range(low, high + 1):
        interval_probability += prior[b]
    for b in range(low, high + 1):
        posterior = prior[b] / interval_probability
        for j in range(size):
            belief[j] += posterior * transitions[b, j]
    return alpha_vectors[_RESPONSE_TIME, boundary, best_vector]


@compile_kernel
def _run_value_iteration(costs: Floats, initial_belief: Floats, transitions: Floats) -> Floats:
    """Return the alpha vectors of one scenario, whose first input has `initial_belief` (n_boundaries,)."""
    size = len(costs)
    # The first belief points are `initial_belief` and rows of Ψ, which are the beliefs of a policy that knows the
    # previous boundary. The rows are subsampled if they would fill more than half of the set.
    belief_points = np.empty((_MAX_BELIEF_POINTS, size))
    point_count = min(size + 1, _MAX_BELIEF_POINTS // 2)
    for j in range(size):
        belief_points[0, j] = initial_belief[j]
        for point in range(1, point_count):
            previous_boundary = (point - 1) * size // (point_count - 1)
            belief_points[point, j] = transitions[previous_boundary, j]

    alpha_vectors = np.zeros((_FIELD_COUNT, size, 1))
    for round_index in range(_ROUND_COUNT):
        if round_index > 0:
            point_count = _expand_belief_points(alpha_vectors, transitions, belief_points, point_count)
        for _ in range(_BACKUPS_PER_ROUND):
            alpha_vectors = _apply_bellman_backup(costs, transitions, belief_points[:point_count], alpha_vectors)
    return alpha_vectors


@compile_kernel
def _expand_belief_points(alpha_vectors: Floats, transitions: Floats, belief_points: Floats, point_count: int) -> int:
    """Append to `belief_points[:point_count]` the new beliefs reached on a simulated stream, and return the count."""
    size = alpha_vectors.shape[1]
    belief = belief_points[0].copy()
    expected_costs = np.empty(alpha_vectors.shape[2])
    prior = np.empty(size)
    for input_index in range(_EXPANSION_INPUT_COUNT):
        if point_count == len(belief_points):
            break
        # Sample the boundary from `belief` by inversion, with a quasi-random number.
        uniform = (input_index + 1) * _GOLDEN_RATIO_FRACTION % 1
        boundary = 0
        while boundary < size - 1 and uniform >= belief[boundary]:
            uniform -= belief[boundary]
            boundary += 1
        _simulate_input(alpha_vectors, transitions, boundary, belief, expected_costs, prior)
        for j in range(size):
            belief_points[point_count, j] = belief[j]
        if _is_distinct_row(belief_points, point_count, _MIN_BELIEF_DISTANCE):
            point_count += 1
    return point_count


@compile_kernel
def _is_distinct_row(rows: Floats, row_index: int, tolerance: float) -> bool:
    """Return whether the L1 distance from `rows[row_index]` to every earlier row exceeds `tolerance`."""
    for earlier_index in range(row_index):
        distance = 0.0
        for column in range(rows.shape[1]):
            distance += abs(rows[row_index, column] - rows[earlier_index, column])
        if distance <= tolerance:
            return False
    return True


@compile_kernel
def _apply_bellman_backup(costs: Floats, transitions: Floats, belief_points: Floats, alpha_vectors: Floats) -> Floats:
    """Return the alpha vectors for a horizon one input longer: the best at each belief point, without duplicates."""
    _, size, vector_count = alpha_vectors.shape
    # `future_costs[b, vector]` is the vector's expected cost-to-go from the next input, if this input has boundary b.
    future_costs = np.zeros((size, vector_count))
    for b in range(size):
        for j in range(size):
            for vector in range(vector_count):
                future_costs[b, vector] += transitions[b, j] * alpha_vectors[_COST_TO_GO, j, vector]

    cumulative_costs = np.zeros((size + 1, vector_count))
    min_costs = np.empty(size + 1)
    interval_starts = np.empty(size, np.int64)
    candidates = np.empty((_FIELD_COUNT, len(belief_points), size))
    distinct_count = 0
    for belief in belief_points:
        _find_optimal_cascade(costs, belief, future_costs, cumulative_costs, min_costs, interval_starts)
        _write_alpha_vector(costs, future_costs, cumulative_costs, interval_starts, candidates, distinct_count)
        if _is_distinct_row(candidates[_COST_TO_GO], distinct_count, 0.0):
            distinct_count += 1

    new_vectors = np.empty((_FIELD_COUNT, size, distinct_count))
    for field in range(_FIELD_COUNT):
        for j in range(size):
            for vector in range(distinct_count):
                new_vectors[field, j, vector] = candidates[field, vector, j]
    return new_vectors


@compile_kernel(inline="always")
def _find_optimal_cascade(
    costs: Floats,
    belief: Floats,
    future_costs: Floats,
    cumulative_costs: Floats,
    min_costs: Floats,
    interval_starts: Ints,
) -> None:
    """Solve Equation 2 under `belief`, with the lowest future cost after each observation added to its term.

    Args:
        costs: The execution times, (n_boundaries,).
        belief: The probability of each boundary, (n_boundaries,).
        future_costs: Each alpha vector's cost-to-go from the next input, by boundary, (n_boundaries, n_vectors).
        cumulative_costs: Output, (n_boundaries + 1, n_vectors). Row j sums `belief` times `future_costs` over the
            boundaries below j. Row 0 must be zero on entry.
        min_costs: Scratch buffer for the f_i of Equation 2, (n_boundaries + 1,).
        interval_starts: Output, (n_boundaries,). In the best cascade that ends with classifier i, that classifier is
            the first to succeed for the boundaries from `interval_starts[i]` to i.
    """
    size, vector_count = future_costs.shape
    for j in range(size):
        min_costs[j + 1] = np.inf
        interval_starts[j] = 0
        for vector in range(vector_count):
            cumulative_costs[j + 1, vector] = cumulative_costs[j, vector] + belief[j] * future_costs[j, vector]
    min_costs[0] = 0.0
    reach_probability = 1.0  # The probability that the boundary is at least `start`.
    for start in range(size):
        for i in range(start, size):
            future_cost = np.inf
            for vector in range(vector_count):
                future_cost = min(future_cost, cumulative_costs[i + 1, vector] - cumulative_costs[start, vector])
            total_cost = min_costs[start] + reach_probability * costs[i] + future_cost
            if total_cost < min_costs[i + 1] * _IMPROVEMENT_FACTOR:
                min_costs[i + 1] = total_cost
                interval_starts[i] = start
        reach_probability = max(reach_probability - belief[start], 0.0)


@compile_kernel(inline="always")
def _write_alpha_vector(
    costs: Floats, future_costs: Floats, cumulative_costs: Floats, interval_starts: Ints, candidates: Floats, row: int
) -> None:
    """Write the alpha vector of the cascade from `_find_optimal_cascade` into `candidates[:, row]`.

    `candidates` has shape (_FIELD_COUNT, n_belief_points, n_boundaries).
    """
    size, vector_count = future_costs.shape
    for j in range(size):
        candidates[_COST_TO_GO, row, j] = 0.0
        candidates[_RESPONSE_TIME, row, j] = 0.0
    high = size - 1
    while high >= 0:
        low = interval_starts[high]
        best_vector = 0
        for vector in range(vector_count):
            future_cost = cumulative_costs[high + 1, vector] - cumulative_costs[low, vector]
            best_future_cost = cumulative_costs[high + 1, best_vector] - cumulative_costs[low, best_vector]
            if future_cost < best_future_cost:
                best_vector = vector
        for j in range(low, high + 1):
            candidates[_COST_TO_GO, row, j] = future_costs[j, best_vector]
            candidates[_INTERVAL_LOW, row, j] = low
            candidates[_INTERVAL_HIGH, row, j] = high
        # Classifier `high` runs on every input whose boundary is at least `low`.
        for j in range(low, size):
            candidates[_COST_TO_GO, row, j] += costs[high]
            candidates[_RESPONSE_TIME, row, j] += costs[high]
        high = low - 1
