"""Fixed-sequence testing: find the last value, in an order that was fixed in advance, that satisfies a constraint.

The values run from the safest to the riskiest, and the search stops where the constraint starts to fail. The order does
not depend on the tests, so the confidence level needs no correction for multiple testing.

Both searches take `values` (n_values,), a positive geometric sequence, and `compute_violation`, which is at most 0 for
a value that passes. They may return a value between two of `values`.
"""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from idkrun.arrays import Floats

# The sequence ends early after this many consecutive violations above `_SEVERE_VIOLATION`.
MAX_CONSECUTIVE_FAILURES = 4
_SEVERE_VIOLATION = 1  # As a fraction of the limit: the bound is more than twice the limit.
_REFINEMENT_STEP_COUNT = 8  # Subdivisions of the interval in which the violation crosses 0.
_SEARCH_POINTS_PER_VALUE = 4  # The resolution of the exponential search.


def run_fixed_sequence_test(values: Floats, compute_violation: Callable[[float], float]) -> float | None:
    """Test the decreasing `values` in order. Return the last that passes before the violation crosses 0, or None.

    The violations of adjacent values are noisy, because cross-validation selects different models for them. So the
    crossing is that of their isotonic regression, and it is then refined on a finer grid.
    """
    violation_by_value: dict[float, float] = {}
    consecutive_failure_count = 0
    for value in values:
        if value not in violation_by_value:
            violation_by_value[value] = compute_violation(value)
            is_severe = violation_by_value[value] > _SEVERE_VIOLATION
            consecutive_failure_count = consecutive_failure_count + 1 if is_severe else 0
        if consecutive_failure_count == MAX_CONSECUTIVE_FAILURES:
            break

    passing_count = _count_isotonic_passes(list(violation_by_value.values()))
    if 0 < passing_count < len(violation_by_value):
        refined_values = np.geomspace(values[passing_count - 1], values[passing_count], _REFINEMENT_STEP_COUNT + 1)
        refined_results = [(value, compute_violation(value)) for value in refined_values[1:-1]]
        violation_by_value = dict(sorted([*violation_by_value.items(), *refined_results], reverse=True))
        passing_count = _count_isotonic_passes(list(violation_by_value.values()))

    # The result must pass its own test too, and not only after smoothing.
    for value in reversed(list(violation_by_value)[:passing_count]):
        if violation_by_value[value] <= 0:
            return float(value)
    return None


def run_exponential_search(
    values: Floats, compute_violation: Callable[[float], float], initial_guess: float
) -> float | None:
    """Return the last value that passes, or None, where the violation is close enough to monotonic to skip values.

    Steps that double from `initial_guess` bracket the crossing, and bisection then locates it. `values` may increase
    or decrease.
    """
    grid = np.geomspace(values[0], values[-1], _SEARCH_POINTS_PER_VALUE * len(values))

    def is_failing(index: int) -> bool:
        """Test `grid[index]`. Indices before the grid pass and those after it fail, so a bracket always exists."""
        if index < 0:
            return False
        return index >= len(grid) or compute_violation(grid[index]) > 0

    current_index = int(np.abs(np.log(grid / initial_guess)).argmin())
    is_guess_failing = is_failing(current_index)
    step = -1 if is_guess_failing else 1
    while is_failing(current_index + step) == is_guess_failing:
        current_index += step
        step *= 2
    passing_index, failing_index = sorted((current_index, current_index + step))
    passing_index += bisect_left(range(passing_index + 1, failing_index), True, key=is_failing)
    return float(grid[passing_index]) if passing_index >= 0 else None


def _count_isotonic_passes(violations: list[float]) -> int:
    """Return how many values of the isotonic regression of `violations` are at most 0.

    That regression is the slope of the greatest convex minorant of the cumulative sum, so it crosses 0 at the last
    minimum of the cumulative sum.
    """
    cumulative_sums = np.cumsum([0, *violations])
    return len(violations) - int(cumulative_sums[::-1].argmin())
