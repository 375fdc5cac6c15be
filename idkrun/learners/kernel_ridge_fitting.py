"""Fitting of kernel ridge regression by the Nyström method, with hyperparameters selected on held-out rows.

It is the smooth nonlinear member of the stacked ensemble, for data that neither a linear model nor trees fit well.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import eigh

from idkrun.arrays import Bools, Floats, Ints
from idkrun.learners.kernel_ridge import KernelRidge
from idkrun.learners.training_set import TrainingSet

# More landmarks make prediction slower, so their loss is multiplied by this factor in model selection.
_LOSS_MULTIPLIER_BY_LANDMARK_COUNT = {32: 1.0, 256: 1.02}
_MAX_LANDMARKS = max(_LOSS_MULTIPLIER_BY_LANDMARK_COUNT)
_RELATIVE_GAMMAS = (0.3, 2.0)  # Each is divided by the median squared distance between rows.
_MIN_MEDIAN_SQUARED_DISTANCE = 0.1
_ALPHAS = (0.003, 0.03, 0.2, 1.0, 4.0)  # The candidate L2 penalties.
_MAX_FIT_ROWS = 10_000
# A fixed standard deviation for 0/1 features, so that a rare category is no more distant than a frequent one.
_INDICATOR_STANDARD_DEVIATION = 0.7
_ROWS_PER_LANDMARK = 5
_DIRICHLET_CONCENTRATION = 10.0  # Of the weights with which rows are mixed into a landmark.
_KERNEL_JITTER = 1e-5  # Keeps the landmarks' kernel matrix positive definite.
_INTERCEPT_PENALTY = 1e-9  # Keeps a fold's normal equations nonsingular.


class KernelRidgeFit(NamedTuple):
    """The result of `fit_kernel_ridge`."""

    model: KernelRidge
    intercepts: Floats  # (n_outputs,)
    held_out_predictions: Floats  # (n_rows, n_outputs): from a model that excludes the row and its group.


class _RidgeParameters(NamedTuple):
    coefficients: Floats  # (n_landmarks, n_outputs)
    intercepts: Floats  # (n_outputs,)


class _CrossValidationResult(NamedTuple):
    weighted_residuals: Floats  # (n_rows, n_outputs): held-out residuals times the square roots of the row weights.
    fold_parameters: list[_RidgeParameters]  # Fitted without each fold. Empty for leave-one-out.


class _RidgeFit(NamedTuple):
    held_out_loss: float
    held_out_residuals: Floats  # (n_rows, n_outputs)
    parameters: _RidgeParameters  # Fitted on all rows.
    fold_parameters: list[_RidgeParameters]  # Fitted without each fold. Empty for leave-one-out.


def fit_kernel_ridge(training_set: TrainingSet, targets: Floats, rng: np.random.Generator) -> KernelRidgeFit:
    """Fit `targets` (n_rows, n_outputs) on a random subsample of at most `_MAX_FIT_ROWS` rows of `training_set`.

    The kernel width, the landmark count and the L2 penalty are selected by leave-one-out cross-validation, or by the
    training set's folds if it has groups.
    """
    features = training_set.features
    offsets = features.mean(axis=1)
    scales = _compute_feature_scales(features)
    fit_indices = rng.permutation(len(targets))[:_MAX_FIT_ROWS]
    points = (features.T[fit_indices] - offsets) * scales
    groups = None if training_set.groups is None else training_set.groups[fit_indices]

    # The rows are in random order, so the first ones are a random sample of anchors for the landmarks.
    anchor_distances = _compute_squared_distances(points[:_MAX_LANDMARKS], points)
    median_distance = float(np.median(anchor_distances[:, : len(anchor_distances)]))
    gammas = [gamma / max(median_distance, _MIN_MEDIAN_SQUARED_DISTANCE) for gamma in _RELATIVE_GAMMAS]
    landmarks = _mix_landmarks(points, anchor_distances, groups, rng)
    gamma, landmark_count, best_fit = _select_hyperparameters(
        training_set, fit_indices, targets[fit_indices], points, landmarks, gammas
    )

    def build_model(parameters: _RidgeParameters) -> KernelRidge:
        # Scaling all coordinates by the square root of gamma makes gamma 1.
        coordinate_scale = np.sqrt(gamma)
        return KernelRidge(
            offsets,
            coordinate_scale * scales,
            landmarks=np.ascontiguousarray((coordinate_scale * landmarks[:landmark_count]).T, np.float32),
            coefficients=np.ascontiguousarray(parameters.coefficients.T, np.float32),
        )

    # A row outside the subsample is held out of the final model, unless its group is in the subsample. So if there
    # are groups, its prediction comes from the model without its fold.
    if best_fit.fold_parameters:
        test_sets = [test_indices for _, test_indices in training_set.folds]
        parameter_sets = best_fit.fold_parameters
    else:
        test_sets = [np.arange(len(targets))]
        parameter_sets = [best_fit.parameters]
    held_out_predictions = np.zeros_like(targets)
    for test_indices, parameters in zip(test_sets, parameter_sets, strict=True):
        unsampled_indices = np.setdiff1d(test_indices, fit_indices)
        predictions = np.tile(parameters.intercepts, (len(unsampled_indices), 1))
        build_model(parameters).add_scores(predictions, features.take(unsampled_indices, axis=1))
        held_out_predictions[unsampled_indices] = predictions
    held_out_predictions[fit_indices] = targets[fit_indices] - best_fit.held_out_residuals
    return KernelRidgeFit(build_model(best_fit.parameters), best_fit.parameters.intercepts, held_out_predictions)


def _compute_feature_scales(features: Floats) -> Floats:
    """Return the inverse standard deviation of each of `features` (n_features, n_rows), or 0 for a constant one."""
    standard_deviations = features.std(axis=1)
    indicator_mask = ((features == 0) | (features == 1)).all(axis=1)
    standard_deviations[indicator_mask] = _INDICATOR_STANDARD_DEVIATION
    varying_mask = np.ptp(features, axis=1) * standard_deviations > 0
    return 1 / np.where(varying_mask, standard_deviations, np.inf)


def _compute_squared_distances(left: Floats, right: Floats) -> Floats:
    """Return the squared Euclidean distances (n_left, n_right) between the rows of `left` and of `right`."""
    squared_norm_sums = np.square(left).sum(axis=1)[:, None] + np.square(right).sum(axis=1)
    return np.maximum(squared_norm_sums - 2 * left @ right.T, 0)


def _evaluate_kernel(squared_distances: Floats, gamma: float) -> Floats:
    """Return the rational quadratic kernel 1 / (1 + gamma d²)² of `squared_distances`."""
    return 1 / np.square(1 + gamma * squared_distances)


def _mix_landmarks(points: Floats, anchor_distances: Floats, groups: Ints | None, rng: np.random.Generator) -> Floats:
    """Return landmarks (n_anchors, n_features), each a random convex combination of the points nearest to an anchor.

    The anchors are the first rows of `points` (n_rows, n_features), and `anchor_distances` (n_anchors, n_rows) holds
    their squared distances. Mixing ensures that a saved model contains no training row.
    """
    anchor_count = len(anchor_distances)
    if groups is not None:
        # Exclude the rest of the anchor's group: a mixture of a row's duplicates would equal that row.
        same_group_mask = groups[:anchor_count, None] == groups
        other_row_mask = np.arange(anchor_count)[:, None] != np.arange(len(groups))
        anchor_distances = np.where(same_group_mask & other_row_mask, np.inf, anchor_distances)
    neighbor_count = min(_ROWS_PER_LANDMARK, len(points))
    neighbor_indices = np.argpartition(anchor_distances, neighbor_count - 1, axis=1)[:, :neighbor_count]
    mixing_weights = rng.dirichlet(np.full(neighbor_count, _DIRICHLET_CONCENTRATION), anchor_count)
    return np.einsum("ij,ijk->ik", mixing_weights, points[np.sort(neighbor_indices, axis=1)])


def _select_hyperparameters(
    training_set: TrainingSet,
    fit_indices: Ints,
    targets: Floats,
    points: Floats,
    landmarks: Floats,
    gammas: list[float],
) -> tuple[float, int, _RidgeFit]:
    """Return the gamma and the landmark count with the lowest held-out loss, and their fit at the best L2 penalty.

    `targets` (n_fit_rows, n_outputs) and the scaled `points` (n_fit_rows, n_features) belong to the rows
    `fit_indices` of `training_set`.
    """
    weights = training_set.weights[fit_indices]
    fold_masks = None
    if training_set.groups is not None:
        fold_masks = [np.isin(fit_indices, test_indices) for _, test_indices in training_set.folds]
    max_penalty_scale = training_set.penalty_scales[0]
    alphas = sorted({*_ALPHAS, *(alpha * max_penalty_scale for alpha in _ALPHAS[-2:])})
    point_distances = _compute_squared_distances(points, landmarks)
    landmark_distances = _compute_squared_distances(landmarks, landmarks)

    fits: dict[tuple[float, int], _RidgeFit] = {}
    selection_losses: dict[tuple[float, int], float] = {}
    for gamma in gammas:
        point_kernel = _evaluate_kernel(point_distances, gamma)
        landmark_kernel = _evaluate_kernel(landmark_distances, gamma)
        for count, loss_multiplier in _LOSS_MULTIPLIER_BY_LANDMARK_COUNT.items():
            solver = _NystromSolver(point_kernel[:, :count], landmark_kernel[:count, :count], targets, weights)
            fit = solver.fit_best_alpha(alphas, fold_masks)
            fits[gamma, count] = fit
            selection_losses[gamma, count] = loss_multiplier * fit.held_out_loss
    best_gamma, best_count = min(fits, key=lambda key: selection_losses[key])
    return best_gamma, best_count, fits[best_gamma, best_count]


class _NystromSolver:
    """A solver of weighted ridge regression on kernel values, with the landmarks' kernel matrix as the penalty.

    It works in the generalized eigenbasis that diagonalizes both the Gram matrix and the penalty. In that basis the
    solution for every L2 penalty, and every leave-one-out residual, has a closed form.

    Args:
        point_kernel: The kernel values (n_rows, n_landmarks) between the rows and the landmarks.
        landmark_kernel: The kernel values (n_landmarks, n_landmarks) between the landmarks.
        targets: The targets (n_rows, n_outputs).
        weights: The row weights (n_rows,).
    """

    def __init__(self, point_kernel: Floats, landmark_kernel: Floats, targets: Floats, weights: Floats) -> None:
        self._root_weights = np.sqrt(weights)[:, None]
        self._normalized_weights = weights / weights.sum()
        self._kernel_means = self._normalized_weights @ point_kernel
        self._target_means = self._normalized_weights @ targets
        self._centered_targets = self._root_weights * (targets - self._target_means)
        centered_kernel = self._root_weights * (point_kernel - self._kernel_means)
        penalty_matrix = landmark_kernel + _KERNEL_JITTER * np.eye(len(landmark_kernel))
        eigenvalues, self._eigenvectors = eigh(centered_kernel.T @ centered_kernel, penalty_matrix)
        self._eigenvalues = np.maximum(eigenvalues, 0)
        self._design = centered_kernel @ self._eigenvectors

    def fit_best_alpha(self, alphas: list[float], fold_masks: list[Bools] | None) -> _RidgeFit:
        """Return the fit at the L2 penalty in `alphas` with the lowest held-out squared error.

        Each of `fold_masks` (n_rows,) is held out in turn. If `fold_masks` is None, each row is.
        """
        moments = self._design.T @ self._centered_targets
        solutions = [moments / (self._eigenvalues + alpha)[:, None] for alpha in alphas]
        if fold_masks is None:
            results = self._evaluate_leave_one_out(alphas, solutions)
        else:
            results = self._evaluate_folds(alphas, fold_masks)
        losses = [float(np.square(result.weighted_residuals).sum()) for result in results]
        best_index = int(np.argmin(losses))
        return _RidgeFit(
            held_out_loss=losses[best_index],
            held_out_residuals=results[best_index].weighted_residuals / self._root_weights,
            parameters=self._convert_to_parameters(solutions[best_index], centered_intercepts=0),
            fold_parameters=results[best_index].fold_parameters,
        )

    def _convert_to_parameters(self, solution: Floats, centered_intercepts: Floats | float) -> _RidgeParameters:
        """Convert a `solution` (n_landmarks, n_outputs) in the eigenbasis to parameters on the raw kernel values."""
        coefficients = self._eigenvectors @ solution
        intercepts = self._target_means + centered_intercepts - self._kernel_means @ coefficients
        return _RidgeParameters(coefficients, intercepts)

    def _evaluate_leave_one_out(self, alphas: list[float], solutions: list[Floats]) -> list[_CrossValidationResult]:
        """Return the leave-one-out residuals for each of `alphas`: the training residuals over 1 - leverage."""
        inverse_diagonals = 1 / np.add.outer(alphas, self._eigenvalues)
        # The intercept contributes a row's normalized weight to its leverage.
        leverages_by_alpha = inverse_diagonals @ np.square(self._design).T + self._normalized_weights
        predictions_by_alpha = np.split(self._design @ np.hstack(solutions), len(alphas), axis=1)
        return [
            _CrossValidationResult((self._centered_targets - predictions) / (1 - leverages[:, None]), [])
            for predictions, leverages in zip(predictions_by_alpha, leverages_by_alpha, strict=True)
        ]

    def _evaluate_folds(self, alphas: list[float], fold_masks: list[Bools]) -> list[_CrossValidationResult]:
        """Return the out-of-fold residuals for each of `alphas`, by subtracting each fold from the normal equations."""
        # Without a fold the columns are no longer centered, so the intercept needs a column.
        design = np.hstack((self._root_weights, self._design))
        gram_matrix = np.diag(np.r_[np.square(self._root_weights).sum(), self._eigenvalues])
        moments = design.T @ self._centered_targets
        landmark_count = len(self._eigenvalues)
        results = [_CrossValidationResult(self._centered_targets.copy(), []) for _ in alphas]
        for fold_mask in fold_masks:
            test_design = design[fold_mask]
            train_gram_matrix = gram_matrix - test_design.T @ test_design
            train_moments = moments - test_design.T @ self._centered_targets[fold_mask]
            for alpha, result in zip(alphas, results, strict=True):
                penalty_matrix = np.diag(np.r_[_INTERCEPT_PENALTY, [alpha] * landmark_count])
                solution = np.linalg.solve(train_gram_matrix + penalty_matrix, train_moments)
                result.weighted_residuals[fold_mask] -= test_design @ solution
                result.fold_parameters.append(self._convert_to_parameters(solution[1:], solution[0]))
        return results
