"""Binary logistic regression on a few features, with an L2 penalty that is centered on prior coefficients."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from idkrun.arrays import Bools, Floats

_MAX_ITERATIONS = 25
_LOSS_TOLERANCE = 0.01  # In nats.


class WeightedSamples(NamedTuple):
    """Training rows with binary outcomes and frequency weights."""

    features: Floats  # (n_features, n_rows)
    outcomes: Bools  # (n_rows,)
    counts: Floats  # (n_rows,): the weight of each row.


def fit_logistic_regression(samples: WeightedSamples, prior: Floats, l2_penalty: Floats) -> Floats:
    """Return the coefficients w (n_features,) that maximize the log-likelihood minus Σ l2_penalty (w - prior)² / 2.

    `prior` and `l2_penalty` have the shape (n_features,). The optimizer is Newton's method with step halving. It
    stops after the first step whose predicted decrease in the loss is below `_LOSS_TOLERANCE`.
    """
    coefficients = prior
    step = 0 * prior
    best_loss = math.inf
    for _ in range(_MAX_ITERATIONS):
        candidate = coefficients - step
        loss, gradient, hessian = _compute_loss_and_derivatives(samples, candidate)
        loss += float(l2_penalty @ (candidate - prior) ** 2) / 2
        gradient = gradient + l2_penalty * (candidate - prior)
        hessian = hessian + np.diag(l2_penalty)
        if loss > best_loss:
            step = step / 2
            continue
        coefficients = candidate
        best_loss = loss
        step = np.asarray(np.linalg.solve(hessian, gradient), np.float64)
        predicted_decrease = gradient @ step / 2
        if predicted_decrease < _LOSS_TOLERANCE:
            return coefficients - step
    return coefficients


def _compute_loss_and_derivatives(samples: WeightedSamples, coefficients: Floats) -> tuple[float, Floats, Floats]:
    """Return the negative log-likelihood of `samples` at `coefficients`, its gradient and its Hessian."""
    features, outcomes, counts = samples
    log_odds = coefficients @ features
    probabilities = expit(log_odds)
    loss = float(counts @ np.logaddexp(0, np.where(outcomes, -log_odds, log_odds)))
    gradient = features @ (counts * (probabilities - outcomes))
    hessian = (features * (counts * probabilities * (1 - probabilities))) @ features.T
    return loss, gradient, hessian
