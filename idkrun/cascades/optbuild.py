"""OptBuild (Algorithm 2): synthesis of the optimal cascade of contained classifiers, in linear time.

Equation 2 takes the minimum of the lines y_h(x) = f_h + (1 - P_h) x at x = C_i. A deque holds their lower envelope.
Classifiers are sorted weakest first, and every cascade ends with the last one.
"""

from typing import NamedTuple

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.jit import compile_kernel

NO_PREDECESSOR = -1  # The paper's dummy classifier K_0, which precedes the first classifier of a cascade.

# Each row of the deque is a line y_h. Its columns are f_h, 1 - P_h, the x_h from which the line is lowest, and h.
_LINE_FIELD_COUNT = 4
_INTERCEPT, _SLOPE, _BREAKPOINT, _CLASSIFIER = range(_LINE_FIELD_COUNT)


@compile_kernel(inline="always")
def optbuild(costs: Floats, success: Floats, size: int, deque: Floats, predecessors: Ints) -> float:
    """Run Algorithm 2 on the first `size` classifiers, and return the optimal expected time f_n.

    Return NaN if `costs` or `success` is not sorted or contains NaN. `deque` (size, 4) is a scratch buffer. On return,
    `predecessors` (size,) is a linked list of the cascade, from classifier `size - 1` back to `NO_PREDECESSOR`.
    """
    front = 0
    rear = 0
    deque[0, _INTERCEPT] = 0.0
    deque[0, _SLOPE] = 1.0
    deque[0, _BREAKPOINT] = 0.0
    deque[0, _CLASSIFIER] = NO_PREDECESSOR
    last_cost = costs[size - 1]
    min_time = last_cost  # The lower envelope at x = C_n.
    predecessors[size - 1] = NO_PREDECESSOR
    for i in range(size - 1):
        if not (costs[i] <= costs[i + 1] and success[i] <= success[i + 1]):
            return np.nan
        while front < rear and deque[front + 1, _BREAKPOINT] < costs[i]:
            front += 1
        f_i = deque[front, _INTERCEPT] + deque[front, _SLOPE] * costs[i]
        slope = 1.0 - success[i]

        # The new line has the smallest slope and x never exceeds C_n, so the line matters only if it is lowest at C_n.
        # This test also excludes the parallel lines of equal probabilities, which Lemma 4 does not cover.
        time_at_last_cost = f_i + slope * last_cost
        if time_at_last_cost >= min_time:
            continue
        min_time = time_at_last_cost
        predecessors[i] = int(deque[front, _CLASSIFIER])

        while True:
            x_i = (f_i - deque[rear, _INTERCEPT]) / (deque[rear, _SLOPE] - slope)
            if rear == front or x_i > deque[rear, _BREAKPOINT]:
                break
            rear -= 1
        rear += 1
        deque[rear, _INTERCEPT] = f_i
        deque[rear, _SLOPE] = slope
        deque[rear, _BREAKPOINT] = x_i
        deque[rear, _CLASSIFIER] = i
    predecessors[size - 1] = int(deque[rear, _CLASSIFIER])
    return min_time


@compile_kernel
def solve_sorted_collection(costs: Floats, success: Floats, order: Ints) -> tuple[int, float, float]:
    """Write the optimal cascade to the start of `order`, and return its length, expected time and worst-case time.

    All arrays have shape (n_classifiers,). The length is 0 unless `costs` and `success` are valid and sorted, and only
    the last classifier is deterministic. The caller must then validate and sort them.
    """
    size = len(costs)
    # `optbuild` checks the sorting, so checking the range of the end points avoids a separate pass.
    is_in_range = costs[0] >= 0 and costs[-1] < np.inf and success[0] >= 0 and success[-1] == 1
    if not is_in_range or (size > 1 and success[-2] == 1):
        return 0, 0.0, 0.0
    predecessors = np.empty(size, np.int64)
    expected_time = optbuild(costs, success, size, np.empty((size, _LINE_FIELD_COUNT)), predecessors)
    if np.isnan(expected_time):
        return 0, 0.0, 0.0

    length = 0
    classifier = size - 1
    while classifier != NO_PREDECESSOR:
        length += 1
        classifier = predecessors[classifier]
    classifier = size - 1
    for position in range(length - 1, -1, -1):
        order[position] = classifier
        classifier = predecessors[classifier]
    worst_case = 0.0
    for position in range(length):
        worst_case += costs[order[position]]
    return length, expected_time, worst_case


def solve_batch_optbuild(costs: Floats, success: Floats) -> Floats:
    """Return the optimal expected time of each sorted row of `costs` and `success` (n_collections, n_classifiers).

    Figure 5 measures the running time of this computation.
    """
    collection_count, size = costs.shape
    deque = np.empty((size, _LINE_FIELD_COUNT))
    predecessors = np.empty(size, np.int64)
    expected_times = np.empty(collection_count)
    _fill_expected_times(costs, success, deque, predecessors, expected_times)
    return expected_times


@compile_kernel(_nrt=False)
def _fill_expected_times(
    costs: Floats, success: Floats, deque: Floats, predecessors: Ints, expected_times: Floats
) -> None:
    for row in range(len(costs)):
        expected_times[row] = optbuild(costs[row], success[row], costs.shape[1], deque, predecessors)


class _UndominatedClassifiers(NamedTuple):
    """Scratch buffers (max_size,) for the classifiers of one scenario that cost less than every stronger one."""

    indices: Ints
    costs: Floats
    success: Floats


def build_optimal_cascades(costs: Floats, sizes: Ints, boundary_probabilities: Floats) -> Bools:
    """Return the mask of the optimal cascade for each boundary distribution (Algorithm 3, lines 4 and 5).

    `boundary_probabilities` and the result have shape (n_scenarios, n_rows, max_size), and each row of the former is a
    distribution over boundaries. `costs` and `sizes` are as in `Scenarios`; the costs need not be sorted.
    """
    max_size = costs.shape[1]
    undominated = _UndominatedClassifiers(np.empty(max_size, np.int64), np.empty(max_size), np.empty(max_size))
    deque = np.empty((max_size, _LINE_FIELD_COUNT))
    predecessors = np.empty(max_size, np.int64)
    cascade_masks = np.zeros(boundary_probabilities.shape, np.bool_)
    _fill_cascade_masks(costs, sizes, boundary_probabilities, undominated, deque, predecessors, cascade_masks)
    return cascade_masks


@compile_kernel(_nrt=False)
def _fill_cascade_masks(
    costs: Floats,
    sizes: Ints,
    boundary_probabilities: Floats,
    undominated: _UndominatedClassifiers,
    deque: Floats,
    predecessors: Ints,
    cascade_masks: Bools,
) -> None:
    """Write the result of `build_optimal_cascades` into `cascade_masks`, which must be False on entry."""
    scenario_count, row_count, _ = boundary_probabilities.shape
    kept_indices, kept_costs, kept_success = undominated
    for scenario in range(scenario_count):
        size = sizes[scenario]
        kept_count = 0
        for classifier in range(size):
            # This classifier dominates each weaker one that costs at least as much.
            while kept_count > 0 and kept_costs[kept_count - 1] >= costs[scenario, classifier]:
                kept_count -= 1
            kept_indices[kept_count] = classifier
            kept_costs[kept_count] = costs[scenario, classifier]
            kept_count += 1

        for row in range(min(row_count, size)):
            cumulative_probability = 0.0
            position = 0
            for classifier in range(size):
                cumulative_probability += boundary_probabilities[scenario, row, classifier]
                kept_success[position] = min(cumulative_probability, 1.0)
                if kept_indices[position] == classifier:
                    position += 1
            optbuild(kept_costs, kept_success, kept_count, deque, predecessors)
            position = kept_count - 1
            while position != NO_PREDECESSOR:
                cascade_masks[scenario, row, kept_indices[position]] = True
                position = predecessors[position]
