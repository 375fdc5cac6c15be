"""The baseline for `idkrun sweep-lambda`: Algorithm 3 of the streams paper, compiled, simulating input by input."""

import numba
import numpy as np

from idkrun.arrays import Floats, Ints
from idkrun.cascades.optbuild import NO_PREDECESSOR, optbuild

MAX_CLASSIFIERS = 10
MAX_COST = 100


@numba.njit(error_model="numpy")
def simulate_policies(
    rng: np.random.Generator, equivalence_probability: float, scenario_count: int, input_count: int
) -> tuple[float, float]:
    """Simulate the default policies on `scenario_count` random scenarios of `input_count` inputs each.

    `equivalence_probability` is λ. Return the mean response time of `opt`, and the mean total of all other simulated
    times. The total is returned so that the compiler cannot eliminate their computation.
    """
    opt_time = 0.0
    other_time = 0.0
    deque = np.empty((MAX_CLASSIFIERS, 4))
    predecessors = np.empty(MAX_CLASSIFIERS, np.int64)
    conditional_success = np.empty(MAX_CLASSIFIERS)
    cascade = np.empty(MAX_CLASSIFIERS, np.int64)
    for _ in range(scenario_count):
        classifier_count = int(rng.integers(1, MAX_CLASSIFIERS + 1))
        costs = np.sort(rng.integers(0, MAX_COST + 1, classifier_count)).astype(np.float64)
        success = np.append(np.sort(rng.random(classifier_count - 1)), 1.0)
        all_classifiers = np.arange(classifier_count)

        start = _build_cascade(costs, success, classifier_count, deque, predecessors, cascade)
        static_cascade = cascade[start:].copy()
        static_length = len(static_cascade)
        static_costs = costs[static_cascade]
        static_positions = np.arange(static_length)

        # `boundary` indexes all classifiers, and `static_boundary` indexes the static cascade.
        previous_boundary = 0
        previous_static_boundary = 0
        for input_index in range(input_count):
            boundary = previous_boundary
            static_boundary = previous_static_boundary
            if input_index == 0 or rng.random() >= equivalence_probability:
                difficulty = rng.random()
                boundary = 0
                while success[boundary] <= difficulty:
                    boundary += 1
                static_boundary = 0
                while static_cascade[static_boundary] < boundary:
                    static_boundary += 1

            # `opt` rebuilds the cascade from the success rates conditional on the previous boundary.
            for index in range(classifier_count):
                success_if_equivalent = 1.0 if index >= previous_boundary else 0.0
                independent_term = (1 - equivalence_probability) * success[index]
                conditional_success[index] = independent_term + equivalence_probability * success_if_equivalent
            start = _build_cascade(costs, conditional_success, classifier_count, deque, predecessors, cascade)
            response_time, exploration_time = _run_cascade(costs, cascade, start, boundary)
            opt_time += response_time
            other_time += exploration_time

            # The oracle runs only the boundary classifier.
            other_time += costs[boundary]

            # `boundary` runs all classifiers from the previous boundary.
            other_time += sum(_run_cascade(costs, all_classifiers, previous_boundary, boundary))

            # `opt-static` is `opt` restricted to the classifiers of the static cascade.
            for position in range(static_length):
                conditional_success[position] = conditional_success[static_cascade[position]]
            start = _build_cascade(static_costs, conditional_success, static_length, deque, predecessors, cascade)
            other_time += sum(_run_cascade(static_costs, cascade, start, static_boundary))

            # `skip` is simulated at every skip factor. The largest factor is `first`.
            for skip_factor in range(static_length):
                start = max(0, previous_static_boundary - skip_factor)
                other_time += sum(_run_cascade(static_costs, static_positions, start, static_boundary))

            previous_boundary = boundary
            previous_static_boundary = static_boundary
    total_input_count = scenario_count * input_count
    return opt_time / total_input_count, other_time / total_input_count


@numba.njit(inline="always")
def _build_cascade(
    costs: Floats, success: Floats, classifier_count: int, deque: Floats, predecessors: Ints, cascade: Ints
) -> int:
    """Write the optimal cascade of the first `classifier_count` classifiers to the end of `cascade`.

    Return the position of its first classifier. `deque` and `predecessors` are work arrays of `optbuild`.
    """
    optbuild(costs, success, classifier_count, deque, predecessors)
    start = len(cascade)
    classifier = classifier_count - 1
    while classifier != NO_PREDECESSOR:
        start -= 1
        cascade[start] = classifier
        classifier = predecessors[classifier]
    return start


@numba.njit(inline="always")
def _run_cascade(costs: Floats, cascade: Ints, start: int, boundary: int) -> tuple[float, float]:
    """Return the response time and the exploration time of `cascade[start:]` on an input with `boundary`.

    Exploration identifies the boundary by bisection (line 8 of Algorithm 3).
    """
    position = start
    low = 0
    response_time = costs[cascade[position]]
    while cascade[position] < boundary:
        low = cascade[position] + 1
        position += 1
        response_time += costs[cascade[position]]

    high = cascade[position]
    exploration_time = 0.0
    while low < high:
        middle = (low + high) // 2
        exploration_time += costs[middle]
        if middle >= boundary:
            high = middle
        else:
            low = middle + 1
    return response_time, exploration_time
