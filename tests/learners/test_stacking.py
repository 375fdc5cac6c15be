"""Tests of the stacked ensemble and its members, mostly against direct reference computations."""

from itertools import product

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from idkrun import InputError
from idkrun.learners import kernel_ridge_fitting
from idkrun.learners.additive import AdditiveModel, ObliviousTrees
from idkrun.learners.early_stopping import BoostingProblem, EarlyStoppingBooster
from idkrun.learners.feature_encoder import FeatureEncoder
from idkrun.learners.kernel_ridge import KernelRidge
from idkrun.learners.kernel_ridge_fitting import _NystromSolver, fit_kernel_ridge
from idkrun.learners.oblivious_trees import BoostingState, TreeHyperparameters, grow_trees
from idkrun.learners.softmax_regression import minimize_softmax_loss
from idkrun.learners.stacking import fit_stacked_ensemble
from idkrun.learners.training_set import TrainingSet
from idkrun.validation.folds import make_stratified_folds
from tests.stages.clinic import make_numeric_data


def compute_leaf_indices(features, split_features, thresholds):
    """Return the leaf index in one oblivious tree of each row of `features` (n_features, n_rows)."""
    splits = zip(split_features, thresholds, strict=True)
    return sum((features[feature] > threshold) << level for level, (feature, threshold) in enumerate(splits))


def make_training_set(features, labels=None, groups=None):
    """Return `features` (n_features, n_rows) with unit weights and five folds. By default there is one class."""
    if labels is None:
        labels = np.zeros(features.shape[1], int)
    folds = make_stratified_folds(labels, 5, np.random.default_rng(0), groups)
    return TrainingSet(features, labels, np.ones(len(labels)), folds, groups)


def test_encoder_imputes_flags_missing_values_and_one_hot_encodes():
    training_features = np.array([[1, 0], [np.nan, 0], [3, 1], [8, 1], [3, 2]])
    encoder = FeatureEncoder.fit(training_features, np.array([False, True]))
    encoded = encoder.transform(np.array([[np.nan, 1], [5, np.nan], [7, 2]]))
    # Category 2 has no indicator, because it occurs only once.
    assert encoded.T.tolist() == [[3, 1, 0, 1], [5, 0, 0, 0], [7, 0, 0, 0]]


def test_encoder_rejects_oversized_output_before_allocating_it():
    codes = np.broadcast_to((np.arange(40_000.0) % 200)[:, None], (40_000, 13))
    with pytest.raises(InputError, match="2,600 encoded features"):
        FeatureEncoder.fit(codes, np.ones(13, bool))


@pytest.mark.parametrize(("row_count", "output_count"), [(1, 1), (7, 3), (259, 1), (600, 4)])
def test_additive_scores_match_formula_and_are_independent_of_batch(row_count, output_count):
    rng = np.random.default_rng(row_count)
    trees = ObliviousTrees(
        split_features=np.random.default_rng(0).integers(0, 5, (9, 3)),
        thresholds=rng.normal(size=(9, 3)),
        leaf_values=rng.normal(size=(9, 8, output_count)).astype(np.float32),
    )
    kernel_ridge = KernelRidge(
        offsets=rng.normal(size=5),
        scales=rng.normal(size=5),
        landmarks=rng.normal(size=(5, 21)).astype(np.float32),
        coefficients=rng.normal(size=(output_count, 21)).astype(np.float32),
    )
    model = AdditiveModel(
        intercepts=rng.normal(size=output_count),
        coefficients=rng.normal(size=(5, output_count)),
        feature_ranges=np.tile([-1.0, 1.5], (5, 1)),
        kernel_ridge=kernel_ridge,
        trees=trees,
    )
    features = rng.normal(size=(5, row_count))

    expected = model.intercepts + features.T.clip(-1, 1.5) @ model.coefficients
    scaled_features = (features.T - kernel_ridge.offsets) * kernel_ridge.scales
    squared_distances = np.square(scaled_features[:, :, None] - kernel_ridge.landmarks).sum(axis=1)
    expected += (1 + squared_distances) ** -2 @ kernel_ridge.coefficients.T
    for tree, leaf_values in enumerate(trees.leaf_values):
        expected += leaf_values[compute_leaf_indices(features, trees.split_features[tree], trees.thresholds[tree])]

    scores = model.predict_scores(features)
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    np.testing.assert_array_equal(scores[0], model.predict_scores(features[:, :1].copy())[0])


@pytest.mark.parametrize(("is_softmax", "output_count"), [(True, 2), (True, 3), (False, 1), (False, 3)])
def test_grow_trees_matches_exhaustive_search(is_softmax, output_count):
    rng = np.random.default_rng(output_count)
    row_count = 200
    training_count = 150
    feature_count = 4
    bin_count = 6
    hyperparameters = TreeHyperparameters(
        is_softmax, depth=3, learning_rate=0.3, l2_penalty=2.0, subsample_fraction=1.0
    )
    binned = rng.integers(0, bin_count, (feature_count, row_count)).astype(np.uint8)
    weights = rng.uniform(0.5, 2, row_count)
    if is_softmax:
        targets = np.eye(output_count)[rng.integers(0, output_count, row_count)]
    else:
        targets = rng.normal(size=(row_count, output_count))

    def convert_to_predictions(scores):
        return softmax(scores, axis=1) if is_softmax else scores.copy()

    def sum_by_leaf(leaf_indices, values):
        leaf_indicators = np.eye(2**hyperparameters.depth)[leaf_indices[:training_count]]
        return leaf_indicators.T @ (weights[:, None] * values)[:training_count]

    def compute_gain(split_features, split_bins, residuals, hessians):
        leaf_indices = compute_leaf_indices(binned, split_features, split_bins)
        squared_gradients = np.square(sum_by_leaf(leaf_indices, residuals)).sum(axis=1)
        leaf_hessians = sum_by_leaf(leaf_indices, hessians).sum(axis=1)
        return (squared_gradients / (leaf_hessians + hyperparameters.l2_penalty)).sum()

    scores = np.zeros((row_count, output_count))
    state = BoostingState(binned, targets, weights, convert_to_predictions(scores), training_count)
    trees = grow_trees(state, np.full(feature_count, bin_count), hyperparameters, 4, rng)

    for split_features, split_bins, leaf_values in zip(*trees, strict=True):
        predictions = convert_to_predictions(scores)
        residuals = targets - predictions
        hessians = predictions * (1 - predictions) if is_softmax else np.ones_like(predictions)
        for level in range(hyperparameters.depth):
            best_gain = max(
                compute_gain([*split_features[:level], feature], [*split_bins[:level], split_bin], residuals, hessians)
                for feature, split_bin in product(range(feature_count), range(bin_count - 1))
            )
            gain = compute_gain(split_features[: level + 1], split_bins[: level + 1], residuals, hessians)
            assert gain == pytest.approx(best_gain)
        leaf_indices = compute_leaf_indices(binned, split_features, split_bins)
        leaf_hessians = sum_by_leaf(leaf_indices, hessians) + hyperparameters.l2_penalty
        newton_steps = sum_by_leaf(leaf_indices, residuals) / leaf_hessians
        np.testing.assert_allclose(leaf_values, hyperparameters.learning_rate * newton_steps, atol=1e-12)
        scores += leaf_values[leaf_indices]
    np.testing.assert_allclose(state.predictions, convert_to_predictions(scores), atol=1e-12)


def test_early_stopping_fits_step_function_and_grows_no_trees_on_noise():
    rng = np.random.default_rng(0)
    row_count = 1500
    features = rng.random((3, row_count))
    hyperparameters = TreeHyperparameters(False, depth=3, learning_rate=0.2, l2_penalty=1.0, subsample_fraction=1.0)
    folds = make_stratified_folds(np.zeros(row_count, int), 3, rng)
    positive_mask = (features[0] > 0.3) & (features[2] < 0.6)
    noise = rng.normal(size=row_count)

    def fit_booster(targets):
        problem = BoostingProblem(features, targets[:, None], np.ones(row_count), hyperparameters, max_tree_count=200)
        return EarlyStoppingBooster(problem, folds, rng)

    step_booster = fit_booster(positive_mask.astype(float))
    assert np.mean((step_booster.out_of_fold_predictions[:, 0] > 0.5) != positive_mask) < 0.01
    noise_booster = fit_booster(noise)
    assert noise_booster.tree_count == 0
    assert len(noise_booster.refit_trees().split_features) == 0


@pytest.mark.parametrize("fold_size", [1, 6])
def test_closed_form_held_out_residuals_match_refitting(fold_size):
    rng = np.random.default_rng(0)
    row_count = 30
    landmark_count = 8
    alpha = 0.2
    points = rng.normal(size=(row_count, 2))
    targets = rng.normal(size=(row_count, 2))
    weights = rng.uniform(0.2, 3, row_count)
    point_kernel = (1 + np.square(points[:, None] - points[:landmark_count]).sum(axis=2)) ** -2
    landmark_kernel = point_kernel[:landmark_count]
    fold_masks = [np.arange(row_count) // fold_size == fold for fold in range(row_count // fold_size)]

    solver = _NystromSolver(point_kernel, landmark_kernel, targets, weights)
    fit = solver.fit_best_alpha([alpha], fold_masks if fold_size > 1 else None)

    design = np.column_stack((np.ones(row_count), point_kernel))
    penalty_matrix = np.pad(alpha * landmark_kernel, (1, 0))  # The intercept is not penalized.
    for fold_mask in fold_masks:
        weighted_design = design.T * np.where(fold_mask, 0, weights)
        solution = np.linalg.solve(weighted_design @ design + penalty_matrix, weighted_design @ targets)
        expected_residuals = targets - design @ solution
        np.testing.assert_allclose(fit.held_out_residuals[fold_mask], expected_residuals[fold_mask], atol=1e-3)


@pytest.mark.parametrize("class_count", [2, 4])
def test_softmax_regression_matches_scikit_learn(class_count):
    X, y = make_numeric_data(200, class_count=class_count)
    weights = np.random.default_rng(0).uniform(0.2, 3, len(y))
    l2_penalty = 5.0
    design = np.vstack((np.ones(len(y)), X.T))
    initial_parameters = np.zeros((class_count, len(design)))
    parameters = minimize_softmax_loss(design, np.eye(class_count)[y].T, weights, l2_penalty, initial_parameters)
    expected = LogisticRegression(alpha=l2_penalty, tol=1e-8).fit(X, y, sample_weight=weights).predict_proba(X)
    np.testing.assert_allclose(softmax(parameters @ design, axis=0).T, expected, atol=0.02)


@pytest.mark.parametrize("duplicate_count", [1, 8])
def test_landmarks_differ_from_all_training_rows(duplicate_count):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(6, 100)).repeat(duplicate_count, axis=1)
    groups = np.arange(100).repeat(duplicate_count) if duplicate_count > 1 else None
    model = fit_kernel_ridge(make_training_set(features, groups=groups), np.sin(features[:1].T), rng).model
    unscaled_landmarks = model.landmarks.T / model.scales + model.offsets
    assert np.linalg.norm(unscaled_landmarks[:, None] - features.T, axis=2).min() > 0.05


@pytest.mark.parametrize("max_fit_rows", [10_000, 300])
def test_duplicate_rows_do_not_leak_labels_into_held_out_logits(monkeypatch, max_fit_rows):
    monkeypatch.setattr(kernel_ridge_fitting, "_MAX_FIT_ROWS", max_fit_rows)
    rng = np.random.default_rng(0)
    groups = np.arange(100).repeat(8)
    features = rng.normal(size=(6, 100)).repeat(8, axis=1)
    random_labels = rng.integers(2, size=100)[groups]
    _, held_out_logits = fit_stacked_ensemble(make_training_set(features, random_labels, groups), rng)
    # The error rate would be 0 if duplicates were on both sides of a split.
    assert np.mean((held_out_logits[:, 0] > 0) != random_labels) > 0.3


def test_kernel_ridge_held_out_predictions_cover_rows_outside_subsample(monkeypatch):
    monkeypatch.setattr(kernel_ridge_fitting, "_MAX_FIT_ROWS", 300)
    rng = np.random.default_rng(0)
    features = rng.uniform(-2, 2, (2, 900)) * [[1], [1000]]
    targets = np.sin(features[0] + features[1] / 1000)[:, None]
    fit = fit_kernel_ridge(make_training_set(features), targets, rng)
    assert np.abs(fit.held_out_predictions - targets).mean() < 0.02


def compute_log_loss(reference_logits, labels):
    probabilities = softmax(np.pad(reference_logits, ((0, 0), (1, 0))), axis=1)
    return -np.log(probabilities[np.arange(len(labels)), labels]).mean()


@pytest.mark.parametrize("class_count", [2, 4])
def test_held_out_loss_estimates_test_loss(class_count):
    X_train, y_train = make_numeric_data(900, 0, class_count)
    X_test, y_test = make_numeric_data(5000, 1, class_count)
    training_set = make_training_set(X_train.T.copy(), y_train)
    model, held_out_logits = fit_stacked_ensemble(training_set, np.random.default_rng(0))
    held_out_loss = compute_log_loss(held_out_logits, y_train)
    test_loss = compute_log_loss(model.predict_scores(X_test.T.copy()), y_test)
    assert test_loss == pytest.approx(held_out_loss, rel=0.15)
    assert held_out_loss < 0.4 * np.log(class_count)
