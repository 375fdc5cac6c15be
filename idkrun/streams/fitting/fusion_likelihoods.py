"""The first level of the fusion model: the likelihood of each class, given one model's output.

For each label that a model returns, a multinomial regression predicts the true class from the normal score of the
confidence rank. Its prior mean is the model's calibration curve for that label's class, and the class frequencies for
the others. So a rare label keeps the calibrated confidence, and a frequent one learns its own bias and confusions.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, softmax

from idkrun.arrays import Bools, Floats, Ints
from idkrun.jit import compile_kernel
from idkrun.streams.fitting.calibration import MAX_ABSOLUTE_SCORE, compute_midranks
from idkrun.streams.fitting.prepared_trace import PreparedTrace
from idkrun.validation.folds import FOLD_COUNT

# L2 penalties, which equal Gaussian priors with standard deviations of 1.6 and 0.35.
_INTERCEPT_PENALTY = 0.4
_SLOPE_PENALTY = 8.0
_RELIABILITY_PENALTY = 1.0
_CLASS_PSEUDO_COUNT = 0.5  # The Jeffreys prior.

_MAX_NORMAL_SCORE = 3.0
_SCORE_BIN_COUNT = 16  # The regression is fitted to the class counts in this many bins of the normal score.
_MAX_SWEEPS = 50
_MAX_STEP = 1.0  # In log-odds. Newton's method overshoots where a probability is close to 0.
_STEP_TOLERANCE = 0.01


@dataclass(frozen=True)
class ClassTargets:
    """The true classes that a fusion model is fitted to. `rule/fusion.py` explains the label codes.

    Attributes:
        classes: (n_rows,) The class of each row, from 0 to `class_count`. It is arbitrary on a row with no target.
        row_weights: (n_rows,) The weight of each row in the fit. It is 0 on a row with no target.
        folds: (n_rows,) The cross-validation fold of each row.
        class_count: The number of named classes.
        label_count: The number of named labels, which are the classes and then the auxiliary labels.
    """

    classes: Ints
    row_weights: Floats
    folds: Ints
    class_count: int
    label_count: int

    @property
    def log_prior(self) -> Floats:
        """(class_count + 1,) The logarithm of each class's smoothed frequency."""
        counts = np.bincount(self.classes, self.row_weights, self.class_count + 1) + _CLASS_PSEUDO_COUNT
        return np.log(counts / counts.sum())


class OutputLikelihood(NamedTuple):
    """The fitted likelihood of one model. `n_classes` includes the pooled class.

    Attributes:
        labels: (n_rows,) The label that the model returned. It is 0 outside `valid_mask`.
        valid_mask: (n_rows,) Where the model returned a named label.
        knot_normal_scores: (KNOT_COUNT,) The normal score at each knot of the model's calibration curve.
        weights: (FOLD_COUNT + 1, n_labels, 2, n_classes) Intercepts and slopes: without each fold, and then with all.
        logits: (n_rows, n_classes) The out-of-fold log-likelihoods, up to a constant for each row.
    """

    labels: Ints
    valid_mask: Bools
    knot_normal_scores: Floats
    weights: Floats
    logits: Floats


def fit_output_likelihood(prepared_trace: PreparedTrace, model_index: int, targets: ClassTargets) -> OutputLikelihood:
    """Cross-fit the likelihood of the classes of `targets`, given the outputs of `model_index`."""
    trace = prepared_trace.trace
    predictions = trace.predictions[model_index]
    valid_mask = (predictions >= 0) & (predictions < targets.label_count)
    labels = np.where(valid_mask, predictions, 0).astype(np.int64)
    log_odds = prepared_trace.log_odds[model_index]

    scores = np.nan_to_num(trace.confidences[model_index]).clip(-MAX_ABSOLUTE_SCORE, MAX_ABSOLUTE_SCORE)
    knots = prepared_trace.calibration_curves[0, model_index]
    knot_ranks = compute_midranks(np.sort(scores[valid_mask] if valid_mask.any() else scores), knots)
    knot_normal_scores = ndtri(knot_ranks).clip(-_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE)
    normal_scores = np.interp(scores, knots, knot_normal_scores)

    # With these intercepts alone, the log-odds of the returned class are the calibrated ones.
    log_prior = targets.log_prior
    class_indices = np.arange(targets.class_count)
    match_mask = np.zeros((targets.label_count, targets.class_count + 1))
    match_mask[class_indices, class_indices] = 1
    base_intercepts = match_mask * (np.log1p(-np.exp(log_prior)) - log_prior)

    counts, bin_scores, bin_log_odds = _count_classes_by_bin(targets, valid_mask, labels, normal_scores, log_odds)
    offsets = (log_prior + base_intercepts)[:, None] + bin_log_odds[:, None] * match_mask[:, None]
    weights = np.zeros((FOLD_COUNT + 1, targets.label_count, 2, targets.class_count + 1))
    total_counts = counts.sum(axis=0)
    _fit_multinomial_regressions(total_counts, offsets, bin_scores, weights[-1])
    for fold in range(FOLD_COUNT):
        weights[fold] = weights[-1]  # A warm start, which does not change the optimum.
        _fit_multinomial_regressions(total_counts - counts[fold], offsets, bin_scores, weights[fold])
    weights[:, :, 0] += base_intercepts

    intercepts, slopes = weights[targets.folds, labels].transpose(1, 0, 2)
    logits = intercepts + slopes * normal_scores[:, None] + match_mask[labels] * log_odds[:, None]
    return OutputLikelihood(labels, valid_mask, knot_normal_scores, weights, logits * valid_mask[:, None])


def fit_reliability_shifts(likelihoods: list[OutputLikelihood], targets: ClassTargets) -> Floats:
    """Return how much each auxiliary label of one model shifts the log-odds that another model is correct.

    The shape is (FOLD_COUNT + 1, n_models, n_labels, n_models), with the other model last. Each shift is one Newton
    step of a logistic regression from 0, without each fold and then with all. The second level rescales it.
    """
    shape = (FOLD_COUNT + 1, targets.label_count)
    shifts = np.zeros((FOLD_COUNT + 1, len(likelihoods), targets.label_count, len(likelihoods)))
    row_indices = np.arange(len(targets.classes))
    for slot, likelihood in enumerate(likelihoods):
        posteriors = softmax(likelihood.logits + targets.log_prior, axis=1)
        probabilities = posteriors[row_indices, likelihood.labels.clip(max=targets.class_count)]
        row_weights = targets.row_weights * (likelihood.valid_mask & (likelihood.labels < targets.class_count))
        residuals = row_weights * ((likelihood.labels == targets.classes) - probabilities)
        variances = row_weights * probabilities * (1 - probabilities)
        for source_slot, source in enumerate(likelihoods):
            cells = targets.folds * targets.label_count + source.labels
            gradients = np.bincount(cells, residuals, math.prod(shape)).reshape(shape)
            curvatures = np.bincount(cells, variances, math.prod(shape)).reshape(shape)
            training_curvatures = curvatures.sum(axis=0) - curvatures + _RELIABILITY_PENALTY
            shifts[:, source_slot, :, slot] = (gradients.sum(axis=0) - gradients) / training_curvatures
    shifts[:, :, : targets.class_count] = 0
    return shifts


def _count_classes_by_bin(
    targets: ClassTargets, row_mask: Bools, labels: Ints, normal_scores: Floats, log_odds: Floats
) -> tuple[Floats, Floats, Floats]:
    """Bin the rows in `row_mask` by their normal score. All arrays are (n_rows,).

    Returns:
        The weighted counts (FOLD_COUNT, n_labels, n_bins, n_classes), and the means (n_bins,) of `normal_scores` and
        of `log_odds` in each bin.
    """
    bin_edges = np.linspace(-_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE, _SCORE_BIN_COUNT + 1)[1:-1]
    bins = bin_edges.searchsorted(normal_scores[row_mask])
    shape = (FOLD_COUNT, targets.label_count, _SCORE_BIN_COUNT, targets.class_count + 1)
    cells = np.ravel_multi_index((targets.folds[row_mask], labels[row_mask], bins, targets.classes[row_mask]), shape)
    counts = np.bincount(cells, targets.row_weights[row_mask], math.prod(shape)).reshape(shape).astype(float)
    bin_sizes = np.bincount(bins, minlength=_SCORE_BIN_COUNT).clip(1)
    bin_scores = np.bincount(bins, normal_scores[row_mask], _SCORE_BIN_COUNT) / bin_sizes
    bin_log_odds = np.bincount(bins, log_odds[row_mask], _SCORE_BIN_COUNT) / bin_sizes
    return counts, bin_scores, bin_log_odds


def _fit_multinomial_regressions(counts: Floats, offsets: Floats, scores: Floats, weights: Floats) -> None:
    """Fit one L2-penalized multinomial regression for each label, by block coordinate descent over the classes.

    Args:
        counts: (n_labels, n_bins, n_classes) The observed classes.
        offsets: (n_labels, n_bins, n_classes) The logits at zero weights.
        scores: (n_bins,) The one feature.
        weights: (n_labels, 2, n_classes) The initial intercepts and slopes, which are updated in place.
    """
    bin_sizes = counts.sum(axis=2)
    for _ in range(_MAX_SWEEPS):
        odds = np.exp(offsets + weights[:, :1] + weights[:, 1:] * scores[:, None])
        max_step = _run_coordinate_sweep(counts, bin_sizes, scores, odds, odds.sum(axis=2), weights)
        # A shift of all classes changes only the penalty, and coordinate descent is slow in that direction.
        weights -= weights.mean(axis=2, keepdims=True)
        if max_step < _STEP_TOLERANCE:
            return


@compile_kernel(_nrt=False)
def _run_coordinate_sweep(
    counts: Floats, bin_sizes: Floats, scores: Floats, odds: Floats, normalizers: Floats, weights: Floats
) -> float:
    """Take one Newton step in the intercept and slope of each class in turn, and return the size of the largest.

    `odds` has the exponentials of the current logits. `bin_sizes` and `normalizers` (n_labels, n_bins) are the sums
    over the classes of `counts` and of `odds`. `normalizers` and `weights` are updated in place.
    """
    label_count, bin_count, class_count = counts.shape
    max_step = 0.0
    for label in range(label_count):
        for class_index in range(class_count):
            intercept_gradient = _INTERCEPT_PENALTY * weights[label, 0, class_index]
            slope_gradient = _SLOPE_PENALTY * weights[label, 1, class_index]
            intercept_curvature = _INTERCEPT_PENALTY
            slope_curvature = _SLOPE_PENALTY
            cross_curvature = 0.0
            for bin_index in range(bin_count):
                probability = odds[label, bin_index, class_index] / normalizers[label, bin_index]
                expected_count = bin_sizes[label, bin_index] * probability
                residual = expected_count - counts[label, bin_index, class_index]
                variance = expected_count * (1.0 - probability)
                intercept_gradient += residual
                slope_gradient += residual * scores[bin_index]
                intercept_curvature += variance
                cross_curvature += variance * scores[bin_index]
                slope_curvature += variance * scores[bin_index] * scores[bin_index]

            determinant = intercept_curvature * slope_curvature - cross_curvature * cross_curvature
            intercept_step = (cross_curvature * slope_gradient - slope_curvature * intercept_gradient) / determinant
            slope_step = (cross_curvature * intercept_gradient - intercept_curvature * slope_gradient) / determinant
            step_size = abs(intercept_step) + abs(slope_step)
            max_step = max(max_step, step_size)
            damping = _MAX_STEP / max(step_size, _MAX_STEP)
            weights[label, 0, class_index] += damping * intercept_step
            weights[label, 1, class_index] += damping * slope_step
            for bin_index in range(bin_count):
                if bin_sizes[label, bin_index]:
                    growth = math.expm1(damping * (intercept_step + slope_step * scores[bin_index]))
                    normalizers[label, bin_index] += growth * odds[label, bin_index, class_index]
    return max_step
