"""The two searches along a fixed sequence."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import isotonic_regression

from idkrun.validation.fixed_sequence import MAX_CONSECUTIVE_FAILURES, run_exponential_search, run_fixed_sequence_test

# The offset keeps every sum of violations away from 0, where the crossing would be ambiguous.
VIOLATIONS = st.lists(st.integers(-9, 9).map(lambda value: value / 10 + 0.0137), min_size=2, max_size=12)


@given(VIOLATIONS)
def test_fixed_sequence_test_stops_where_isotonic_regression_crosses_zero(violations):
    values = 2.0 ** -np.arange(len(violations))
    violation_by_value = dict(zip(values, violations, strict=True))

    result = run_fixed_sequence_test(values, lambda value: violation_by_value.get(value, 1e-9))

    passing_values = values[(isotonic_regression(violations).x <= 0) & (np.array(violations) <= 0)]
    assert result == (passing_values[-1] if len(passing_values) else None)


def test_fixed_sequence_test_ends_after_consecutive_severe_violations():
    tested_values = []

    def compute_violation(value):
        tested_values.append(value)
        return 1.5

    assert run_fixed_sequence_test(np.geomspace(10, 1, 14), compute_violation) is None
    assert len(tested_values) == MAX_CONSECUTIVE_FAILURES


@given(st.floats(0.5, 12), st.floats(0.5, 12))
def test_searches_return_value_just_above_monotonic_crossing(crossing, initial_guess):
    values = np.geomspace(10, 1, 14)

    def compute_violation(value):
        return (crossing - value) / 100

    results = [
        run_fixed_sequence_test(values, compute_violation),
        run_exponential_search(values, compute_violation, initial_guess),
    ]
    for result in results:
        if crossing > 10:
            assert result is None
        else:
            assert crossing <= result <= 1.05 * max(crossing, 1)
