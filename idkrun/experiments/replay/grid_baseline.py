"""The grid-searched baseline: the threshold cascade that an engineer would write without this package.

It has confidence thresholds on up to three models, runs on every k-th input, and predicts by an exponentially decaying
vote. Every report compares the policy with it, after an exhaustive grid search on the same trace. Its name in
results.csv is `by-hand`.
"""

from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from idkrun.arrays import Bools, Floats, Ints
from idkrun.jit import compile_kernel
from idkrun.streams.fitting.prepared_trace import PreparedTrace
from idkrun.streams.rule.dtypes import StructuredArray
from idkrun.streams.sentinels import FAILED, NONE
from idkrun.streams.trace.trace import Trace
from idkrun.validation.folds import FOLD_COUNT

_MAX_STAGES = 3

# One point of the grid. `models` and `thresholds` are padded with zeros.
BASELINE_DTYPE = np.dtype(
    [
        ("models", "i8", _MAX_STAGES),
        ("thresholds", "f8", _MAX_STAGES),
        ("length", "i8"),
        ("stride", "i8"),
        ("temporal_decay", "f8"),
    ]
)

# Thresholds are these quantiles of a model's confidence, so each is the fraction of inputs passed to the next stage.
_THRESHOLD_QUANTILES_BY_STAGE_COUNT = {
    2: np.array([0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.55, 0.7, 0.85]),
    3: np.array([0.05, 0.15, 0.35, 0.6]),
}
_STRIDES = (1, 2, 3, 5, 8, 13, 21, 34)
_TEMPORAL_DECAYS = (0, 0.5, 0.8)

# Indices into the last axis of `BaselineGridResult.fold_totals`.
ERROR_COUNT_INDEX = 0
COST_INDEX = 1


class BaselineGridResult(NamedTuple):
    """The result of `evaluate_baseline_grid`.

    Attributes:
        fold_totals: The error count and the total cost of each grid point in each fold (n_points, n_folds, 2).
        predictions: The predicted labels of the last grid point (n_rows,).
        costs: The cost of each row under the last grid point (n_rows,).
    """

    fold_totals: Floats
    predictions: Ints
    costs: Floats


def build_baseline_grid(prepared_trace: PreparedTrace) -> StructuredArray:
    """Return every grid point that meets the deadline of `prepared_trace`, as `BASELINE_DTYPE` records (n_points,)."""
    trace = prepared_trace.trace
    confidences = _compute_confidence_probabilities(prepared_trace)
    allows_state = trace.class_labels is not None and not prepared_trace.is_independent
    temporal_options = list(product(_STRIDES, _TEMPORAL_DECAYS)) if allows_state else [(1, 0)]
    grid_points = []
    for stage_count in range(1, _MAX_STAGES + 1):
        for order in combinations(range(len(trace.model_names)), stage_count):
            required_models = {required for model in order for required in trace.get_dependency_chain(model)}
            if trace.worst_case_costs[list(required_models)].sum() > prepared_trace.deadline:
                continue
            thresholds_by_stage = [
                np.unique(np.quantile(confidences[model], _THRESHOLD_QUANTILES_BY_STAGE_COUNT[stage_count]))
                for model in order[:-1]
            ]
            for thresholds, (stride, temporal_decay) in product(product(*thresholds_by_stage), temporal_options):
                grid_points.append((_pad_stages(order), _pad_stages(thresholds), stage_count, stride, temporal_decay))
    return np.array(grid_points, BASELINE_DTYPE)


def evaluate_baseline_grid(grid: StructuredArray, prepared_trace: PreparedTrace) -> BaselineGridResult:
    """Run every point of `grid` (n_points,) on `prepared_trace`."""
    trace = prepared_trace.trace
    result = BaselineGridResult(
        fold_totals=np.zeros((len(grid), FOLD_COUNT, 2)),
        predictions=np.zeros(len(trace), np.int64),
        costs=np.zeros(len(trace)),
    )
    confidences = _compute_confidence_probabilities(prepared_trace)
    label_count = trace.predictions.max(initial=0) + 1
    _simulate_grid(
        grid,
        (prepared_trace.folds, trace.sequence_start_mask, trace.predictions, confidences),
        prepared_trace.target_labels,
        _compute_incremental_costs(trace),
        np.zeros(label_count),
        np.zeros(label_count, np.int64),
        *result,
    )
    return result


def _pad_stages(values: tuple[float, ...]) -> tuple[float, ...]:
    return values + (0,) * (_MAX_STAGES - len(values))


def _compute_incremental_costs(trace: Trace) -> Floats:
    """Return the cost (n_models + 1, n_models, n_rows) of each model (second axis) after each other model (first axis).

    It is the cost of the model's dependency chain, without the models that have already run. The last index of the
    first axis, which is NONE, is for the first stage.
    """
    chains = [trace.get_dependency_chain(model) for model in range(len(trace.model_names))]
    return np.array(
        [
            [trace.times[[model for model in chain if model not in executed_chain]].sum(axis=0) for chain in chains]
            for executed_chain in [*chains, []]
        ]
    )


def _compute_confidence_probabilities(prepared_trace: PreparedTrace) -> Floats:
    """Return confidences in [0, 1] (n_models, n_rows): raw if a model's are probabilities, and otherwise calibrated."""
    raw_confidences = np.nan_to_num(prepared_trace.trace.confidences)
    knot_scores, knot_log_odds = prepared_trace.calibration_curves
    unit_interval_mask = (knot_scores[:, 0] >= 0) & (knot_scores[:, -1] <= 1)
    increasing_mask = knot_log_odds[:, -1] >= knot_log_odds[:, 0]
    probability_mask = unit_interval_mask & increasing_mask
    return np.where(probability_mask[:, None], raw_confidences, expit(prepared_trace.log_odds))


@compile_kernel(_nrt=False)
def _simulate_grid(
    grid: StructuredArray,
    trace_arrays: tuple[Ints, Bools, Ints, Floats],
    target_labels: Ints,
    incremental_costs: Floats,
    vote_totals: Floats,
    last_vote_steps: Ints,
    fold_totals: Floats,
    row_predictions: Ints,
    row_costs: Floats,
) -> None:
    """Run every point of `grid`, and fill the last three arrays, which are the fields of a `BaselineGridResult`.

    `trace_arrays` holds the fold indices (n_rows,), the sequence start mask (n_rows,), the predicted labels
    (n_models, n_rows) and the confidences (n_models, n_rows).

    `vote_totals` and `last_vote_steps` (n_labels,) are zeroed work space. A step is one evaluation of a cascade. All
    votes decay at the same rate, so a label's total is decayed lazily, by the number of steps since its last vote.
    Totals from before the start of the sequence are ignored, so the arrays never need to be cleared.
    """
    folds, sequence_start_mask, predictions, confidences = trace_arrays
    step = 0
    for point_index in range(len(grid)):
        cascade = grid[point_index]
        leading_label = NONE
        leading_total = 0.0
        prediction_age = 0
        sequence_start_step = 0
        # Totals over the current block of rows of one fold.
        fold = 0
        error_count = 0
        total_cost = 0.0
        for row in range(len(sequence_start_mask)):
            if folds[row] != fold:
                fold_totals[point_index, fold, ERROR_COUNT_INDEX] += error_count
                fold_totals[point_index, fold, COST_INDEX] += total_cost
                fold = folds[row]
                error_count = 0
                total_cost = 0.0
            if sequence_start_mask[row]:
                leading_label = NONE
                leading_total = 0.0
                sequence_start_step = step

            prediction_age += 1
            cost = 0.0
            if sequence_start_mask[row] or prediction_age >= cascade.stride:
                prediction_age = 0
                step += 1
                # The last valid output of the cascade votes, with its confidence as the weight.
                label = FAILED
                weight = 0.0
                previous_model = NONE
                for stage in range(cascade.length):
                    model = cascade.models[stage]
                    cost += incremental_costs[previous_model, model, row]
                    previous_model = model
                    if predictions[model, row] != FAILED:
                        label = predictions[model, row]
                        weight = confidences[model, row]
                        if weight > cascade.thresholds[stage]:
                            break

                leading_total *= cascade.temporal_decay
                if label != FAILED:
                    label_total = weight
                    if label == leading_label:
                        label_total += leading_total
                    elif last_vote_steps[label] > sequence_start_step:
                        label_total += vote_totals[label] * cascade.temporal_decay ** (step - last_vote_steps[label])
                    vote_totals[label] = label_total
                    last_vote_steps[label] = step
                    if label_total >= leading_total:
                        leading_label = label
                        leading_total = label_total

            error_count += leading_label != target_labels[row]
            total_cost += cost
            row_predictions[row] = leading_label
            row_costs[row] = cost
        fold_totals[point_index, fold, ERROR_COUNT_INDEX] += error_count
        fold_totals[point_index, fold, COST_INDEX] += total_cost
