"""Selection of the reference model, and of the candidate models from which policies are built."""

import numpy as np

from idkrun.arrays import Floats
from idkrun.errors import InputError, suggest_choice
from idkrun.labels import normalize_name
from idkrun.streams.evaluation.evaluation_trace import compute_target_labels
from idkrun.streams.evaluation.missing_data import compute_complete_mask
from idkrun.streams.rule.dtypes import MAX_MODELS
from idkrun.streams.trace.trace import Trace
from idkrun.validation.bounds import compute_upper_bound

_MAX_CANDIDATE_MODELS = 7  # Not counting their prerequisites.
_REFERENCE_CONFIDENCE_LEVEL = 0.9


def select_reference(trace: Trace, reference_name: str | None, deadline: float) -> int:
    """Return the index of the model `reference_name`, or by default of the most accurate one that meets `deadline`.

    If some rows are unlabeled, the default is the most expensive model, unless another is significantly more accurate.
    """
    worst_case_costs = add_prerequisite_costs(trace, trace.worst_case_costs)
    if deadline < worst_case_costs.min():
        fastest_name = trace.model_names[worst_case_costs.argmin()]
        raise InputError(
            f"deadline={deadline:g} cannot be met: the fastest model, {fastest_name!r}, has a worst-case cost of "
            f"{worst_case_costs.min()}. Set deadline to at least that."
        )
    if reference_name is not None:
        reference_index = _find_model_index(trace, reference_name)
        if worst_case_costs[reference_index] > deadline:
            raise InputError(
                f"reference={reference_name!r} has a worst-case cost of {worst_case_costs[reference_index]}, which "
                f"exceeds deadline={deadline:g}. Increase deadline, or choose another reference."
            )
        _check_predicts_classes(trace, reference_index, "the reference")
        return reference_index

    by_decreasing_cost = np.argsort(-add_prerequisite_costs(trace, trace.mean_costs), kind="stable").tolist()
    feasible_indices = [index for index in by_decreasing_cost if worst_case_costs[index] <= deadline]
    _check_predicts_classes(trace, feasible_indices[0], "the most expensive model")
    # An output that was not recorded is not an error, so the models are compared where all of them have one.
    trace = trace.select_inputs(np.flatnonzero(compute_complete_mask(trace)))
    best_index = min(feasible_indices, key=lambda index: trace.error_mask[index].sum())
    costliest_index = feasible_indices[0]
    if trace.labeled_mask.all() or _is_significantly_more_accurate(trace, best_index, costliest_index):
        return best_index
    return costliest_index


def select_candidate_models(trace: Trace, reference_index: int, deadline: float) -> list[int]:
    """Return the indices of the reference, a few other models that meet `deadline` and their prerequisites, by cost.

    Models on the cost-error Pareto front are selected first, so a dominated model never displaces one of those.
    """
    error_rates = (trace.predictions != compute_target_labels(trace, reference_index)).mean(axis=1)
    costs = add_prerequisite_costs(trace, trace.mean_costs)
    worst_case_costs = add_prerequisite_costs(trace, trace.worst_case_costs)
    by_increasing_cost = np.lexsort((error_rates, costs)).tolist()
    feasible_indices = [index for index in by_increasing_cost if worst_case_costs[index] <= deadline]

    pareto_indices = filter_dominated_models(feasible_indices, error_rates)
    if len(pareto_indices) >= _MAX_CANDIDATE_MODELS:  # Thin the front evenly, leaving room for the reference.
        positions = np.linspace(0, len(pareto_indices) - 1, _MAX_CANDIDATE_MODELS - 1).round().astype(int)
        pareto_indices = [pareto_indices[position] for position in positions]
    by_increasing_error = sorted(feasible_indices, key=lambda index: error_rates[index])
    by_priority = list(dict.fromkeys([reference_index, *pareto_indices, *by_increasing_error]))

    selected_indices = by_priority[:_MAX_CANDIDATE_MODELS]
    required_indices = {required for index in selected_indices for required in trace.get_dependency_chain(index)}
    if len(required_indices) > MAX_MODELS:
        raise InputError(
            f"The prerequisites in the column `needs` require {len(required_indices)} models, and the limit is "
            f"{MAX_MODELS}. Merge some of the models."
        )
    # At equal cost, the length of the dependency chain puts a prerequisite before the model that needs it.
    return sorted(
        required_indices, key=lambda index: (costs[index], len(trace.get_dependency_chain(index)), error_rates[index])
    )


def filter_dominated_models(model_indices: list[int], error_rates: Floats) -> list[int]:
    """Return those of `model_indices`, cheapest first, that are below all earlier ones in `error_rates` (n_models,)."""
    return [
        index
        for position, index in enumerate(model_indices)
        if (error_rates[index] < error_rates[model_indices[:position]]).all()
    ]


def add_prerequisite_costs(trace: Trace, costs: Floats) -> Floats:
    """Return the sum (n_models,) of `costs` (n_models,) over each model's dependency chain."""
    return np.array([costs[trace.get_dependency_chain(index)].sum() for index in range(len(costs))])


def _check_predicts_classes(trace: Trace, model_index: int, role: str) -> None:
    """Raise InputError if `model_index`, which `role` describes, returns only labels that are never true."""
    predictions = trace.predictions[model_index]
    true_labels = trace.y_true[trace.labeled_mask]
    is_comparable = len(true_labels) > 0 and predictions.max() >= 0
    if trace.class_labels and is_comparable and not np.isin(predictions, true_labels).any():
        raise InputError(
            f"In this trace {role}, {trace.model_names[model_index]!r}, never predicts a true label: it predicts "
            f"{trace.class_labels[predictions.max()]!r}, and the labels include "
            f"{trace.class_labels[true_labels[0]]!r}. Use the same label names in all columns, or set reference to "
            "another model."
        )


def _find_model_index(trace: Trace, reference_name: str) -> int:
    for index, name in enumerate(trace.model_names):
        if normalize_name(name) == normalize_name(reference_name):
            return index
    suggestion = suggest_choice(reference_name, trace.model_names)
    raise InputError(f"reference: the trace has no model {reference_name!r}. {suggestion}")


def _is_significantly_more_accurate(trace: Trace, model_index: int, other_index: int) -> bool:
    """Return whether the excess error of `model_index` over `other_index`, on the labeled rows, is bounded below 0."""
    error_mask, other_error_mask = trace.error_mask[[model_index, other_index]][:, trace.labeled_mask]
    if not len(error_mask):
        return False
    excess_error_bound = compute_upper_bound(
        1, error_mask & ~other_error_mask, other_error_mask & ~error_mask, confidence_level=_REFERENCE_CONFIDENCE_LEVEL
    )
    return bool(excess_error_bound < 0)
