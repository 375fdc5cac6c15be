"""Fits the drift monitor's two CUSUM tests, and its audit schedule, to the behavior of a rule on its trace.

The functions update a rule's `parameters` (1,) in place. `simulation` is that rule's result on `prepared_trace`, and
`static_simulation` is the result of its static cascade alone.
"""

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.streams.evaluation.simulation import SimulationResult
from idkrun.streams.fitting.prepared_trace import PreparedTrace
from idkrun.streams.rule.drift_monitor import (
    AUDIT_COST_FRACTION,
    AUDIT_RATE_MULTIPLIER,
    MAX_AUDIT_PERIOD,
    MIN_DISAGREEMENT_THRESHOLD,
    MIN_PERSISTENCE_THRESHOLD,
    MIN_STUCK_RUN_LENGTH,
    compute_audit_period,
    compute_disagreement_increments,
    compute_persistence_increments,
)
from idkrun.streams.rule.dtypes import StructuredArray
from idkrun.streams.sentinels import FAILED, NONE

_PSEUDO_COUNT = 10  # Shrinks the repeat rate of each label toward the overall rate.
_PERSISTENCE_THRESHOLD_MULTIPLIER = 1.5  # Of the largest value of the CUSUM on the trace.
_RUN_LENGTH_MULTIPLIER = 2  # Of the longest run of one label on the trace.
_MIN_SIMULATED_AUDITS = 50
_MIN_IDLE_FRACTION = 0.1
_NEVER = 1e18  # A number of inputs that no stream reaches. A stored policy cannot hold infinity here.


def fit_persistence_test(
    parameters: StructuredArray,
    prepared_trace: PreparedTrace,
    simulation: SimulationResult,
    static_simulation: SimulationResult,
) -> None:
    """Set the increments and the threshold of the CUSUM that detects a loss of label autocorrelation.

    Under the main strategy, the test compares the first model output on each input with the previous prediction. Later
    outputs are requested because of earlier ones, so they would be biased. Under the static fallback, it compares
    consecutive predictions.
    """
    main_increments, observed_increments = _fit_persistence_increments(
        prepared_trace, simulation.predictions, simulation.records["first_label"]
    )
    fallback_increments, _ = _fit_persistence_increments(
        prepared_trace, static_simulation.predictions, static_simulation.predictions
    )
    parameters["persistence_increments"][0, :, : len(main_increments)] = [main_increments, fallback_increments]
    max_cusum = compute_cusum(observed_increments).max(initial=0)
    parameters["persistence_threshold"] = max(_PERSISTENCE_THRESHOLD_MULTIPLIER * max_cusum, MIN_PERSISTENCE_THRESHOLD)


def fit_audit_parameters(
    parameters: StructuredArray,
    prepared_trace: PreparedTrace,
    simulation: SimulationResult,
    out_of_fold: SimulationResult,
    static_simulation: SimulationResult,
    budget: float | None,
) -> float:
    """Set the audits against the reference, so that they take a small fraction of the cost of `out_of_fold`.

    They take more if that is needed to keep within `MAX_AUDIT_PERIOD`, as far as `budget` allows.

    Returns:
        The mean cost that audits add to an input. It is 0 if the rule runs the reference on every input anyway.
    """
    trace = prepared_trace.trace
    reference_index = prepared_trace.reference_index
    if simulation.executed_mask[reference_index].all():
        return 0.0
    parameters["reference_model"] = reference_index
    if trace.class_labels is None:
        # Correct answers may differ in wording, and a correctness-only trace does not show how often. So there are no
        # audits, and the reference only answers after a shift or a failure.
        parameters["disagreement_threshold"] = MIN_DISAGREEMENT_THRESHOLD
        for field in ("audit_periods", "max_run_lengths", "max_reference_run_length"):
            parameters[field] = _NEVER
        return 0.0

    # An audit pays for those models in the reference's dependency chain that the strategy has not run already.
    cost_per_audit = float(
        sum(
            np.mean(trace.times[model_index] * ~simulation.executed_mask[model_index])
            for model_index in trace.get_dependency_chain(reference_index)
        )
    )

    disagreement_mask = _compute_disagreement_mask(simulation, reference_index)
    out_of_fold_mask = _compute_disagreement_mask(out_of_fold, reference_index)
    disagreement_rate = max(_estimate_smoothed_rate(disagreement_mask), _estimate_smoothed_rate(out_of_fold_mask))
    increments = compute_disagreement_increments(disagreement_rate)
    mean_cost = out_of_fold.mean_cost
    max_period = _compute_max_audit_period(cost_per_audit, mean_cost, budget)
    accelerated_period = compute_audit_period(cost_per_audit, mean_cost, max_period) / AUDIT_RATE_MULTIPLIER
    cusum = _simulate_disagreement_cusum(disagreement_mask, increments, accelerated_period)

    # While the CUSUM is positive, audits are accelerated. Those additional audits come out of the same cost fraction.
    idle_fraction = (cusum == 0).mean() if cusum.size else 1
    audits_per_period = 1 / max(idle_fraction, _MIN_IDLE_FRACTION)
    cost_per_period = cost_per_audit * audits_per_period
    max_period = _compute_max_audit_period(cost_per_period, mean_cost, budget)
    audit_period = compute_audit_period(cost_per_period, mean_cost, max_period)
    # A persistence alarm already indicates drift, so audits are at least twice as frequent during the fallback.
    fallback_audit_period = compute_audit_period(cost_per_period, static_simulation.mean_cost, audit_period) / 2

    parameters["disagreement_increments"] = increments
    parameters["disagreement_threshold"] = max(cusum.max(initial=0), MIN_DISAGREEMENT_THRESHOLD)
    parameters["audit_periods"] = [audit_period, fallback_audit_period]
    for model_index, predictions in enumerate(trace.predictions):
        observed_mask = simulation.executed_mask[model_index] & (predictions != FAILED)
        parameters["max_run_lengths"][0, model_index] = _compute_run_length_limit(predictions, observed_mask)
    reference_predictions = trace.predictions[reference_index]
    parameters["max_reference_run_length"] = _compute_run_length_limit(
        reference_predictions, reference_predictions != FAILED
    )
    return cost_per_period / audit_period


def _compute_max_audit_period(audit_cost: float, mean_cost: float, budget: float | None) -> float:
    """Return `MAX_AUDIT_PERIOD`, or more if audits that often would not fit into `budget`.

    The budget reserves `AUDIT_COST_FRACTION` of `mean_cost` for audits. They may also use half of what it leaves over.
    """
    if budget is None:
        return MAX_AUDIT_PERIOD
    affordable_cost = max(AUDIT_COST_FRACTION * mean_cost, (budget - mean_cost) / 2)
    return max(MAX_AUDIT_PERIOD, audit_cost / affordable_cost) if affordable_cost else _NEVER


def _fit_persistence_increments(
    prepared_trace: PreparedTrace, predictions: Ints, observed_labels: Ints
) -> tuple[Floats, Floats]:
    """Fit the test of whether `observed_labels` (n_rows,) repeat the previous row's `predictions` (n_rows,).

    Returns:
        The increments (hmm_label_count + 1, 2) after each previous label, for a change and then for a repeat; and the
        sequence of increments (n_pairs,) on this trace.
    """
    has_predecessor_mask = ~prepared_trace.trace.sequence_start_mask & (np.roll(predictions, 1) != NONE)
    row_indices = np.flatnonzero((observed_labels != NONE) & has_predecessor_mask)
    previous_labels = predictions[row_indices - 1]
    repeat_mask = observed_labels[row_indices] == previous_labels

    merged_labels = previous_labels.clip(max=prepared_trace.hmm_label_count)  # Rare labels share the last index.
    label_count = prepared_trace.hmm_label_count + 1
    pair_counts = np.bincount(merged_labels, minlength=label_count)
    repeat_counts = np.bincount(merged_labels, repeat_mask, label_count)
    overall_repeat_rate = _estimate_smoothed_rate(repeat_mask)
    repeat_rates = (repeat_counts + _PSEUDO_COUNT * overall_repeat_rate) / (pair_counts + _PSEUDO_COUNT)
    # In shuffled rows, a label repeats with a probability equal to its frequency.
    label_frequencies = np.bincount(predictions[predictions != NONE]) / len(predictions)
    shuffled_rates = np.bincount(merged_labels, label_frequencies[previous_labels], label_count) / pair_counts.clip(1)

    increments = np.array(list(map(compute_persistence_increments, repeat_rates, shuffled_rates, strict=True)))
    return increments, increments[merged_labels, repeat_mask.astype(int)]


def _simulate_disagreement_cusum(disagreement_mask: Bools, increments: tuple[float, float], period: float) -> Floats:
    """Return the CUSUM (n_audits, n_phases) for audits of `disagreement_mask` every `period` rows, at every phase.

    `increments` holds the value for a disagreement, then that for an agreement. A short trace shortens the period.
    """
    stride = int(np.clip(period, 1, len(disagreement_mask) / _MIN_SIMULATED_AUDITS + 1))
    usable_row_count = len(disagreement_mask) // stride * stride
    return compute_cusum(np.where(disagreement_mask[:usable_row_count], *increments).reshape(-1, stride))


def _compute_disagreement_mask(simulation: SimulationResult, reference_index: int) -> Bools:
    """Return where the prediction differs from the reference's, over the rows on which both exist."""
    reference_predictions = simulation.trace.predictions[reference_index]
    comparable_mask = (reference_predictions != FAILED) & (simulation.predictions != NONE)
    return (reference_predictions != simulation.predictions)[comparable_mask]


def _estimate_smoothed_rate(event_mask: Bools) -> float:
    """Return the rate of `event_mask` with Laplace smoothing, which keeps its log-likelihood ratios finite."""
    return (event_mask.sum() + 1) / (len(event_mask) + 2)


def compute_cusum(increments: Floats) -> Floats:
    """Return S[t] = max(S[t - 1] + increments[t], 0) along the first axis."""
    cumulative_sums = increments.cumsum(axis=0)
    return cumulative_sums - np.minimum(np.minimum.accumulate(cumulative_sums, axis=0), 0)


def _compute_run_length_limit(predictions: Ints, observed_mask: Bools) -> int:
    """Return the number of inputs with one label beyond which a model counts as stuck.

    A run is measured in inputs, but only the `predictions` (n_rows,) in `observed_mask` (n_rows,) can end it.
    """
    row_indices = np.flatnonzero(observed_mask)
    if len(row_indices) < 2:  # The model ran too rarely to show any run.
        max_run_length = len(predictions)
    else:
        run_starts = row_indices[np.diff(predictions[row_indices], prepend=FAILED) != 0]
        max_run_length = int(np.diff(run_starts, append=row_indices[-1]).max())
    return max(_RUN_LENGTH_MULTIPLIER * max_run_length, MIN_STUCK_RUN_LENGTH)
