"""Per-model lookups that all strategies share: confidence calibration, prerequisites and the deadline."""

from idkrun.arrays import Floats
from idkrun.jit import compile_kernel
from idkrun.streams.rule.bit_masks import has_bit
from idkrun.streams.rule.dtypes import KNOT_COUNT, Record
from idkrun.streams.sentinels import NONE


@compile_kernel(_nrt=False)
def calibrate_score(rule: Record, model_index: int, score: float) -> float:
    """Return the log-odds that model `model_index` is correct, given its raw confidence `score`."""
    return interpolate_knots(rule.calibration_scores[model_index], rule.calibration_log_odds[model_index], score)


@compile_kernel(_nrt=False)
def interpolate_knots(knot_scores: Floats, knot_values: Floats, score: float) -> float:
    """Return the value at `score` of a curve that is linear between its KNOT_COUNT knots, and constant outside them."""
    upper = 0
    while upper < KNOT_COUNT and knot_scores[upper] < score:
        upper += 1
    if upper == 0 or upper == KNOT_COUNT:
        return knot_values[min(upper, KNOT_COUNT - 1)]
    lower = upper - 1
    fraction = (score - knot_scores[lower]) / (knot_scores[upper] - knot_scores[lower])
    return knot_values[lower] + fraction * (knot_values[upper] - knot_values[lower])


@compile_kernel(_nrt=False)
def find_next_prerequisite(rule: Record, state: Record, model_index: int) -> tuple[int, float]:
    """Return the first unevaluated model in the dependency chain of `model_index`, and the chain's effective cost.

    The chain ends with `model_index` itself, and only its unevaluated models count. The model is NONE if there is no
    such model, or if the chain's worst-case time exceeds `state.time_left`.
    """
    next_model = NONE
    effective_cost = 0.0
    worst_case_time = 0.0
    while model_index != NONE and not has_bit(state.evaluated_mask, model_index):
        next_model = model_index
        effective_cost += rule.effective_costs[model_index]
        if not has_bit(state.reserved_mask, model_index):
            worst_case_time += rule.worst_costs[model_index]
        model_index = rule.prerequisites[model_index]
    meets_deadline = worst_case_time <= max(state.time_left, 0.0)
    return (next_model if meets_deadline else NONE), effective_cost
