"""Class weights with which an HMM policy loses about the same recall on every class.

A policy that minimizes the error rate trades recall between classes, and the class that loses most then decides the
recall constraint. The weights are that constraint's Lagrange multipliers, found by dual ascent.
"""

import numpy as np

from idkrun.arrays import Floats
from idkrun.streams.evaluation.evaluation_trace import compute_known_error_mask
from idkrun.streams.evaluation.simulation import SimulationResult, simulate_rule
from idkrun.streams.fitting.hmm_policies import COST_EXPONENT, build_impurity_weight_grid
from idkrun.streams.fitting.prepared_trace import PreparedTrace
from idkrun.streams.rule.dtypes import DecisionRule
from idkrun.validation.folds import FOLD_COUNT

_ITERATION_COUNT = 4
_STEP_SIZE = 4  # The increase in a log-weight for each unit of recall that its class loses beyond the mean.
_MAX_RECALL_DIFFERENCE = 0.1  # So one step changes a weight by at most a factor of 1.5.
_PSEUDO_COUNT = 50  # Shrinks the recall drop of a small class toward 0.
_MAX_COST_FRACTION = 0.5  # Of the reference's cost. A more expensive policy saves too little to be worth balancing.


def fit_class_weights(prepared_trace: PreparedTrace, rules: DecisionRule) -> DecisionRule:
    """Return the cross-fitted HMM `rules` with new class weights. Those of a fold are fitted on the other folds.

    They are fitted at the lowest impurity weight at which the policy is as accurate as the reference.
    """
    trace = prepared_trace.trace
    parameters = rules.parameters.copy()
    balanced_rules = rules._replace(parameters=parameters)
    effective_costs = trace.mean_costs**COST_EXPONENT
    parameters["effective_costs"][:, : len(effective_costs)] = effective_costs
    max_cost = _MAX_COST_FRACTION * trace.mean_costs[prepared_trace.reference_index]
    for impurity_weight in build_impurity_weight_grid(effective_costs):
        parameters["impurity_weight"] = impurity_weight
        simulation = simulate_rule(balanced_rules, trace, prepared_trace.folds)
        if _compute_excess_errors(prepared_trace, simulation).sum() <= 0 or simulation.mean_cost > max_cost:
            break

    row_counts = _sum_by_class_without_fold(prepared_trace, np.ones(len(trace)))
    for iteration in range(_ITERATION_COUNT):
        if iteration > 0:
            simulation = simulate_rule(balanced_rules, trace, prepared_trace.folds)
        error_counts = _sum_by_class_without_fold(prepared_trace, _compute_excess_errors(prepared_trace, simulation))
        mean_drops = error_counts.sum(axis=1, keepdims=True) / row_counts.sum(axis=1, keepdims=True).clip(1)
        differences = error_counts / (row_counts + _PSEUDO_COUNT) - mean_drops
        steps = _STEP_SIZE * differences.clip(-_MAX_RECALL_DIFFERENCE, _MAX_RECALL_DIFFERENCE)
        parameters["class_weights"][:, : prepared_trace.hmm_label_count] *= np.exp(steps)
    return balanced_rules


def _compute_excess_errors(prepared_trace: PreparedTrace, simulation: SimulationResult) -> Floats:
    """Return (n_rows,) 1 where only the policy is wrong, -1 where only the reference is, and 0 elsewhere."""
    error_mask = compute_known_error_mask(simulation.predictions, prepared_trace.target_labels)
    return error_mask.astype(float) - prepared_trace.reference_error_mask


def _sum_by_class_without_fold(prepared_trace: PreparedTrace, values: Floats) -> Floats:
    """Return the sums (FOLD_COUNT + 1, hmm_label_count) of `values` (n_rows,): without each fold, then with all."""
    label_count = prepared_trace.hmm_label_count
    labels = prepared_trace.target_labels
    row_mask = (labels >= 0) & (labels < label_count)
    table_indices = (prepared_trace.folds * label_count + labels)[row_mask]
    fold_sums = np.bincount(table_indices, values[row_mask], (FOLD_COUNT + 1) * label_count).reshape(-1, label_count)
    return fold_sums.sum(axis=0) - fold_sums
