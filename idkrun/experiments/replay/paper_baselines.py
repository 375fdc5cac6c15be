"""The streams paper's policies as baselines on a real trace.

A model becomes an IDK classifier by returning "I don't know" below a confidence threshold.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from idkrun.arrays import Bools, Floats, Ints
from idkrun.cascades.estimation import fit_transitions
from idkrun.cascades.planning import CascadePlan, plan_policy
from idkrun.jit import compile_kernel
from idkrun.streams.fitting.families import find_pareto_front
from idkrun.streams.fitting.prepared_trace import PreparedTrace
from idkrun.streams.sentinels import FAILED, NONE
from idkrun.streams.trace.trace import Trace

PAPER_POLICIES = ("first", "boundary", "skip", "opt")

_PRECISION_GRID = np.append(1 - np.geomspace(0.6, 0.001, 24), 1).round(4)
_MAX_CURVE_POINTS = 16
_MAX_SKIP_VARIANTS = 10  # `skip` is the best of the policies skip-0 to skip-9.

# Rows of a `times` array.
RESPONSE_TIME_ROW = 0
TOTAL_TIME_ROW = 1  # Includes exploration.


class PaperCurvePoint(NamedTuple):
    """One operating point of a paper policy.

    Attributes:
        setting: Its description in results.csv.
        error_mask: Whether each prediction is incorrect (n_rows,).
        times: The response time and the total execution time of each row (2, n_rows).
    """

    setting: str
    error_mask: Bools
    times: Floats


@dataclass(frozen=True)
class _IdkClassifierSet:
    """The paper's model of a stream: IDK classifiers, cheapest first, of which the last always returns a label.

    Attributes:
        precision: The precision that the thresholds were set for.
        model_indices: The trace's index of each classifier (n_classifiers,).
        thresholds: The confidence from which each classifier returns a label (n_classifiers,).
        success_probabilities: The probability that the boundary is at or below each classifier (n_classifiers,).
        transitions: Transition probabilities between consecutive boundaries (n_classifiers, n_classifiers).
    """

    precision: float
    model_indices: Ints
    thresholds: Floats
    success_probabilities: Floats
    transitions: Floats


@dataclass(frozen=True)
class _PaperCandidate:
    """A plan for one classifier set, with its mean response time and error rate on the training trace."""

    classifiers: _IdkClassifierSet
    plan: CascadePlan
    mean_time: float
    error_rate: float


def iter_paper_curve(training: PreparedTrace, evaluation: PreparedTrace, policy: str) -> Iterator[PaperCurvePoint]:
    """Yield the results on `evaluation` of up to `_MAX_CURVE_POINTS` operating points of `policy`, cheapest first.

    `policy` is one of `PAPER_POLICIES`. An operating point is a precision and a last model. The points are those that
    are Pareto-optimal on `training`.
    """
    training_trace = _convert_to_paper_model(training)
    evaluation_trace = _convert_to_paper_model(evaluation)
    has_deadline = training.deadline != np.inf
    model_costs = training_trace.worst_case_costs if has_deadline else training_trace.mean_costs

    candidates = []
    for classifiers in _iter_classifier_sets(training_trace, model_costs, training.deadline):
        plan = _plan_paper_policy(classifiers, model_costs, training.deadline if has_deadline else None, policy)
        error_mask, times = _simulate_plan(training_trace, classifiers, plan)
        candidates.append(_PaperCandidate(classifiers, plan, times[RESPONSE_TIME_ROW].mean(), error_mask.mean()))

    mean_times = np.array([candidate.mean_time for candidate in candidates])
    error_rates = np.array([candidate.error_rate for candidate in candidates])
    pareto_indices = find_pareto_front(mean_times, error_rates)
    for candidate_index in select_evenly_spaced(pareto_indices, _MAX_CURVE_POINTS):
        candidate = candidates[candidate_index]
        if training_trace.has_oracle_confidence:
            setting = "answers when right"
        else:
            last_model_name = training_trace.model_names[candidate.classifiers.model_indices[-1]]
            setting = f"precision {candidate.classifiers.precision:g}, last {last_model_name}"
        error_mask, times = _simulate_plan(evaluation_trace, candidate.classifiers, candidate.plan)
        yield PaperCurvePoint(setting, error_mask, times)


def select_evenly_spaced(values: Ints, max_count: int) -> Ints:
    """Return at most `max_count` evenly spaced entries of `values` (n,), including the first and the last."""
    indices = np.linspace(0, len(values) - 1, max_count).round().astype(int)
    return values[np.unique(indices)]


def find_precision_thresholds(confidences: Floats, error_mask: Bools, precisions: Floats) -> Floats:
    """Return, for each of `precisions`, the lowest threshold at which the accepted outputs reach that precision.

    An output is accepted if its confidence is at least the threshold. `confidences` and `error_mask` have the shape
    (n_rows,). The threshold is infinite for a precision that cannot be reached.
    """
    order = np.argsort(-confidences, kind="stable")
    sorted_confidences = confidences[order]
    # Equal confidences are accepted together, so a threshold must fall at the end of a run of ties.
    tie_end_indices = np.flatnonzero(np.diff(sorted_confidences, append=-1))
    achieved_precisions = np.cumsum(~error_mask[order])[tie_end_indices] / (tie_end_indices + 1)
    # The best precision at this threshold or any lower one. It is monotonic, which allows a binary search.
    precision_envelope = np.maximum.accumulate(achieved_precisions[::-1])[::-1]
    feasible_counts = np.searchsorted(-precision_envelope, -precisions, side="right")
    return np.append(np.inf, sorted_confidences[tie_end_indices])[feasible_counts]


def _convert_to_paper_model(prepared_trace: PreparedTrace) -> Trace:
    """Return the trace with confidences in [0, 1], and with each model's time including that of its prerequisites."""
    trace = prepared_trace.trace
    if trace.has_oracle_confidence:
        confidences = (trace.predictions == trace.y_true).astype(float)
    else:
        confidences = np.where(trace.predictions == FAILED, 0, expit(prepared_trace.log_odds))
    chains = [trace.get_dependency_chain(model) for model in range(len(trace.model_names))]
    times = np.array([trace.times[chain].sum(axis=0) for chain in chains])
    return replace(trace, y_true=prepared_trace.target_labels, confidences=confidences, times=times)


def _iter_classifier_sets(trace: Trace, model_costs: Floats, deadline: float) -> Iterator[_IdkClassifierSet]:
    """Yield a classifier set for each distinct precision and each last model.

    The last model must meet `deadline` by `model_costs` (n_models,), and be more accurate than every cheaper model.
    """
    models_by_cost = np.argsort(model_costs, kind="stable")
    error_rates = trace.error_mask.mean(axis=1)
    last_ranks = [
        rank
        for rank, model in enumerate(models_by_cost)
        if model_costs[model] <= deadline and all(error_rates[model] < error_rates[models_by_cost[:rank]])
    ]
    precisions = _PRECISION_GRID[-1:] if trace.has_oracle_confidence else _PRECISION_GRID
    thresholds_by_model = [
        find_precision_thresholds(trace.confidences[model], trace.error_mask[model], precisions)
        for model in models_by_cost
    ]
    thresholds_by_precision = np.array(thresholds_by_model).T
    _, distinct_precision_indices = np.unique(thresholds_by_precision, axis=0, return_index=True)
    continuation_rows = np.flatnonzero(~trace.sequence_start_mask)

    for precision_index in np.sort(distinct_precision_indices):
        thresholds = thresholds_by_precision[precision_index]
        success_mask = trace.confidences[models_by_cost] >= thresholds[:, None]
        first_success_ranks = np.where(success_mask.any(axis=0), success_mask.argmax(axis=0), len(models_by_cost))
        for last_rank in last_ranks:
            classifier_count = last_rank + 1
            boundaries = np.minimum(first_success_ranks, last_rank)
            # One pseudo-observation at the last classifier keeps the other success probabilities below 1.
            success_counts = np.bincount(boundaries, minlength=classifier_count)[:-1].cumsum()
            success_probabilities = np.append(success_counts / (len(trace) + 1), 1)
            pair_codes = boundaries[continuation_rows - 1] * classifier_count + boundaries[continuation_rows]
            pair_counts = np.bincount(pair_codes, minlength=classifier_count**2).astype(float)
            yield _IdkClassifierSet(
                precision=precisions[precision_index],
                model_indices=models_by_cost[:classifier_count],
                thresholds=np.append(thresholds[:last_rank], -np.inf),
                success_probabilities=success_probabilities,
                transitions=fit_transitions(success_probabilities, pair_counts.reshape(classifier_count, -1)),
            )


def _plan_paper_policy(
    classifiers: _IdkClassifierSet, model_costs: Floats, deadline: float | None, policy: str
) -> CascadePlan:
    """Return the plan of `policy` for `classifiers`. For `skip`, it is the variant with the lowest expected time."""
    variants = [policy]
    if policy == "skip":
        variant_count = min(len(classifiers.model_indices), _MAX_SKIP_VARIANTS)
        variants = [f"skip-{offset}" for offset in range(variant_count)]
    costs = model_costs[classifiers.model_indices]
    plans = [
        plan_policy(costs, classifiers.success_probabilities, classifiers.transitions, deadline, policy=variant)
        for variant in variants
    ]
    return min(plans, key=lambda plan: plan.expected_time)


def _simulate_plan(trace: Trace, classifiers: _IdkClassifierSet, plan: CascadePlan) -> tuple[Bools, Floats]:
    """Return the error mask (n_rows,) of `plan` on `trace`, and its response and total times (2, n_rows)."""
    classifier_count = len(classifiers.model_indices)
    cascade_table = np.full((classifier_count + 1, classifier_count), NONE)
    probe_table = np.full((classifier_count + 1, classifier_count), NONE)
    cascades = (*plan.cascade_by_boundary, plan.initial_cascade)
    probe_orders = (*plan.probes_by_boundary, plan.initial_probes)
    for boundary, (cascade, probes) in enumerate(zip(cascades, probe_orders, strict=True)):
        cascade_table[boundary, : len(cascade.order)] = cascade.order
        probe_table[boundary, : len(probes)] = probes

    # A classifier outside the plan's pool can never be the boundary.
    pool_mask = np.isin(np.arange(classifier_count), plan.pool)
    thresholds = np.where(pool_mask, classifiers.thresholds, np.inf)
    error_mask = np.empty(len(trace), bool)
    times = np.zeros((2, len(trace)))
    _run_boundary_tables(
        cascade_table,
        probe_table,
        classifiers.model_indices,
        thresholds,
        (trace.sequence_start_mask, trace.confidences, trace.times, trace.error_mask),
        error_mask,
        times,
    )
    return error_mask, times


@compile_kernel
def _run_boundary_tables(
    cascade_table: Ints,
    probe_table: Ints,
    model_indices: Ints,
    thresholds: Floats,
    trace_arrays: tuple[Bools, Floats, Floats, Bools],
    error_mask: Bools,
    times: Floats,
) -> None:
    """Run Algorithm 3 on a trace, and fill `error_mask` (n_rows,) and the zeroed `times` (2, n_rows).

    The policy is always given the true boundary, although without containment its own search could miss it. That
    search counts only toward the total execution time.

    Args:
        cascade_table: The cascade to run after each boundary (n_classifiers + 1, n_classifiers), padded with NONE.
            The last row is for the first input of a sequence.
        probe_table: The order of exploration, in the same layout.
        model_indices: The trace's index of each classifier (n_classifiers,).
        thresholds: The confidence from which each classifier returns a label (n_classifiers,).
        trace_arrays: The sequence start mask (n_rows,), and the models' confidences, times and error mask, each
            (n_models, n_rows).
    """
    sequence_start_mask, confidences, model_times, model_error_mask = trace_arrays
    boundary = NONE
    for row in range(len(sequence_start_mask)):
        table_row = -1 if sequence_start_mask[row] else boundary
        # Under containment, the boundary is in [lowest_candidate, weakest_success].
        lowest_candidate = 0
        weakest_success = 0
        for classifier in cascade_table[table_row]:
            weakest_success = classifier
            times[RESPONSE_TIME_ROW, row] += model_times[model_indices[classifier], row]
            if confidences[model_indices[classifier], row] >= thresholds[classifier]:
                break
            lowest_candidate = classifier + 1
        error_mask[row] = model_error_mask[model_indices[weakest_success], row]

        times[TOTAL_TIME_ROW, row] = times[RESPONSE_TIME_ROW, row]
        for probe in probe_table[table_row]:
            if lowest_candidate <= probe < weakest_success:
                times[TOTAL_TIME_ROW, row] += model_times[model_indices[probe], row]
                if confidences[model_indices[probe], row] >= thresholds[probe]:
                    weakest_success = probe
                else:
                    lowest_candidate = probe + 1

        boundary = 0
        while confidences[model_indices[boundary], row] < thresholds[boundary]:
            boundary += 1
