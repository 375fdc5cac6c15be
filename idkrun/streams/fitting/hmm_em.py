"""Expectation-maximization for the hidden Markov model (HMM) of a trace.

A hidden state is a label and one of a few latent substates, with index `label * substate_count + substate`. Each model
emits an outcome: a predicted label and a confidence bin, with index `prediction * bin_count + bin`. The labels are
known in the trace, so EM infers only the substates. Those represent the difficulty of an input, which correlates errors
between models and over time. `hmm_smoothing.py` has the M-step.
"""

from typing import NamedTuple

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.jit import compile_kernel
from idkrun.streams.fitting.calibration import compute_midranks
from idkrun.streams.fitting.hmm_smoothing import HmmParameters, estimate_hmm_parameters
from idkrun.streams.fitting.prepared_trace import PreparedTrace
from idkrun.streams.rule.dtypes import MAX_BINS
from idkrun.streams.sentinels import FAILED

# The benchmark `constants` shows that results are insensitive to these two.
_EM_ITERATION_COUNT = 8
_ROWS_PER_BIN = 100  # For each label.

_MIN_BIN_COUNT = 3
_MISSING_OUTCOME = -1


class DiscretizedTrace(NamedTuple):
    """A trace as the observations of an HMM.

    Attributes:
        bin_edges: (n_models, n_bins - 1) The edges of the confidence bins, in log-odds.
        labels: (n_rows,) The target labels, with all rare ones merged. Negative where unknown.
        outcomes: (n_models, n_rows) The outcome indices. Negative where the model failed.
        difficulty_ranks: (n_rows,) The rank of each input within its label, from 0 (hardest) to 1 (easiest).
    """

    bin_edges: Floats
    labels: Ints
    outcomes: Ints
    difficulty_ranks: Floats

    @property
    def bin_count(self) -> int:
        return self.bin_edges.shape[1] + 1


def discretize_trace(prepared_trace: PreparedTrace) -> DiscretizedTrace:
    """Bin each model's log-odds at their quantiles, and merge the labels that the HMM does not distinguish."""
    predictions = prepared_trace.trace.predictions
    log_odds = prepared_trace.log_odds
    label_count = prepared_trace.hmm_label_count
    unclipped_bin_count = np.sqrt(len(prepared_trace) / (label_count * _ROWS_PER_BIN)) * 2
    bin_count = int(np.clip(unclipped_bin_count, _MIN_BIN_COUNT, MAX_BINS))
    # The offset keeps values that tie with a quantile in the lower bin, despite rounding.
    bin_edges = np.quantile(log_odds, np.arange(1, bin_count) / bin_count, axis=1).T + 1e-9
    bin_indices = np.array([edges.searchsorted(values) for edges, values in zip(bin_edges, log_odds, strict=True)])
    outcomes = predictions.clip(max=label_count) * bin_count + bin_indices
    outcomes = np.where(predictions == FAILED, _MISSING_OUTCOME, outcomes)
    labels = prepared_trace.target_labels.clip(max=label_count).astype(np.int64)

    # An input is easy if the models are confidently right on it, and hard if they are confidently wrong.
    signs = np.where(predictions == prepared_trace.target_labels, 1, -1)
    signed_confidences = (signs * (bin_indices + 1)).sum(axis=0)
    difficulty_ranks = np.zeros(len(labels))
    for label in np.unique(labels):
        class_mask = labels == label
        class_confidences = signed_confidences[class_mask]
        difficulty_ranks[class_mask] = compute_midranks(np.sort(class_confidences), class_confidences)
    return DiscretizedTrace(bin_edges, labels, outcomes, difficulty_ranks)


def fit_hmm(
    prepared_trace: PreparedTrace,
    discretized: DiscretizedTrace,
    row_indices: Ints,
    substate_count: int,
    pseudo_count: float,
) -> HmmParameters:
    """Fit an HMM to the increasing `row_indices` of `discretized`.

    Substates are initialized as soft quantiles of difficulty, so the fit is deterministic.
    """
    row_indices = row_indices[discretized.labels[row_indices] >= 0]
    labels = discretized.labels[row_indices]
    outcomes = np.ascontiguousarray(discretized.outcomes[:, row_indices])
    consecutive_mask = np.diff(row_indices, prepend=-2) == 1
    transition_mask = consecutive_mask & ~prepared_trace.trace.sequence_start_mask[row_indices]

    substate_centers = (np.arange(substate_count) + 0.5) / substate_count
    distances = (discretized.difficulty_ranks[row_indices, None] - substate_centers) * substate_count
    posterior = np.exp(-(distances**2))  # (n_rows, n_substates)
    posterior /= posterior.sum(axis=1, keepdims=True)

    label_count = prepared_trace.hmm_label_count + 1  # The last index stands for all rare labels.
    state_count = label_count * substate_count
    transition_counts = np.zeros((state_count, state_count))

    def run_m_step() -> HmmParameters:
        emission_counts = np.zeros((len(outcomes), state_count, label_count * discretized.bin_count))
        _accumulate_emission_counts(labels, outcomes, posterior, emission_counts)
        return estimate_hmm_parameters(emission_counts, transition_counts, label_count, pseudo_count)

    parameters = run_m_step()
    # With one substate nothing is latent, and a single E-step counts the transitions.
    e_step_count = _EM_ITERATION_COUNT - 1 if substate_count > 1 else 1
    for _ in range(e_step_count):
        transition_counts.fill(0)
        run_forward_backward(labels, outcomes, transition_mask, *parameters, posterior, transition_counts)
        parameters = run_m_step()
    return parameters


@compile_kernel(_nrt=False)
def _accumulate_emission_counts(labels: Ints, outcomes: Ints, posterior: Floats, emission_counts: Floats) -> None:
    """Add each row's `posterior` (n_rows, n_substates) to `emission_counts` (n_models, n_states, n_outcomes)."""
    substate_count = posterior.shape[1]
    for model in range(len(outcomes)):
        for row in range(len(labels)):
            outcome = outcomes[model, row]
            if outcome >= 0:
                first_state = labels[row] * substate_count
                for substate in range(substate_count):
                    emission_counts[model, first_state + substate, outcome] += posterior[row, substate]


@compile_kernel
def run_forward_backward(
    labels: Ints,
    outcomes: Ints,
    transition_mask: Bools,
    prior: Floats,
    transitions: Floats,
    emissions: Floats,
    posterior: Floats,
    transition_counts: Floats,
) -> None:
    """Run the E-step: filter forward and smooth backward, over the substates of each row's known label.

    Args:
        labels: (n_rows,) As in `DiscretizedTrace`, and none negative.
        outcomes: (n_models, n_rows) As in `DiscretizedTrace`.
        transition_mask: (n_rows,) The rows that follow the previous row. The others start from `prior`.
        prior: As in `HmmParameters`, like `transitions` and `emissions`.
        posterior: (n_rows, n_substates) Overwritten with the smoothed probability of each substate.
        transition_counts: (n_states, n_states) Incremented by the expected number of each transition.
    """
    row_count, substate_count = posterior.shape
    for row in range(row_count):
        offset = labels[row] * substate_count  # The index of the label's first state.
        previous_offset = labels[row - 1] * substate_count
        total = 0.0
        for substate in range(substate_count):
            state = offset + substate
            if transition_mask[row]:
                probability = 0.0
                for previous in range(substate_count):
                    probability += posterior[row - 1, previous] * transitions[previous_offset + previous, state]
            else:
                probability = prior[state]
            for model in range(len(outcomes)):
                if outcomes[model, row] >= 0:
                    probability *= emissions[model, state, outcomes[model, row]]
            posterior[row, substate] = probability
            total += probability
        for substate in range(substate_count):
            posterior[row, substate] /= total

    # At each step, `posterior[row]` is already smoothed and `posterior[row - 1]` is still filtered.
    smoothing_ratios = np.empty(substate_count)  # The smoothed probability of each substate over its predicted one.
    for row in range(row_count - 1, 0, -1):
        if not transition_mask[row]:
            continue
        offset = labels[row] * substate_count
        previous_offset = labels[row - 1] * substate_count
        for substate in range(substate_count):
            predicted = 0.0
            for previous in range(substate_count):
                predicted += posterior[row - 1, previous] * transitions[previous_offset + previous, offset + substate]
            smoothing_ratios[substate] = posterior[row, substate] / predicted
        for previous in range(substate_count):
            previous_state = previous_offset + previous
            total = 0.0
            for substate in range(substate_count):
                state = offset + substate
                joint = posterior[row - 1, previous] * transitions[previous_state, state] * smoothing_ratios[substate]
                transition_counts[previous_state, state] += joint
                total += joint
            posterior[row - 1, previous] = total
