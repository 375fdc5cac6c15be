"""The second level of the fusion model: for each subset of models, a conditional logit that combines their likelihoods.

All classes share the weights, so a subset has at most four for each model. They are fitted to out-of-fold likelihoods,
as in stacking, and so they discount both correlated errors and an overfitted first level.
"""

import math
from typing import NamedTuple

import numpy as np

from idkrun.arrays import Floats, Ints
from idkrun.jit import compile_kernel
from idkrun.streams.fitting.fusion_likelihoods import ClassTargets, OutputLikelihood, fit_reliability_shifts
from idkrun.streams.rule.dtypes import LIKELIHOOD_TERM, MATCH_TERM, PROBABILITY_TERM, RELIABILITY_TERM, TERM_COUNT
from idkrun.streams.rule.fusion import PROBABILITY_OFFSET, apply_softmax
from idkrun.validation.folds import FOLD_COUNT

_WEIGHT_PENALTY = 2.0  # An L2 penalty, which equals a Gaussian prior with a standard deviation of 0.7.
_MAX_ITERATIONS = 25
_LOSS_TOLERANCE = 0.2  # In nats. One more Newton step follows, which removes nearly all of the remainder.
_MIN_DERIVATIVE_PROBABILITY = 1e-5  # Less probable classes are left out of the derivatives, for speed.
_MIN_PROBABILITY = 1e-300


class SubsetPosteriors(NamedTuple):
    """The fitted second level. The first three fields have an entry without each fold, and then one with all.

    Attributes:
        prior_weights: (FOLD_COUNT + 1, n_subsets) As in `RULE_DTYPE`.
        term_weights: (FOLD_COUNT + 1, n_subsets, n_slots, TERM_COUNT) As in `RULE_DTYPE`.
        reliability_shifts: (FOLD_COUNT + 1, n_slots, n_labels, n_slots) As in `RULE_DTYPE`.
        probabilities: (n_subsets, n_rows, n_classes) The out-of-fold posterior, given the subset's valid outputs.
        auxiliary_labels: (n_subsets, n_rows) The highest auxiliary label among those outputs, or 0 if there is none.
        valid_subsets: (n_rows,) The subset of the slots with a valid output.
    """

    prior_weights: Floats
    term_weights: Floats
    reliability_shifts: Floats
    probabilities: Floats
    auxiliary_labels: Ints
    valid_subsets: Ints


def fit_subset_posteriors(
    likelihoods: list[OutputLikelihood], model_probabilities: list[Floats | None], targets: ClassTargets
) -> SubsetPosteriors:
    """Cross-fit the posterior of `targets` for every subset of the slots.

    Args:
        likelihoods: The first level of each slot.
        model_probabilities: The class probabilities (n_rows, n_classes) that each slot's model returned, or None.
        targets: The true classes.
    """
    slot_count = len(likelihoods)
    subset_count = 1 << slot_count
    row_count, class_count = likelihoods[0].logits.shape
    shifts = fit_reliability_shifts(likelihoods, targets)
    # (n_slots, n_rows, n_slots): the shift that each slot's output gives to each other slot.
    row_shifts = np.array([shifts[targets.folds, slot, likelihoods[slot].labels] for slot in range(slot_count)])
    labels = np.array([likelihood.labels for likelihood in likelihoods])
    valid_subsets = np.sum([likelihood.valid_mask << slot for slot, likelihood in enumerate(likelihoods)], axis=0)
    match_indicators = (labels[:, :, None] == np.arange(class_count)) & (labels < targets.class_count)[:, :, None]
    prior_feature = np.broadcast_to(targets.log_prior, (row_count, class_count))

    result = SubsetPosteriors(
        prior_weights=np.ones((FOLD_COUNT + 1, subset_count)),
        term_weights=np.zeros((FOLD_COUNT + 1, subset_count, slot_count, TERM_COUNT)),
        reliability_shifts=shifts,
        probabilities=np.empty((subset_count, row_count, class_count)),
        auxiliary_labels=np.zeros((subset_count, row_count), np.int64),
        valid_subsets=valid_subsets,
    )
    result.probabilities[0] = np.exp(prior_feature)
    for subset in range(1, subset_count):
        slots = [slot for slot in range(slot_count) if subset >> slot & 1]
        total_shifts = row_shifts[slots].sum(axis=0)
        feature_by_term = {}
        for slot in slots:
            feature_by_term[slot, LIKELIHOOD_TERM] = likelihoods[slot].logits
            feature_by_term[slot, MATCH_TERM] = match_indicators[slot]
            if (probabilities := model_probabilities[slot]) is not None:
                feature_by_term[slot, PROBABILITY_TERM] = np.log(probabilities + PROBABILITY_OFFSET)
            if total_shifts[:, slot].any():
                feature_by_term[slot, RELIABILITY_TERM] = match_indicators[slot] * total_shifts[:, slot, None]
        features = np.stack([prior_feature, *feature_by_term.values()], axis=2)
        term_slots, terms = np.transpose(list(feature_by_term))
        # Independent models would have weights of 1, and identical ones of 1 / n. The prior is the geometric mean.
        prior_mean = np.append(1.0, (terms == LIKELIHOOD_TERM) / math.sqrt(len(slots)))
        complete_mask = valid_subsets & subset == subset
        weights = _fit_conditional_logits(features, targets, targets.row_weights * complete_mask, prior_mean)
        result.prior_weights[:, subset] = weights[:, 0]
        result.term_weights[:, subset, term_slots, terms] = weights[:, 1:]

        _predict_conditional_logit(features, weights, targets.folds, result.probabilities[subset])
        max_labels = labels[slots].max(axis=0)
        result.auxiliary_labels[subset] = np.where(max_labels >= targets.class_count, max_labels, 0)
        incomplete_rows = np.flatnonzero(~complete_mask)
        remaining_subsets = valid_subsets[incomplete_rows] & subset
        result.probabilities[subset, incomplete_rows] = result.probabilities[remaining_subsets, incomplete_rows]
    return result


def _fit_conditional_logits(features: Floats, targets: ClassTargets, row_weights: Floats, prior_mean: Floats) -> Floats:
    """Return the weights (FOLD_COUNT + 1, n_features) of `features` (n_rows, n_classes, n_features).

    Newton's method with step halving approaches the optimum on all rows. The last step is then taken once without each
    fold, and once with all: this is the one-step approximation to cross-validation.
    """
    feature_count = len(prior_mean)
    penalty_hessian = _WEIGHT_PENALTY * np.eye(feature_count)
    scratch = np.empty((2, max(features.shape[1:])))
    weights = prior_mean
    step = np.zeros(feature_count)
    fold_steps = np.zeros((FOLD_COUNT + 1, feature_count))
    best_loss = math.inf
    for _ in range(_MAX_ITERATIONS):
        candidate = weights - step
        gradients = np.zeros((FOLD_COUNT + 1, feature_count))  # No row is in the last fold.
        hessians = np.zeros((FOLD_COUNT + 1, feature_count, feature_count))
        rows = (targets.classes, targets.folds, row_weights)
        loss = _accumulate_derivatives(features, rows, candidate, scratch, gradients, hessians)
        loss += _WEIGHT_PENALTY * float(np.square(candidate - prior_mean).sum()) / 2
        if loss > best_loss:
            step = step / 2
            continue
        weights = candidate
        best_loss = loss
        training_gradients = gradients.sum(axis=0) - gradients + _WEIGHT_PENALTY * (weights - prior_mean)
        training_hessians = hessians.sum(axis=0) - hessians + penalty_hessian
        fold_steps = np.linalg.solve(training_hessians, training_gradients[:, :, None])[:, :, 0]
        step = fold_steps[-1]
        if training_gradients[-1] @ step / 2 < _LOSS_TOLERANCE:
            break
    return weights - fold_steps


@compile_kernel(_nrt=False, fastmath={"reassoc"})
def _compute_row_posterior(row_features: Floats, weights: Floats, posterior: Floats) -> None:
    """Write the softmax of `row_features` (n_classes, n_features) times `weights` to the start of `posterior`."""
    class_count, feature_count = row_features.shape
    for class_index in range(class_count):
        logit = 0.0
        for feature in range(feature_count):
            logit += weights[feature] * row_features[class_index, feature]
        posterior[class_index] = logit
    apply_softmax(posterior, class_count)


@compile_kernel(_nrt=False)
def _predict_conditional_logit(features: Floats, weights: Floats, folds: Ints, posteriors: Floats) -> None:
    """Write each row's posterior, by the `weights` of its fold, to `posteriors` (n_rows, n_classes)."""
    for row in range(len(folds)):
        _compute_row_posterior(features[row], weights[folds[row]], posteriors[row])


@compile_kernel(_nrt=False, fastmath={"reassoc"})
def _accumulate_derivatives(
    features: Floats,
    rows: tuple[Ints, Ints, Floats],
    weights: Floats,
    scratch: Floats,
    gradients: Floats,
    hessians: Floats,
) -> float:
    """Return the negative log-likelihood at `weights`, and add each fold's derivatives to `gradients` and `hessians`.

    `rows` holds the class, the fold and the weight of each row. `scratch` has two rows of work space.
    """
    classes, folds, row_weights = rows
    row_count, class_count, feature_count = features.shape
    posterior = scratch[0]
    deviations = scratch[1]
    loss = 0.0
    for row in range(row_count):
        row_weight = row_weights[row]
        row_features = features[row]
        _compute_row_posterior(row_features, weights, posterior)
        loss -= row_weight * math.log(posterior[classes[row]] + _MIN_PROBABILITY)
        gradient = gradients[folds[row]]
        hessian = hessians[folds[row]]

        # The Hessian is the covariance of the features. They are centered on the most probable class, whose own term
        # then vanishes, so that a row with a confident posterior takes little time.
        top_class = 0
        for class_index in range(class_count):
            if posterior[class_index] > posterior[top_class]:
                top_class = class_index
        top_features = row_features[top_class]
        for feature in range(feature_count):
            deviations[feature] = 0.0
        has_hessian_term = False
        for class_index in range(class_count):
            probability = posterior[class_index]
            if class_index == top_class or probability < _MIN_DERIVATIVE_PROBABILITY:
                continue
            has_hessian_term = True
            class_features = row_features[class_index]
            for first in range(feature_count):
                weighted_deviation = probability * (class_features[first] - top_features[first])
                deviations[first] += weighted_deviation
                weighted_deviation *= row_weight
                for second in range(feature_count):
                    hessian[first, second] += weighted_deviation * (class_features[second] - top_features[second])
        for first in range(feature_count):
            mean_feature = top_features[first] + deviations[first]
            gradient[first] += row_weight * (mean_feature - row_features[classes[row], first])
            if has_hessian_term:
                for second in range(feature_count):
                    hessian[first, second] -= row_weight * deviations[first] * deviations[second]
    return loss
