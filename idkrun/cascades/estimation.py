"""Maximum-likelihood estimation of Ψ from counts of consecutive boundaries (Sections 5.1 and 7).

The success probabilities are known. Under every model, the row of a boundary that has not been observed uses the
estimate of the single λ.

In the kernels, `probabilities[j]` is the probability of boundary j for an independent input, `counts[b, j]` is the
number of times that j followed b, and `row_totals[b]` is the sum of `counts[b]`.
"""

import numpy as np

from idkrun.arrays import Floats, Ints
from idkrun.cascades.dependence import compute_boundary_probabilities
from idkrun.jit import compile_kernel

DEPENDENCE_MODELS = ("single", "per-classifier", "markov", "auto")
_SINGLE, _PER_CLASSIFIER, _MARKOV, _AUTO = range(len(DEPENDENCE_MODELS))

_INITIAL_ODDS = 1e-9  # Newton's method starts here. If it does not move, the estimate of λ is 0.
_MAX_NEWTON_ITERATIONS = 100
_NEWTON_TOLERANCE = 1e-9
_SCORE_TOLERANCE = 1e-9  # The simpler model is selected if its score is within this distance of the best.


def fit_transitions(success: Floats, counts: Floats, model: str = "auto") -> Floats:
    """Return the maximum-likelihood Ψ (..., n_classifiers, n_classifiers), for one collection or a batch.

    Args:
        success: The success probabilities (..., n_classifiers), weakest classifier first and padded with 1.
        counts: `counts[..., b, j]` is the number of times that boundary j followed boundary b.
        model: One of `DEPENDENCE_MODELS`. "auto" selects the model with the lowest AIC, so it uses more parameters as
            the data support them.
    """
    max_size = success.shape[-1]
    batch_success = success.reshape(-1, max_size)
    batch_counts = np.ascontiguousarray(counts, np.float64).reshape(-1, max_size, max_size)
    # A collection ends with its first deterministic classifier, if it has one.
    first_deterministic = np.argmax(batch_success == 1, axis=1)
    sizes = np.where(batch_success[:, -1] < 1, max_size, first_deterministic + 1)
    boundary_probabilities = compute_boundary_probabilities(batch_success)
    transitions = _fit_batch(boundary_probabilities, sizes, batch_counts, DEPENDENCE_MODELS.index(model))
    return transitions.reshape(*success.shape, max_size)


@compile_kernel
def _fit_batch(batch_probabilities: Floats, sizes: Ints, batch_counts: Floats, model: int) -> Floats:
    """Return Ψ (n_scenarios, max_size, max_size) under `model`, an index into `DEPENDENCE_MODELS`."""
    scenario_count, max_size = batch_probabilities.shape
    transitions = np.zeros((scenario_count, max_size, max_size))
    row_totals = np.empty(max_size)
    lambdas = np.empty((2, max_size))  # The rows are the estimates under _SINGLE and _PER_CLASSIFIER.
    for scenario in range(scenario_count):
        size = sizes[scenario]
        probabilities = batch_probabilities[scenario]
        counts = batch_counts[scenario]
        for b in range(size):
            row_totals[b] = 0.0
            for j in range(size):
                row_totals[b] += counts[b, j]

        single_lambda = _estimate_single_lambda(probabilities, counts, row_totals, size)
        for b in range(size):
            lambdas[_SINGLE, b] = single_lambda
            lambdas[_PER_CLASSIFIER, b] = single_lambda
            if row_totals[b] > 0 and probabilities[b] < 1:
                repeat_rate = counts[b, b] / row_totals[b]
                lambdas[_PER_CLASSIFIER, b] = max((repeat_rate - probabilities[b]) / (1 - probabilities[b]), 0.0)

        selected_model = _select_by_aic(probabilities, counts, row_totals, size, lambdas) if model == _AUTO else model
        lambda_model = min(selected_model, _PER_CLASSIFIER)  # Under _MARKOV, this serves the unobserved rows.
        for b in range(size):
            for j in range(size):
                if selected_model == _MARKOV and row_totals[b] > 0:
                    transitions[scenario, b, j] = counts[b, j] / row_totals[b]
                else:
                    transitions[scenario, b, j] = _compute_transition(probabilities, lambdas[lambda_model, b], b, j)
        for b in range(size, max_size):
            transitions[scenario, b, size - 1] = 1.0  # Padding rows are unreachable, but every row must sum to 1.
    return transitions


@compile_kernel(inline="always")
def _compute_transition(probabilities: Floats, lambda_b: float, b: int, j: int) -> float:
    """Return the probability that boundary `j` follows boundary `b` under Equation 3."""
    repeat_probability = lambda_b if b == j else 0.0
    return (1 - lambda_b) * probabilities[j] + repeat_probability


@compile_kernel
def _estimate_single_lambda(probabilities: Floats, counts: Floats, row_totals: Floats, size: int) -> float:
    """Return the maximum-likelihood λ of Equation 1.

    With odds = λ / (1 - λ), and `change_count` the number of changes of boundary, the derivative of the log-likelihood
    is zero where Σ_b counts[b, b] (1 - probabilities[b]) / (odds + probabilities[b]) = change_count.
    """
    change_count = 0.0
    repeat_count = 0.0
    for b in range(size):
        change_count = change_count + row_totals[b] - counts[b, b]
        repeat_count += counts[b, b]
    if change_count <= 0:
        return 1.0 if repeat_count > 0 else 0.0

    odds = _INITIAL_ODDS
    for _ in range(_MAX_NEWTON_ITERATIONS):
        left_side = 0.0
        negative_derivative = 0.0
        for b in range(size):
            term = counts[b, b] * (1 - probabilities[b]) / (odds + probabilities[b])
            left_side += term
            negative_derivative += term / (odds + probabilities[b])
        if left_side <= change_count * (1 + _NEWTON_TOLERANCE):
            break
        # The Newton step is taken on 1 / left_side, which is nearly linear in the odds.
        odds += left_side * (left_side / change_count - 1) / negative_derivative
    return odds / (1 + odds) if odds > _INITIAL_ODDS else 0.0


@compile_kernel
def _select_by_aic(probabilities: Floats, counts: Floats, row_totals: Floats, size: int, lambdas: Floats) -> int:
    """Return the index of the dependence model with the lowest AIC, given the estimates `lambdas` (2, max_size).

    A model's score is -AIC / 2: its log-likelihood minus the number of its parameters, counting observed rows only.
    """
    single_score = -1.0
    per_classifier_score = 0.0
    markov_score = 0.0
    for b in range(size):
        if row_totals[b] == 0:
            continue
        per_classifier_score -= 1
        markov_score -= size - 1
        for j in range(size):
            count = counts[b, j]
            if count > 0:
                single_probability = _compute_transition(probabilities, lambdas[_SINGLE, b], b, j)
                per_classifier_probability = _compute_transition(probabilities, lambdas[_PER_CLASSIFIER, b], b, j)
                single_score += count * np.log(single_probability)
                per_classifier_score += count * np.log(per_classifier_probability)
                markov_score += count * np.log(count / row_totals[b])
    if single_score >= max(per_classifier_score, markov_score) - _SCORE_TOLERANCE:
        return _SINGLE
    if per_classifier_score >= markov_score - _SCORE_TOLERANCE:
        return _PER_CLASSIFIER
    return _MARKOV
