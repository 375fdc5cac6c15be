"""The drift monitor: two CUSUM tests that compare served inputs with the trace that the policy was fitted on.

The persistence test detects a loss of label autocorrelation. While its alarm is on, the static cascade replaces the
primary strategy. The disagreement test runs on audits, where the reference model is called and compared with the
prediction. While its alarm is on, every input is audited and the reference model overrides the prediction.

The plain functions compute the tests' parameters at fit time, and the kernels run the tests. `output_shift` has a third
test, which needs no audits.
"""

import math

from idkrun.jit import compile_kernel
from idkrun.streams.rule.bit_masks import clear_bit, has_bit, set_bit
from idkrun.streams.rule.dtypes import Record
from idkrun.streams.rule.output_shift import find_label_bin
from idkrun.streams.sentinels import FAILED, NONE

AUDIT_COST_FRACTION = 0.04  # The fraction of a policy's cost that is spent on audits.
AUDIT_RATE_MULTIPLIER = 16  # Audits are this many times more frequent while the disagreement CUSUM is positive.

# A CUSUM test with the threshold log(n) raises a false alarm at most once in n steps on average (Lorden, 1971). The
# disagreement test takes one step per audit, and the persistence test one per input.
MIN_DISAGREEMENT_THRESHOLD = math.log(2000)
MIN_PERSISTENCE_THRESHOLD = math.log(200_000)

# A run of equal labels flags a model as stuck only if it spans enough inputs and also enough outputs, because a model
# that is rarely called may well return the same label twice.
MIN_STUCK_RUN_LENGTH = 50
MIN_STUCK_OUTPUT_COUNT = 12

# A faulty model causes about this many errors before the next audit. A lower number does not justify its cost.
_MIN_AUDIT_PERIOD = 150

# Audit intervals range from 0.5 to 1.5 periods. Multiples of the golden ratio never synchronize with periodic inputs.
_MIN_AUDIT_JITTER = 0.5
_MAX_AUDIT_JITTER = 1.5
_GOLDEN_RATIO_CONJUGATE = 0.6180339887498949

_MAX_AUDIT_INTERVAL = 1000  # However expensive the reference is, a faulty model is audited within this many inputs.
MAX_AUDIT_PERIOD = _MAX_AUDIT_INTERVAL / _MAX_AUDIT_JITTER

# One urgent audit in this many reserves no time, so that the strategy can run and its recovery can be detected.
_RECOVERY_PROBE_PERIOD = 4 * AUDIT_RATE_MULTIPLIER

# The alternative hypothesis of the persistence test: this fraction of the inputs is shuffled.
_SHUFFLED_FRACTION = 0.3

# The alternative hypothesis of the disagreement test: the odds are multiplied, with a minimum increase in the rate.
_DISAGREEMENT_ODDS_RATIO = 4
_MIN_DISAGREEMENT_INCREASE = 0.08
_MAX_FIT_DISAGREEMENT_RATE = 0.9  # Keeps the alternative rate below 1.

# Hysteresis of the disagreement alarm, relative to its threshold: the CUSUM's cap, and the level that ends the alarm.
# The cap is high, so that a chance run of agreements does not end an alarm whose cause remains.
DISAGREEMENT_CAP_FACTOR = 5.0
_DISAGREEMENT_RELEASE_FACTOR = 0.5


def compute_audit_period(audit_cost: float, mean_cost: float, max_period: float) -> float:
    """Return the number of inputs per audit at which `audit_cost` amounts to `AUDIT_COST_FRACTION` of `mean_cost`.

    The result is at most `max_period`.
    """
    period = audit_cost / (AUDIT_COST_FRACTION * mean_cost) if mean_cost else math.inf
    return min(max(period, _MIN_AUDIT_PERIOD), max_period)


def compute_persistence_increments(repeat_rate: float, shuffled_repeat_rate: float) -> tuple[float, float]:
    """Return the persistence test's log-likelihood ratios for a changed label and for a repeated label.

    The null hypothesis is the `repeat_rate` of the fitted trace. The alternative is a partly shuffled stream, where a
    fully shuffled one has `shuffled_repeat_rate`. A test that is tuned for a small change detects a large one sooner.
    """
    alternative_rate = repeat_rate - _SHUFFLED_FRACTION * max(repeat_rate - shuffled_repeat_rate, 0)
    change_increment = math.log((1 - alternative_rate) / (1 - repeat_rate))
    repeat_increment = math.log(alternative_rate / repeat_rate)
    return change_increment, repeat_increment


def compute_disagreement_increments(disagreement_rate: float) -> tuple[float, float]:
    """Return the disagreement test's log-likelihood ratios for a disagreement and for an agreement.

    The null hypothesis is the `disagreement_rate` of the fitted trace. The alternative has four times its odds, and is
    at least 8 percentage points higher. The test still detects an increase of half that size.
    """
    null_rate = min(disagreement_rate, _MAX_FIT_DISAGREEMENT_RATE)
    rate_at_odds_ratio = _DISAGREEMENT_ODDS_RATIO * null_rate / (1 + (_DISAGREEMENT_ODDS_RATIO - 1) * null_rate)
    alternative_rate = max(rate_at_odds_ratio, null_rate + _MIN_DISAGREEMENT_INCREASE)
    disagreement_increment = math.log(alternative_rate / null_rate)
    agreement_increment = math.log((1 - alternative_rate) / (1 - null_rate))
    return disagreement_increment, agreement_increment


@compile_kernel(_nrt=False)
def _add_persistence_increment(rule: Record, test_state: Record, increment: float) -> None:
    """Add `increment` to the persistence CUSUM of `test_state`, which is a stream state or the monitor state.

    The alarm turns on at `rule.persistence_threshold` and off at 0. While it is on, the CUSUM has a lower cap, which
    bounds the time to recovery.
    """
    cusum = test_state.persistence_cusum + increment
    if test_state.persistence_alarm:
        test_state.persistence_alarm = cusum > 0.0
    else:
        test_state.persistence_alarm = cusum >= rule.persistence_threshold
    max_cusum = MIN_PERSISTENCE_THRESHOLD if test_state.persistence_alarm else rule.persistence_threshold
    test_state.persistence_cusum = min(max(cusum, 0.0), max_cusum)


@compile_kernel(_nrt=False)
def update_persistence_cusum(rule: Record, state: Record, monitor: Record) -> None:
    """Test whether the current input repeats `state.previous_label`, for this stream and for all streams together.

    The current label must not depend on the previous prediction. So it is the first model output under the primary
    strategy, and the static cascade's prediction under the fallback.
    """
    current_label = state.predicted_label if state.is_fallback_active else state.first_label
    if state.previous_label != NONE and current_label != NONE:
        class_index = min(state.previous_label, rule.label_count)
        is_repeat = current_label == state.previous_label
        increment = rule.persistence_increments[int(state.is_fallback_active), class_index, int(is_repeat)]
        _add_persistence_increment(rule, state, increment)
        monitor.pending_persistence_increment += increment
    if state.is_fallback_active:
        monitor.fallback_input_count += 1


@compile_kernel(_nrt=False)
def apply_pooled_persistence_increment(rule: Record, monitor: Record) -> None:
    """Add the increments of all streams since the last start of an input to the monitor's CUSUM, as one sum.

    In a batch, the inputs whose label changed need the most models and finish last. Added one by one, their
    increments would look like a loss of autocorrelation.
    """
    if rule.is_stateful:
        _add_persistence_increment(rule, monitor, monitor.pending_persistence_increment)
        monitor.pending_persistence_increment = 0.0


@compile_kernel(_nrt=False)
def update_stuck_models(rule: Record, state: Record, monitor: Record) -> None:
    """Extend each model's run of equal labels with the strategy's outputs on the finished input.

    A model whose run exceeds `rule.max_run_lengths` is flagged as stuck, which shortens the interval to the next audit.
    """
    # Keep the earlier flags if the strategy had no valid output, or if its time went to an urgent audit.
    if state.last_model != NONE and state.reserved_mask == 0:
        monitor.stuck_model_mask = 0
    for model_index in range(rule.model_count):
        label = state.output_labels[model_index]
        if has_bit(state.evaluated_mask & ~state.audit_only_mask, model_index) and label != FAILED:
            if label != monitor.run_labels[model_index]:
                monitor.run_labels[model_index] = label
                monitor.run_starts[model_index] = monitor.finished_input_count
                monitor.run_output_counts[model_index] = 0
                monitor.stuck_model_mask = clear_bit(monitor.stuck_model_mask, model_index)
            monitor.run_output_counts[model_index] += 1
            run_length = monitor.finished_input_count - monitor.run_starts[model_index]
            output_count = monitor.run_output_counts[model_index]
            if run_length > rule.max_run_lengths[model_index] and output_count >= MIN_STUCK_OUTPUT_COUNT:
                monitor.stuck_model_mask = set_bit(monitor.stuck_model_mask, model_index)
                max_interval = 1.0 if monitor.disagreement_cusum > 0.0 else run_length / AUDIT_RATE_MULTIPLIER
                monitor.audit_interval = min(monitor.audit_interval, max_interval)


@compile_kernel(_nrt=False)
def update_disagreement_cusum(rule: Record, state: Record, monitor: Record) -> None:
    """Test whether the reference model's label in this audit differs from the prediction, or from a stuck model's."""
    reference_label = state.output_labels[rule.reference_model]
    if reference_label == monitor.reference_label:
        monitor.reference_run_length += 1
    else:
        monitor.reference_label = reference_label
        monitor.reference_run_length = 1

    # The reference model can be stuck too. If no other model is, its output is ignored.
    is_other_model_stuck = clear_bit(monitor.stuck_model_mask, rule.reference_model) != 0
    is_long_run = monitor.reference_run_length > rule.max_reference_run_length
    monitor.is_reference_stuck = is_long_run and not is_other_model_stuck
    if reference_label == FAILED or monitor.is_reference_stuck:
        return

    is_disagreement = state.predicted_label != NONE and state.predicted_label != reference_label
    label_bin = find_label_bin(rule, reference_label)
    monitor.audit_counts_by_label[label_bin] += 1
    monitor.disagreement_counts_by_label[label_bin] += is_disagreement
    for model_index in range(rule.model_count):
        if has_bit(monitor.stuck_model_mask, model_index) and monitor.run_labels[model_index] != reference_label:
            is_disagreement = True

    # An alarm must outlast a period in which the constant label of a stuck model happens to be correct. So the CUSUM
    # can rise above the threshold, and agreements do not lower it while that model is still stuck.
    was_alarm_on = monitor.disagreement_alarm
    is_cause_still_stuck = was_alarm_on and monitor.stuck_model_mask & monitor.stuck_model_mask_at_alarm != 0
    cusum = monitor.disagreement_cusum
    if is_disagreement:
        cusum += rule.disagreement_increments[0]
    elif not is_cause_still_stuck:
        cusum += rule.disagreement_increments[1]
    cusum = min(max(cusum, 0.0), DISAGREEMENT_CAP_FACTOR * rule.disagreement_threshold)
    monitor.disagreement_cusum = cusum

    threshold_factor = _DISAGREEMENT_RELEASE_FACTOR if was_alarm_on else 1.0
    monitor.disagreement_alarm = cusum >= rule.disagreement_threshold * threshold_factor
    if monitor.disagreement_alarm:
        if not was_alarm_on:
            monitor.alarm_count += 1
            monitor.stuck_model_mask_at_alarm = 0
        monitor.stuck_model_mask_at_alarm |= monitor.stuck_model_mask
    if cusum > 0.0:
        monitor.audit_interval = min(monitor.audit_interval, rule.audit_periods[0] / AUDIT_RATE_MULTIPLIER)


@compile_kernel(_nrt=False)
def schedule_audit(rule: Record, state: Record, monitor: Record) -> None:
    """Set `state.is_audit_due` for a new input and, if it is audited, the interval to the following audit."""
    monitor.started_input_count += 1
    audit_period = rule.audit_periods[int(state.is_fallback_active)]
    interval = min(monitor.audit_interval, _MAX_AUDIT_JITTER * audit_period)
    has_interval_elapsed = monitor.started_input_count - monitor.last_audit_input >= interval
    is_alarm_on = monitor.disagreement_alarm or monitor.is_shift_override_active
    state.is_audit_due = rule.reference_model != NONE and (is_alarm_on or has_interval_elapsed)
    if state.is_audit_due:
        monitor.audit_count += 1
        monitor.last_audit_input = monitor.started_input_count
        jitter = _MIN_AUDIT_JITTER + (monitor.audit_count * _GOLDEN_RATIO_CONJUGATE) % 1.0
        monitor.audit_interval = audit_period * jitter
        if monitor.disagreement_cusum > 0.0:
            monitor.audit_interval /= AUDIT_RATE_MULTIPLIER


@compile_kernel(_nrt=False)
def reserve_audit_time(rule: Record, state: Record, monitor: Record) -> None:
    """Deduct the worst-case time of the reference model's dependency chain from `state.time_left`, if urgent.

    An audit is urgent during a disagreement alarm, or while a model is stuck. Without the reservation, the strategy
    could use up the time until the deadline and prevent every audit.
    """
    is_urgent = monitor.disagreement_alarm or monitor.stuck_model_mask != 0
    is_recovery_probe = monitor.audit_count % _RECOVERY_PROBE_PERIOD == 0
    if is_urgent and not is_recovery_probe and rule.deadline < math.inf and not monitor.is_reference_stuck:
        model_index = rule.reference_model
        while model_index != NONE:
            state.time_left -= rule.worst_costs[model_index]
            state.reserved_mask = set_bit(state.reserved_mask, model_index)
            model_index = rule.prerequisites[model_index]
