"""Detection of repeated IDs, duplicates and autocorrelation, and its false positives on independent rows."""

import numpy as np
import pytest

from idkrun.validation.group_detection import detect_groups

SEEDS = range(4)


def make_patient_visits(seed, patient_count, visit_count=1, jitter=0.01, log_odds_shift=0.0):
    """Return features, labels and patient IDs. A patient's visits differ only by `jitter`, and share a noisy label."""
    rng = np.random.default_rng(seed)
    patient_features = rng.normal(size=(patient_count, 4))
    scores = patient_features[:, 0] + patient_features[:, 2] + rng.logistic(size=patient_count) + log_odds_shift
    patient_ids = np.repeat(np.arange(patient_count), visit_count)
    features = patient_features[patient_ids] + jitter * rng.normal(size=(len(patient_ids), 4))
    return features, (scores > 0)[patient_ids].astype(int), patient_ids


def shuffle_rows(*arrays):
    order = np.random.default_rng(0).permutation(len(arrays[0]))
    return [array[order] for array in arrays]


def detect_numeric_groups(X, y, **unused_columns):
    return detect_groups(X, y, np.zeros(X.shape[1], bool), unused_columns)


def compute_intact_fraction(groups, true_groups):
    """Return the fraction of `true_groups` whose rows are all in one of `groups`."""
    return np.mean([len(set(groups[true_groups == group])) == 1 for group in set(true_groups)])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("options", "expected_reason"),
    [
        ({"visit_count": 8}, "near duplicates"),
        ({"visit_count": 2}, "near duplicates"),
        ({"visit_count": 4, "log_odds_shift": -4}, "near duplicates"),
        ({"visit_count": 4, "jitter": 0}, "exact duplicates"),
    ],
)
def test_detect_groups_finds_shuffled_duplicates(seed, options, expected_reason):
    X, y, patient_ids = shuffle_rows(*make_patient_visits(seed, 400, **options))
    detected = detect_numeric_groups(X, y)
    assert expected_reason in str(detected)
    assert compute_intact_fraction(detected.groups, patient_ids) == 1
    assert detected.groups.max() > 350


@pytest.mark.parametrize("column_name", ["patient", "x7"])
def test_detect_groups_finds_id_column_of_weakly_similar_rows(column_name):
    X, y, patient_ids = shuffle_rows(*make_patient_visits(0, 100, 6, jitter=0.8))
    text_ids = np.char.add("p", patient_ids.astype(str)).astype(object)
    detected = detect_numeric_groups(X, y, **{column_name: text_ids, "row": np.arange(600)})
    assert repr(column_name) in detected.reason
    assert compute_intact_fraction(detected.groups, patient_ids) == 1
    assert detected.groups.max() == 99


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("noise_column_count", [0, 15])
def test_detect_groups_splits_autocorrelated_rows_between_episodes(seed, noise_column_count):
    rng = np.random.default_rng(seed)
    episode_ids = np.repeat(np.arange(60), 25)
    random_walks = rng.normal(size=(60, 1, 3)) + 0.05 * rng.normal(size=(60, 25, 3)).cumsum(axis=1)
    X = np.hstack((random_walks.reshape(-1, 3), rng.normal(size=(1500, noise_column_count))))
    detected = detect_numeric_groups(X, rng.integers(2, size=60)[episode_ids])
    assert "autocorrelated" in detected.reason
    assert compute_intact_fraction(detected.groups, episode_ids) > 0.95


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("row_count", [80, 2000])
def test_detect_groups_ignores_sorted_or_rounded_independent_rows(seed, row_count):
    X, y, _ = make_patient_visits(seed, row_count)
    for order in (np.arange(row_count), np.argsort(y), np.argsort(X[:, 0]), np.lexsort((X[:, 0], y))):
        assert detect_numeric_groups(X[order], y[order]) is None
    for rounded_features in (X.round(), X.round(1), X[:, :1].round(2), np.sign(X)):
        assert detect_numeric_groups(rounded_features, y) is None
    unused_columns = {"age": (10 * X[:, 0]).round(), "ward_id": np.arange(row_count) % 7, "outcome": y}
    assert detect_numeric_groups(X[:, 1:], y, **unused_columns) is None


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("column_count", "bin_edges"), [(25, [0]), (12, [-0.6, -0.2, 0.2, 0.6])])
def test_detect_groups_distinguishes_duplicates_from_correlated_discrete_columns(seed, column_count, bin_edges):
    rng = np.random.default_rng(seed)
    latent_values = 1.5 * rng.normal(size=(600, 1)) + rng.normal(size=(600, column_count))
    X = np.digitize(latent_values, bin_edges).astype(float)
    y = (latent_values[:, 0] + rng.normal(size=600) > 0).astype(int)
    assert len(np.unique(X, axis=0)) < 570
    assert detect_numeric_groups(X, y) is None
    assert "duplicates" in detect_numeric_groups(*shuffle_rows(np.tile(X, (2, 1)), np.tile(y, 2))).reason


@pytest.mark.parametrize("seed", SEEDS)
def test_detect_groups_ignores_large_variance_in_rare_class(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(4000, 4))
    y = (rng.random(4000) < 0.08).astype(int)
    X[:, 0] *= np.where(y, 30, 1)
    assert detect_numeric_groups(X, y) is None


def test_detect_groups_ignores_clusters_that_are_classes():
    rng = np.random.default_rng(0)
    y = rng.integers(30, size=1500)
    X = 20 * rng.normal(size=(30, 5))[y] + rng.normal(size=(1500, 5))
    assert detect_numeric_groups(X, y, copy_of_label=y) is None


@pytest.mark.parametrize(
    ("feature_name", "is_id"), [("PatientID", True), ("subject", True), ("patient_age", False), ("lipid", False)]
)
def test_detect_groups_treats_feature_as_id_only_by_name(feature_name, is_id):
    X, y, patient_ids = shuffle_rows(*make_patient_visits(0, 100, 6, jitter=3))
    features = np.column_stack((X, patient_ids))
    detected = detect_groups(features, y, np.zeros(5, bool), feature_names=[*"abcd", feature_name])
    assert (detected is not None) == is_id
