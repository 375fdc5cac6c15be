"""The M-step of the HMM: from expected counts to probabilities, by hierarchical Dirichlet smoothing.

The full tables have too many entries to estimate from a short trace, so each is factorized by the chain rule:

    P(prediction, bin | state)  = P(prediction | state) * P(bin | state, prediction)
    P(next state | state)       = P(next label | state) * P(next substate | state, next label)

Each factor is a posterior mean, (counts + k * backoff) / (total + k), for k pseudo-counts. The backoff distribution
conditions on less, and so is estimated from more rows. Sums keep their axes, so arrays broadcast against the counts.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from idkrun.arrays import Floats

# Label changes are rare, so the effect of a substate on them gets this many times the pseudo-counts. The benchmark
# `constants` shows that results are insensitive to it.
_LABEL_CHANGE_PSEUDO_COUNT_MULTIPLIER = 5
_JEFFREYS_PSEUDO_COUNT = 0.5  # For each entry of the coarsest distributions.


class HmmParameters(NamedTuple):
    """The probability tables of an HMM. `hmm_em.py` defines the state and outcome indices."""

    prior: Floats  # (n_states,)
    transitions: Floats  # (n_states, n_states)
    emissions: Floats  # (n_models, n_states, n_outcomes)


class _EmissionAxis(IntEnum):
    MODEL = 0
    LABEL = 1
    SUBSTATE = 2
    PREDICTION = 3
    BIN = 4


class _TransitionAxis(IntEnum):
    LABEL = 0
    SUBSTATE = 1
    NEXT_LABEL = 2
    NEXT_SUBSTATE = 3


def estimate_hmm_parameters(
    emission_counts: Floats, transition_counts: Floats, label_count: int, pseudo_count: float
) -> HmmParameters:
    """Return smoothed probabilities, with `pseudo_count` pseudo-counts in each conditional distribution.

    `emission_counts` is (n_models, n_states, n_outcomes), and `transition_counts` is (n_states, n_states).
    """
    model_count, state_count, _ = emission_counts.shape
    substate_count = state_count // label_count
    emission_counts = emission_counts.reshape(model_count, label_count, substate_count, label_count, -1)
    transition_counts = transition_counts.reshape(label_count, substate_count, label_count, substate_count)
    # (label, 1, other label): 1 where a prediction is correct, or where the next label is unchanged.
    same_label = np.eye(label_count)[:, None, :]

    prior = _estimate_prior(emission_counts)

    prediction_probabilities = _estimate_prediction_probabilities(emission_counts, same_label, pseudo_count)
    bin_probabilities = _estimate_bin_probabilities(emission_counts, same_label, pseudo_count)
    emissions = prediction_probabilities[..., None] * bin_probabilities

    next_label_probabilities = _estimate_next_label_probabilities(transition_counts, prior, same_label, pseudo_count)
    next_substate_probabilities = _estimate_next_substate_probabilities(transition_counts, same_label, pseudo_count)
    transitions = next_label_probabilities[..., None] * next_substate_probabilities

    return HmmParameters(
        prior.ravel(), transitions.reshape(state_count, state_count), emissions.reshape(model_count, state_count, -1)
    )


def _estimate_prior(emission_counts: Floats) -> Floats:
    """Return P(label, substate), with one pseudo-count for each label.

    A failed output is not counted, so the size of a state is taken from the model with the most outputs in it.
    """
    substate_count = emission_counts.shape[_EmissionAxis.SUBSTATE]
    output_counts = emission_counts.sum(axis=(_EmissionAxis.PREDICTION, _EmissionAxis.BIN))
    state_counts = output_counts.max(axis=_EmissionAxis.MODEL) + 1 / substate_count
    return state_counts / state_counts.sum()


def _estimate_prediction_probabilities(emission_counts: Floats, same_label: Floats, pseudo_count: float) -> Floats:
    """Return P(prediction | model, label, substate), with axes (model, label, substate, prediction).

    The backoff assumes that the substate determines only whether a model is correct, and the label only which wrong
    prediction it makes:

        backoff = P(correct | model, substate)                                      if prediction = label,
                  P(wrong | model, substate) * P(prediction | model, label, wrong)  otherwise.

    The last factor backs off in turn to the model's overall frequency of each prediction other than the label.
    """
    counts = emission_counts.sum(axis=_EmissionAxis.BIN)
    different_label = 1 - same_label

    label_axes = (_EmissionAxis.LABEL, _EmissionAxis.PREDICTION)
    correct_counts = (counts * same_label).sum(axis=label_axes, keepdims=True)
    accuracy = _estimate_proportion(correct_counts, counts.sum(axis=label_axes, keepdims=True))

    marginal_counts = counts.sum(axis=(_EmissionAxis.LABEL, _EmissionAxis.SUBSTATE), keepdims=True)
    confusion_backoff = _normalize_counts((marginal_counts + _JEFFREYS_PSEUDO_COUNT) * different_label)
    confusion_counts = counts.sum(axis=_EmissionAxis.SUBSTATE, keepdims=True) * different_label
    confusion_probabilities = _smooth_counts(confusion_counts, confusion_backoff, pseudo_count)

    backoff = accuracy * same_label + (1 - accuracy) * confusion_probabilities
    return _smooth_counts(counts, backoff, pseudo_count)


def _estimate_bin_probabilities(emission_counts: Floats, same_label: Floats, pseudo_count: float) -> Floats:
    """Return P(bin | model, label, substate, prediction), with the axes of `emission_counts`.

    The backoff is P(bin | model, substate, whether the prediction is correct).
    """
    backoff = _pool_by_label_match(emission_counts, same_label, (_EmissionAxis.LABEL, _EmissionAxis.PREDICTION))
    return _smooth_counts(emission_counts, backoff, pseudo_count)


def _estimate_next_label_probabilities(
    transition_counts: Floats, prior: Floats, same_label: Floats, pseudo_count: float
) -> Floats:
    """Return P(next label | label, substate), with axes (label, substate, next label).

    The backoff is P(next label | label). That backs off in turn to a chain with one probability of keeping the label,
    which otherwise draws a different label in proportion to `prior` (label, substate).
    """
    counts = transition_counts.sum(axis=_TransitionAxis.NEXT_SUBSTATE)

    stay_probability = _estimate_proportion((counts * same_label).sum(), counts.sum())
    label_prior = prior.sum(axis=_TransitionAxis.SUBSTATE)
    new_label_probabilities = _normalize_counts(label_prior * (1 - same_label))
    label_backoff = stay_probability * same_label + (1 - stay_probability) * new_label_probabilities

    backoff = _smooth_counts(counts.sum(axis=_TransitionAxis.SUBSTATE, keepdims=True), label_backoff, pseudo_count)
    return _smooth_counts(counts, backoff, _LABEL_CHANGE_PSEUDO_COUNT_MULTIPLIER * pseudo_count)


def _estimate_next_substate_probabilities(transition_counts: Floats, same_label: Floats, pseudo_count: float) -> Floats:
    """Return P(next substate | label, substate, next label), with the axes of `transition_counts`.

    The backoff is P(next substate | substate, whether the label changed).
    """
    backoff = _pool_by_label_match(transition_counts, same_label, (_TransitionAxis.LABEL, _TransitionAxis.NEXT_LABEL))
    return _smooth_counts(transition_counts, backoff, pseudo_count)


def _pool_by_label_match(counts: Floats, same_label: Floats, label_axes: tuple[int, int]) -> Floats:
    """Return distributions over the last axis of `counts` that depend only on whether its two `label_axes` match."""
    same_label = same_label[..., None]
    matching_counts = (counts * same_label).sum(axis=label_axes, keepdims=True)
    differing_counts = (counts * (1 - same_label)).sum(axis=label_axes, keepdims=True)
    return np.where(
        same_label,
        _normalize_counts(matching_counts + _JEFFREYS_PSEUDO_COUNT),
        _normalize_counts(differing_counts + _JEFFREYS_PSEUDO_COUNT),
    )


def _estimate_proportion(event_counts: Floats | float, total_counts: Floats | float) -> Floats | float:
    """Return the posterior mean of a binomial proportion under the Jeffreys prior."""
    return (event_counts + _JEFFREYS_PSEUDO_COUNT) / (total_counts + 2 * _JEFFREYS_PSEUDO_COUNT)


def _smooth_counts(counts: Floats, backoff: Floats, pseudo_count: float) -> Floats:
    """Return the posterior mean along the last axis, under a Dirichlet prior of `pseudo_count` * `backoff`."""
    return _normalize_counts(counts + pseudo_count * backoff)


def _normalize_counts(counts: Floats) -> Floats:
    return counts / counts.sum(axis=-1, keepdims=True)
