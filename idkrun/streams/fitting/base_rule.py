"""The part of a decision rule that describes the models, and that every policy family shares."""

import numpy as np

from idkrun.arrays import Floats
from idkrun.streams.fitting.calibration import get_default_confidence_weights
from idkrun.streams.rule.dtypes import (
    FUSION_STRATEGY,
    HMM_STRATEGY,
    RULE_DTYPE,
    STATIC_STRATEGY,
    VOTE_STRATEGY,
    DecisionRule,
    StructuredArray,
)
from idkrun.streams.sentinels import NONE
from idkrun.streams.trace.trace import Trace


def build_base_rule(
    trace: Trace, calibration_curves: Floats, *, label_count: int, deadline: float, log_odds_offset: float
) -> DecisionRule:
    """Return a rule for the models of `trace`, with no strategy yet and with the drift monitor disabled.

    `calibration_curves` is (2, n_models, KNOT_COUNT). The keyword arguments set the rule's fields of the same names.
    """
    model_count = len(trace.model_names)
    parameters: StructuredArray = np.zeros(1, RULE_DTYPE)
    parameters["model_count"] = model_count
    parameters["effective_costs"][0, :model_count] = trace.mean_costs
    parameters["worst_costs"][0, :model_count] = trace.worst_case_costs
    parameters["prerequisites"][0, :model_count] = trace.prerequisites
    parameters["calibration_scores"][0, :model_count] = calibration_curves[0]
    parameters["calibration_log_odds"][0, :model_count] = calibration_curves[1]
    parameters["label_count"] = label_count
    parameters["deadline"] = deadline
    parameters["log_odds_offset"] = log_odds_offset
    parameters["reference_model"] = NONE
    parameters["persistence_threshold"] = np.inf
    for strategy in (STATIC_STRATEGY, VOTE_STRATEGY, HMM_STRATEGY, FUSION_STRATEGY):
        parameters["confidence_weights"][0, strategy] = get_default_confidence_weights(strategy)
    return build_rule_without_hmm(parameters)


def build_rule_without_hmm(parameters: StructuredArray) -> DecisionRule:
    """Return a rule with `parameters` (n_entries,), and with empty transition and emission tables."""
    return DecisionRule(parameters, np.zeros((len(parameters), 0, 0)), np.zeros((len(parameters), 0, 0, 0)))
