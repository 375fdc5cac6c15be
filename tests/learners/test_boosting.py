"""Tests of boosted stumps, including a comparison with an exhaustive reference implementation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from idkrun import load_dataset
from idkrun.learners.stumps import sparse
from idkrun.learners.stumps.binning import MISSING_BIN, assign_bins, compute_bin_edges
from idkrun.learners.stumps.boosting import StumpBooster
from idkrun.learners.stumps.model import StumpEnsemble


def make_booster(features, round_count=50, regularization=0.0, is_categorical=False):
    features = np.asarray(features, float)
    binned = assign_bins(features, compute_bin_edges(features))
    return StumpBooster(binned, np.full(len(binned), is_categorical), round_count, regularization)


def make_weighted_data(seed, row_count, column_count, missing_rate=0.0):
    """Return features (row_count, column_count) and targets, which are noisy labels in {-1, 1} times weights."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count, column_count))
    labels = np.sign(features.sum(axis=1) + rng.normal(size=row_count))
    features[rng.random(features.shape) < missing_rate] = np.nan
    weights = rng.uniform(-0.3, 2, row_count)  # Some are negative.
    return features, labels * weights


def compute_sigmoid_losses(margins):
    return 1 / (1 + np.exp(margins))


def list_split_masks(binned):
    """Return a row mask for every split of every column, with the missing values on either side."""
    masks = [bins <= split_bin for bins in binned for split_bin in np.unique(bins)[:-1]]
    for bins in binned:
        if MISSING_BIN in bins:
            masks += [(bins <= split_bin) | (bins == MISSING_BIN) for split_bin in np.unique(bins)[:-2]]
    return masks


def compute_reference_scores(binned, targets, round_count, regularization):
    """Return the scores (n_rows,) of a booster that tries every split of every column in every round."""
    weights = np.abs(targets)
    labels = np.sign(targets)
    l2_penalty = 5 * weights.mean()
    initial_odds = (weights @ (labels > 0) + l2_penalty / 2) / (weights @ (labels < 0) + l2_penalty / 2)
    scores = np.full(len(labels), np.log(initial_odds))
    split_masks = list_split_masks(binned)
    for round_index in range(round_count):
        is_logistic = round_index < (round_count + 1) // 2
        losses = compute_sigmoid_losses(labels * scores)
        gradients = targets * (losses if is_logistic else 2 * losses * (1 - losses))
        hessians = weights * losses * (1 - losses)
        l1_penalty = regularization * (weights @ losses) * (0.5 if is_logistic else 1)
        candidates = []
        for split_mask in split_masks:
            gain = 0
            steps = np.zeros(len(scores))
            for leaf_mask in (split_mask, ~split_mask):
                leaf_gradient = gradients[leaf_mask].sum()
                shrunk_gradient = max(abs(leaf_gradient) - l1_penalty, 0)
                step_size = min(shrunk_gradient / (hessians[leaf_mask].sum() + l2_penalty), 3)
                gain += step_size * shrunk_gradient
                steps[leaf_mask] = step_size * np.sign(leaf_gradient)
            candidates.append((gain, steps))
        _, best_steps = max(candidates, key=lambda candidate: candidate[0])
        scores = scores + best_steps
    return scores


@pytest.mark.parametrize("seed", range(4))
# With one column or two rounds, the lazy search covers every column in every round.
@pytest.mark.parametrize(("column_count", "round_count"), [(1, 8), (5, 2)])
@pytest.mark.parametrize(("missing_rate", "regularization"), [(0, 0), (0.2, 0.02)])
def test_fit_matches_reference_implementation(seed, column_count, round_count, missing_rate, regularization):
    features, targets = make_weighted_data(seed, 123, column_count, missing_rate)
    booster = make_booster(features, round_count, regularization)
    stumps, probabilities = booster.fit(targets)
    expected_scores = compute_reference_scores(booster.binned, targets, round_count, regularization)
    assert np.ptp(expected_scores) > 0.5
    np.testing.assert_allclose(stumps.predict_scores(booster.binned)[0], expected_scores, atol=1e-5)
    np.testing.assert_allclose(probabilities, 1 - compute_sigmoid_losses(expected_scores), atol=1e-5)


def test_lazy_column_search_is_within_5_percent_of_exhaustive_loss():
    features, targets = make_weighted_data(0, 300, 6)
    booster = make_booster(features, round_count=30)
    stumps, _ = booster.fit(targets)

    def compute_total_loss(scores):
        return np.abs(targets) @ compute_sigmoid_losses(np.sign(targets) * scores)

    lazy_loss = compute_total_loss(stumps.predict_scores(booster.binned)[0])
    exhaustive_loss = compute_total_loss(compute_reference_scores(booster.binned, targets, 30, 0))
    assert lazy_loss < 1.05 * exhaustive_loss


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_fit_is_invariant_to_weight_scale(scale):
    features, targets = make_weighted_data(1, 200, 3)
    booster = make_booster(features, round_count=20, regularization=0.01)
    _, expected_probabilities = booster.fit(targets)
    _, probabilities = booster.fit(scale * targets)
    np.testing.assert_allclose(probabilities, expected_probabilities, atol=1e-5)


def test_single_stump_separates_arbitrary_category_subset():
    codes = np.arange(400) % 10
    positive_mask = np.isin(codes, [1, 4, 5, 9])
    booster = make_booster(codes[:, None], round_count=1, is_categorical=True)
    _, probabilities = booster.fit(np.where(positive_mask, 1.0, -1.0))
    np.testing.assert_array_equal(probabilities > 0.5, positive_mask)


@pytest.mark.parametrize("missing_label", [0, 1])
def test_missing_values_go_to_leaf_with_same_label(missing_label):
    features = np.repeat([0, 1, np.nan], 50)[:, None]
    positive_mask = np.repeat([0, 1, missing_label], 50) == 1
    _, probabilities = make_booster(features, round_count=1).fit(np.where(positive_mask, 1.0, -1.0))
    np.testing.assert_array_equal(probabilities > 0.5, positive_mask)


@pytest.mark.parametrize("majority_value", [0, 1])
def test_missing_values_unseen_in_training_go_to_larger_leaf(majority_value):
    minority_value = 1 - majority_value
    values = np.repeat([majority_value, minority_value], [90, 30])
    stumps, _ = make_booster(values[:, None], round_count=1).fit(2.0 * values - 1)
    [scores] = stumps.predict_scores(np.array([[0, 1, MISSING_BIN]], np.uint8))
    assert scores[2] == scores[majority_value]
    assert scores[majority_value] != scores[minority_value]


def test_fit_stops_when_no_gradient_exceeds_regularization():
    features, targets = make_weighted_data(2, 300, 3)
    booster = make_booster(features, round_count=400, regularization=0.1)
    stumps, _ = booster.fit(targets)
    assert stumps.masks[0, 0] != 0
    assert stumps.masks[0, -1] == 0

    losses = compute_sigmoid_losses(np.sign(targets) * stumps.predict_scores(booster.binned)[0])
    row_gradients = targets * losses * (1 - losses)
    stump_gradients = [
        row_gradients @ np.where(bins <= split_bin, 1, -1)
        for bins in booster.binned
        for split_bin in range(MISSING_BIN)
    ]
    total_loss = np.abs(targets) @ losses
    assert np.abs(stump_gradients).max() / total_loss <= 0.1 + 1e-6


def test_fit_does_not_collapse_to_majority_class():
    pima = load_dataset("pima")
    booster = make_booster(pima.drop(columns=["glucose", "insulin", "diabetes"]))
    _, probabilities = booster.fit(2.0 * pima.diabetes.values - 1)
    error_rate = ((probabilities > 0.5) != pima.diabetes).mean()
    majority_class_error_rate = pima.diabetes.mean()
    assert error_rate < majority_class_error_rate - 0.05


@given(st.lists(st.sampled_from([0.0, 1.0, -1.0, 1e-320, 1e12]), min_size=1, max_size=30), st.sampled_from([1, 2000]))
def test_fit_stays_finite_for_extreme_weights_and_separable_rows(targets, round_count):
    booster = make_booster(np.arange(len(targets))[:, None], round_count)
    stumps, probabilities = booster.fit(np.array(targets))
    assert np.isfinite(stumps.leaf_values).all()
    assert (probabilities >= 0).all()
    assert (probabilities <= 1).all()
    assert (np.abs(stumps.compute_margins(booster.binned)) <= 1 + 1e-12).all()


def test_predict_scores_matches_direct_sum_across_blocks():
    rng = np.random.default_rng(0)
    binned = rng.integers(64, size=(4, 2500), dtype=np.uint8)
    stumps = StumpEnsemble(
        columns=rng.integers(4, size=(2, 7)),
        masks=rng.integers(-(2**63), 2**63, (2, 7)),
        leaf_values=rng.random((2, 7, 2)),
    )
    leaf_indices = (stumps.masks[:, :, None] >> binned[stumps.columns]) & 1
    expected = np.take_along_axis(stumps.leaf_values, leaf_indices, 2).sum(axis=1)
    np.testing.assert_allclose(stumps.predict_scores(binned), expected)


@pytest.mark.parametrize("column", [-1, 2])
def test_predict_scores_rejects_out_of_range_column(column):
    stumps = StumpEnsemble(np.array([[column]]), np.array([[1]]), np.ones((1, 1, 2)))
    with pytest.raises(ValueError, match="does not have"):
        stumps.predict_scores(np.zeros((2, 3), np.uint8))


def test_high_cardinality_noise_column_barely_increases_test_error():
    rng = np.random.default_rng(0)
    train_count = 400

    def compute_test_error(binned, labels):
        booster = StumpBooster(binned[:, :train_count].copy(), np.array([False, True]), 50, 0.025)
        stumps, _ = booster.fit(labels[:train_count])
        error_mask = np.sign(stumps.predict_scores(binned)[0]) != labels
        return error_mask[train_count:].mean()

    error_increases = []
    for _ in range(20):
        features = np.column_stack([rng.normal(size=5000), rng.integers(60, size=5000)])
        labels = np.sign(features[:, 0] + 1.5 * rng.normal(size=5000))
        binned = assign_bins(features, compute_bin_edges(features))
        error_increases.append(compute_test_error(binned, labels) - compute_test_error(binned[:1], labels))
    assert np.mean(error_increases) < 0.015


@pytest.mark.parametrize("row_count", [7, 300, 1001])
def test_sparse_and_dense_histograms_give_identical_stumps(row_count, monkeypatch):
    rng = np.random.default_rng(row_count)
    features = rng.normal(size=(row_count, 7))
    targets = np.sign(features.sum(axis=1)) * rng.random(row_count)
    # The modes of the first five columns are 0, 1, 0, NaN and 0.
    features[:, :2] = features[:, :2] > [1.3, -1.3]
    features[:, 2:4] = np.where(np.abs(features[:, 2:4]) > 1.5, features[:, 2:4], [0, np.nan])
    features[:, 4] = 0
    booster = make_booster(features)
    sparse_stumps, _ = booster.fit(targets)
    if row_count >= 10:
        assert sparse.find_sparse_columns(booster.binned).sparse_mask.tolist() == [True] * 5 + [False] * 2

    monkeypatch.setattr(sparse, "_MIN_MODE_FRACTION", 2)  # No column is sparse.
    dense_stumps, _ = make_booster(features).fit(targets)
    np.testing.assert_equal(vars(sparse_stumps), vars(dense_stumps))
