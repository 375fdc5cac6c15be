"""The shift test: CUSUM tests on what the strategy's own model calls show, so that it needs no audit.

Each valid output of a model is a Bernoulli trial for each event in `dtypes`: a deferral, a score above each calibration
knot, and each label. Each event has two CUSUMs, for a rise and for a fall of its rate. They advance once per window of
inputs, by the sum of the window's log-likelihood ratios. Outputs may be correlated, so the sum is divided by the larger
of the design effects on the trace and on the served inputs.
"""

import math

import numpy as np

from idkrun.arrays import Floats, Ints
from idkrun.jit import compile_kernel
from idkrun.streams.rule.bit_masks import has_bit
from idkrun.streams.rule.dtypes import (
    DEFERRAL_EVENT,
    EVENT_COUNT,
    FIRST_CONFIDENCE_EVENT,
    FIRST_LABEL_EVENT,
    KNOT_COUNT,
    LABEL_BIN_COUNT,
    OUTPUT_EVENT,
    Record,
    StructuredArray,
)

WINDOW_LENGTH = 256  # In inputs. An update costs about as much as classifying five inputs.

# Each CUSUM raises a false alarm at most once in 10^8 outputs (Lorden, 1971), and a model has fewer than 100.
SHIFT_THRESHOLD = math.log(1e8)
# An alarm ends when its CUSUM is back at 0. The cap, relative to the threshold, bounds the time that this takes.
_CAP_FACTOR = 2.0
# The alternative hypothesis multiplies or divides the odds of an event. A factor under about 1.8 raises no alarm.
_ODDS_RATIO = 3.0
# A score that equals a knot in the trace may exceed it in production, by its rounding to single precision.
_SCORE_TOLERANCE = 1e-6
# A CUSUM needs at least this many inputs to reach its threshold, so that one burst raises no alarm, and as many to fall
# from its cap. During an alarm this limit replaces the design effect, which would delay the recovery.
_MIN_SHIFT_LENGTH = 1000
# The design effect of the served inputs is a moving average over this many windows. Each term is clipped at this
# multiple of the average, which chance exceeds in 0.3% of the windows.
_DISPERSION_WINDOW_COUNT = 50
_MAX_DISPERSION_RATIO = 9.0

# The two tests of one event of one model. An axis of length 2 is for a rise and a fall.
SHIFT_TEST_DTYPE = np.dtype(
    [
        # From `compute_shift_increments`.
        ("increments", "f8", (2, 2)),
        # The inverse of the design effect on the trace.
        ("max_weight", "f8"),
        ("cusums", "f8", 2),
        ("alarms", "i1", 2),
        # The design effect on the served inputs, and the number of terms in that average.
        ("dispersion", "f8"),
        ("difference_count", "i8"),
        # The previous window's outputs, and those with the event.
        ("previous_output_count", "i8"),
        ("previous_present_count", "i8"),
    ],
    align=True,
)


def compute_shift_increments(min_rates: Floats, max_rates: Floats) -> Floats:
    """Return the log-likelihood ratios (..., EVENT_COUNT, 2, 2).

    The axes are the event; a rise above `max_rates` or a fall below `min_rates`; and an output without or with the
    event. The arguments are (..., EVENT_COUNT).
    """
    null_rates = np.stack([max_rates, min_rates], axis=-1)
    odds_ratios = np.array([_ODDS_RATIO, 1 / _ODDS_RATIO])
    absent_increments = -np.log1p(null_rates * (odds_ratios - 1))
    present_increments = absent_increments + np.log(odds_ratios)
    return np.stack([absent_increments, present_increments], axis=-1)


@compile_kernel(_nrt=False)
def find_label_bin(rule: Record, label: int) -> int:
    """Return the bin of the label code `label`. The labels that `rule` does not name share one."""
    return min(label, rule.label_count, LABEL_BIN_COUNT - 1)


@compile_kernel(_nrt=False)
def count_output_events(
    rule: Record, event_counts: Ints, model_index: int, label: int, score: float, is_deferral: bool
) -> None:
    """Add one valid output of model `model_index` to its `event_counts` (EVENT_COUNT,)."""
    event_counts[OUTPUT_EVENT] += 1
    event_counts[DEFERRAL_EVENT] += is_deferral
    event_counts[FIRST_LABEL_EVENT + find_label_bin(rule, label)] += 1
    for knot_index in range(KNOT_COUNT):
        knot = rule.calibration_scores[model_index, knot_index]
        event_counts[FIRST_CONFIDENCE_EVENT + knot_index] += score > knot + _SCORE_TOLERANCE * abs(knot)


@compile_kernel(_nrt=False)
def count_trace_events(
    rules: StructuredArray,
    outcomes: StructuredArray,
    predictions: Ints,
    confidences: Floats,
    window_indices: Ints,
    event_counts: Ints,
) -> None:
    """Add the strategy's outputs in `outcomes` (n_rows,) to `event_counts` (n_windows, n_models, EVENT_COUNT).

    `rules` has the shape (1,), `predictions` and `confidences` are (n_models, n_rows), and `window_indices` (n_rows,)
    gives each row's window.
    """
    for row in range(len(outcomes)):
        outcome = outcomes[row]
        for model_index in range(event_counts.shape[1]):
            label = predictions[model_index, row]
            if has_bit(outcome.evaluated_mask & ~outcome.audit_only_mask, model_index) and label >= 0:
                counts = event_counts[window_indices[row], model_index]
                is_deferral = model_index != outcome.last_model
                count_output_events(rules[0], counts, model_index, label, confidences[model_index, row], is_deferral)


def create_shift_tests(min_rates: Floats, max_rates: Floats, weights: Floats) -> StructuredArray:
    """Return the initial `SHIFT_TEST_DTYPE` records (n_models, EVENT_COUNT), for arguments of that shape."""
    tests = np.zeros(weights.shape, SHIFT_TEST_DTYPE)
    tests["increments"] = compute_shift_increments(min_rates, max_rates)
    tests["max_weight"] = weights
    tests["dispersion"] = 1
    return tests


@compile_kernel(_nrt=False)
def _update_dispersion(test: Record, present_count: int, output_count: int) -> None:
    """Update `test.dispersion` with the chi-squared statistic of this window's rate against the previous window's.

    Successive differences show the variance that bursts cause, whereas a lasting shift enters only one of them.
    """
    total_count = output_count + test.previous_output_count
    pooled_rate = (present_count + test.previous_present_count) / total_count
    if test.previous_output_count > 0 and 0 < pooled_rate < 1:
        difference = present_count / output_count - test.previous_present_count / test.previous_output_count
        variance = pooled_rate * (1 - pooled_rate) * total_count / (output_count * test.previous_output_count)
        statistic = min(difference**2 / variance, _MAX_DISPERSION_RATIO * max(test.dispersion, 1.0))
        test.difference_count = min(test.difference_count + 1, _DISPERSION_WINDOW_COUNT)
        test.dispersion += (statistic - test.dispersion) / (test.difference_count + 1)
    test.previous_present_count = present_count
    test.previous_output_count = output_count


@compile_kernel(_nrt=False)
def update_shift_tests(tests: StructuredArray, event_counts: Ints) -> tuple[int, int]:
    """Advance `tests` (n_models, EVENT_COUNT) by one window, and zero its `event_counts`, which has the same axes.

    Returns:
        The number of alarms that turned on, and the number that turned off.
    """
    max_output_count = 0
    for model_index in range(len(tests)):
        max_output_count = max(max_output_count, event_counts[model_index, OUTPUT_EVENT])
    max_increment = SHIFT_THRESHOLD * max_output_count / _MIN_SHIFT_LENGTH

    raised_count = 0
    cleared_count = 0
    for model_index in range(len(tests)):
        output_count = event_counts[model_index, OUTPUT_EVENT]
        if output_count == 0:
            continue
        for event in range(EVENT_COUNT):
            test = tests[model_index, event]
            present_count = event_counts[model_index, event]
            event_counts[model_index, event] = 0
            _update_dispersion(test, present_count, output_count)
            weight = min(test.max_weight, 1 / max(test.dispersion, 1.0))
            for direction in range(2):
                increment = present_count * test.increments[direction, 1]
                increment += (output_count - present_count) * test.increments[direction, 0]
                if test.alarms[direction]:
                    increment = min(max(increment, -_CAP_FACTOR * max_increment), _CAP_FACTOR * max_increment)
                else:
                    increment = min(weight * increment, max_increment)
                cusum = test.cusums[direction] + increment
                test.cusums[direction] = min(max(cusum, 0.0), _CAP_FACTOR * SHIFT_THRESHOLD)
                if test.alarms[direction] and cusum <= 0.0:
                    test.alarms[direction] = False
                    cleared_count += 1
                elif not test.alarms[direction] and cusum >= SHIFT_THRESHOLD:
                    test.alarms[direction] = True
                    raised_count += 1
    return raised_count, cleared_count
