"""Converts the `chain` rule of policy format version 1 to a `FittedRule` with the same models.

A version 1 rule stored the posterior of the true class given each model's output, and statistics of label changes.
The HMM is derived from those, and runs each model at about the uncertainty at which the version 1 rule did.
tests/streams/test_migration.py compares the two. Dictionaries here have the keys of policy.json. The version 1 keys:

    labels: The class labels, or null. If it is longer than `base_odds`, the rare labels shared one class.
    memory: 0 for none, 1 to combine the outputs for one input, and 2 to also keep state across inputs.
    thresholds (n_models - 1,): The log-odds at which the cascade exited after each model.
    patience: Subtracted from a threshold, after division by the number of inputs since the next model last ran.
    curves (n_models, 2, 6): Calibration curves, as confidences and the log-odds of a correct label.
    offsets (n_models, n_classes): Added to those log-odds, by predicted class.
    confusions (n_models, n_classes, n_classes): Log-probability of the true class, given an incorrect predicted class.
    base_odds (n_classes,): Prior log-odds of each class.
    carry (2, n_classes, n_classes + 1, 3): Probabilities of label transitions. The axes are whether the first model
        repeated its label, its predicted class, the previous class (or the last index, if they are equal), and the type
        of transition.
"""

import math
from typing import Any

import numpy as np

from idkrun.arrays import Floats
from idkrun.streams.rule.drift_monitor import (
    MIN_DISAGREEMENT_THRESHOLD,
    MIN_PERSISTENCE_THRESHOLD,
    MIN_STUCK_RUN_LENGTH,
    compute_audit_period,
    compute_disagreement_increments,
    compute_persistence_increments,
)
from idkrun.streams.rule.dtypes import KNOT_COUNT, MAX_BINS

# Values of `memory`.
_NO_MEMORY = 0
_MEMORY_ACROSS_INPUTS = 2

# Indices into the last axis of `carry`: the true label was unchanged, or changed to the predicted label.
_LABEL_UNCHANGED = 0
_LABEL_CHANGED = 1

_MAX_AUDIT_PERIOD = 10_000  # Above that of a new policy, because `expected_cost` includes no audits.

_KNOT_QUANTILES = np.linspace(0, 1, 6) ** 1.5  # The confidence quantiles at which a version 1 curve had its knots.

# These match values in the hyperparameter grids of the fit. The exponent is that of an HMM with one sub-state.
_STAGE_DECAY = 0.7
_TEMPORAL_DECAY = 0.6
_LIKELIHOOD_EXPONENT = 0.8

_THRESHOLD_DISCOUNT_FACTOR = 0.3  # Multiplies `patience`: the next model had typically run 3 inputs earlier.
_GAIN_PER_ERROR_PROBABILITY = 0.75  # A model's expected Gini impurity reduction, per unit of error probability.
_UNKNOWN_CLASS_PROBABILITY = 1e-4
_PROBABILITY_EPSILON = 1e-6

# No trace is available to fit the drift monitor on, so its limits are multiples of their minimum values.
_CUSUM_THRESHOLD_FACTOR = 2
_MAX_RUN_LENGTH = 10 * MIN_STUCK_RUN_LENGTH
_AUDIT_COST_FACTOR = 2  # Allows for the further audits that follow a disagreement.
_MIN_DISAGREEMENT_RATE = 0.001


def migrate_chain_rule(old_rule: dict[str, Any], models: list[dict[str, Any]], expected_cost: float) -> dict[str, Any]:
    """Return the JSON of a `FittedRule` that approximates `old_rule`, the rule of a version 1 policy.

    `models` and `expected_cost` are the values of those keys in the policy. Raise ValueError if the rule is
    inconsistent.
    """
    model_names = [model["name"] for model in models]
    labels = old_rule["labels"] or []
    curves = np.array(old_rule["curves"], float)
    offsets = np.array(old_rule["offsets"], float)
    thresholds = np.array(old_rule["thresholds"], float)
    if not len(model_names) == len(curves) == len(thresholds) + 1:
        raise ValueError(
            f"{len(model_names)} models need as many curves and one threshold fewer, "
            f"but the rule has {len(curves)} curves and {len(thresholds)} thresholds"
        )
    if not math.isfinite(float(old_rule["patience"])):
        raise ValueError(f"rule.patience is {old_rule['patience']!r}, but must be finite")

    class_prior = _normalize_rows(_apply_sigmoid(np.array(old_rule["base_odds"], float)))
    # The centers and the inner edges of equal-frequency confidence bins, alternating.
    quantiles = np.arange(1, 2 * MAX_BINS) / (2 * MAX_BINS)
    quantile_log_odds = np.array([np.interp(quantiles, _KNOT_QUANTILES, curve[1]) for curve in curves])
    bin_center_log_odds = quantile_log_odds[:, ::2]
    bin_edges = quantile_log_odds[:, 1::2]
    # The probability of a correct label, with the shape (model, predicted class, bin).
    precisions = _apply_sigmoid(bin_center_log_odds[:, None] + offsets[..., None])
    accuracies = precisions.mean(axis=2) @ class_prior
    log_odds_offset = math.log(max(len(labels) - 1, 1))
    has_class_per_label = len(labels) == len(class_prior)

    static_cascade = {
        "order": model_names,
        "thresholds": (thresholds + log_odds_offset).tolist(),
        "keep": 0 if old_rule["memory"] == _NO_MEMORY else _STAGE_DECAY,
        "confidence_weights": [0, 0, 1, 0],  # The calibrated confidence of the last output.
    }
    rule: dict[str, Any] = {
        "kind": "fitted",
        "labels": labels if has_class_per_label else [],
        # An audit runs a model of the cascade, so the worst-case cost of an input is unchanged.
        "deadline": None,
        "curves": [{"confidences": _pad_knots(curve[0]), "log_odds": _pad_knots(curve[1])} for curve in curves],
        "coincidence": log_odds_offset,
        "static": static_cascade,
    }
    if old_rule["memory"] == _MEMORY_ACROSS_INPUTS:
        if has_class_per_label:
            rule["belief"] = _build_hmm(old_rule, precisions, class_prior, bin_edges)
        else:
            rule["vote"] = static_cascade | {
                "thresholds": (thresholds + log_odds_offset / 2).tolist(),
                "every": 1,
                "fade": _TEMPORAL_DECAY,
                "leans": True,
            }
        shuffled_repeat_rate = float(class_prior @ class_prior) if has_class_per_label else 0
        rule["persistence"] = _build_persistence_test(old_rule, accuracies, shuffled_repeat_rate, len(rule["labels"]))
    if len(models) > 1:
        rule["watch"] = _build_disagreement_test(models, accuracies, thresholds, expected_cost)
    return rule


def _build_hmm(old_rule: dict[str, Any], precisions: Floats, class_prior: Floats, bin_edges: Floats) -> dict[str, Any]:
    """Return the JSON of an `HmmSpec` with one sub-state per class.

    Bayes' rule converts P(true class | output) to the emission probabilities P(output | true class). `precisions`
    has the shape (n_models, n_classes, n_bins), `class_prior` (n_classes,) and `bin_edges` (n_models, n_bins - 1).
    """
    model_count = len(precisions)
    class_count = len(class_prior)

    # These four broadcast to the shape (model, predicted class, true class, bin).
    is_correct = np.eye(class_count)[..., None]
    confusions = np.exp(np.array(old_rule["confusions"], float))[..., None]
    correct_probabilities = precisions[:, :, None]
    posterior = is_correct * correct_probabilities + (1 - is_correct) * confusions * (1 - correct_probabilities)
    joint = posterior * class_prior[:, None, None]
    emissions = _normalize_rows(joint.transpose(0, 2, 1, 3).reshape(model_count, class_count, -1))

    # `carry` gives the posterior odds of a label change when the first model's label differs from the previous one.
    # Dividing by the likelihood ratio of that output leaves the transition odds (previous class, next class).
    first_model_confusion = emissions[0].reshape(class_count, class_count, -1).sum(axis=2)
    label_transitions = np.array(old_rule["carry"], float)[0, :, :-1]
    change_odds = label_transitions[..., _LABEL_CHANGED] / (
        label_transitions[..., _LABEL_UNCHANGED] + _PROBABILITY_EPSILON
    )
    transition_odds = change_odds.T * first_model_confusion / first_model_confusion.diagonal()
    np.fill_diagonal(transition_odds, 1)

    # One more class, with its own symbols, pools the labels that were absent from the trace.
    emissions = np.pad(emissions**_LIKELIHOOD_EXPONENT, ((0, 0), (0, 1), (0, MAX_BINS))) + _PROBABILITY_EPSILON
    emissions[:, -1, -MAX_BINS:] = 1
    transition_odds = np.pad(transition_odds, (0, 1), constant_values=_UNKNOWN_CLASS_PROBABILITY)
    prior = np.append(class_prior, _UNKNOWN_CLASS_PROBABILITY)

    # A model's effective cost is its expected gain at the error probability at which the version 1 rule ran it.
    thresholds = np.array(old_rule["thresholds"], float)
    error_probabilities = _apply_sigmoid(_THRESHOLD_DISCOUNT_FACTOR * float(old_rule["patience"]) - thresholds)
    effective_costs = _GAIN_PER_ERROR_PROBABILITY * error_probabilities * (1 - error_probabilities.clip(max=0.5))
    return {
        "kinds": 1,
        "bins": MAX_BINS,
        "price": 1,
        "hurdles": [0, *effective_costs.tolist()],  # The first model always runs.
        "class_weights": [1] * (class_count + 1),
        "confidence_weights": [0, 1, 0, 0],  # The posterior probability of the predicted class.
        "edges": bin_edges.tolist(),
        "prior": _normalize_rows(prior).tolist(),
        "transitions": _normalize_rows(transition_odds).tolist(),
        "emissions": _normalize_rows(emissions).tolist(),
    }


def _build_persistence_test(
    old_rule: dict[str, Any], accuracies: Floats, shuffled_repeat_rate: float, label_count: int
) -> dict[str, Any]:
    """Return the JSON of a `PersistenceTestSpec`, from the estimated `accuracies` (n_models,) of the models."""
    stay_probability = float(np.mean(np.array(old_rule["carry"], float)[1, :, -1, _LABEL_UNCHANGED]))
    # A repeat needs an unchanged label, a correct previous prediction, and a correct current label. The current label
    # is the first model's under the primary strategy, and about as accurate as the best model's under the fallback.
    current_accuracies = np.array([accuracies[0], accuracies.max()])
    repeat_rates = np.clip(stay_probability * accuracies.max() * current_accuracies, 0.01, 0.99)
    increments = [
        [compute_persistence_increments(repeat_rate, shuffled_repeat_rate)] * (label_count + 1)
        for repeat_rate in repeat_rates
    ]
    return {"steps": increments, "limit": _CUSUM_THRESHOLD_FACTOR * MIN_PERSISTENCE_THRESHOLD}


def _build_disagreement_test(
    models: list[dict[str, Any]], accuracies: Floats, thresholds: Floats, expected_cost: float
) -> dict[str, Any]:
    """Return the JSON of a `DisagreementTestSpec` whose reference model has the highest of `accuracies` (n_models,)."""
    reference_index = int(accuracies.argmax())
    reference = models[reference_index]
    # The highest disagreement rate that the exit `thresholds` (n_models - 1,) allow.
    min_policy_accuracy = max(_apply_sigmoid(thresholds.min()), accuracies[0])
    disagreement_rate = 1 - accuracies[reference_index] * min_policy_accuracy
    audit_period = compute_audit_period(_AUDIT_COST_FACTOR * reference["cost"], expected_cost, _MAX_AUDIT_PERIOD)
    return {
        "checker": reference["name"],
        "periods": [audit_period, audit_period],
        "steps": compute_disagreement_increments(max(disagreement_rate, _MIN_DISAGREEMENT_RATE)),
        "limit": _CUSUM_THRESHOLD_FACTOR * MIN_DISAGREEMENT_THRESHOLD,
        "longest_runs": [_MAX_RUN_LENGTH] * len(models),
        "longest_verdicts": _MAX_RUN_LENGTH,
    }


def _apply_sigmoid(log_odds: Any) -> Any:
    return 1 / (1 + np.exp(-log_odds))


def _normalize_rows(values: Floats) -> Floats:
    """Return `values` scaled to sum to 1 along the last axis."""
    return values / values.sum(axis=-1, keepdims=True)


def _pad_knots(values: Floats) -> list[float]:
    """Return `values` extended to `KNOT_COUNT` entries by repeating the last one."""
    return np.pad(values, (0, KNOT_COUNT - len(values)), mode="edge").tolist()
