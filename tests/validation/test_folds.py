"""Stratified splits and folds, with rare classes and groups."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from idkrun.validation.folds import make_stratified_folds, make_stratified_split

LABELS = st.lists(st.integers(0, 6), min_size=2, max_size=60).map(np.array)
FOLD_COUNTS = st.integers(2, 5)
SEEDS = st.integers(0, 99)


@given(LABELS, st.floats(0.1, 0.9), SEEDS)
def test_split_is_proportional_and_trains_on_every_class(labels, test_fraction, seed):
    train_indices, test_indices = make_stratified_split(labels, test_fraction, np.random.default_rng(seed))
    assert sorted([*train_indices, *test_indices]) == list(range(len(labels)))
    assert set(labels[train_indices]) == set(labels)
    for label in set(labels):
        expected_test_count = test_fraction * np.sum(labels == label)
        assert abs(np.sum(labels[test_indices] == label) - expected_test_count) <= 1 + 1e-9


@given(LABELS, FOLD_COUNTS, SEEDS)
def test_folds_hold_out_every_row_once_except_singleton_classes(labels, fold_count, seed):
    splits = make_stratified_folds(labels, fold_count, np.random.default_rng(seed))
    held_out_indices = sorted(index for _, test_indices in splits for index in test_indices)
    assert held_out_indices == np.flatnonzero(np.bincount(labels)[labels] > 1).tolist()
    for train_indices, test_indices in splits:
        assert set(labels[train_indices]) == set(labels)
        assert set(train_indices).isdisjoint(test_indices)


@given(LABELS, FOLD_COUNTS, SEEDS)
def test_grouped_splits_keep_groups_whole_and_train_on_every_class(labels, fold_count, seed):
    rng = np.random.default_rng(seed)
    groups = 7 * rng.integers(0, 12, len(labels))
    splits = [*make_stratified_folds(labels, fold_count, rng, groups), make_stratified_split(labels, 0.5, rng, groups)]
    for train_indices, test_indices in splits:
        assert sorted([*train_indices, *test_indices]) == list(range(len(labels)))
        assert set(groups[train_indices]).isdisjoint(groups[test_indices])
        assert set(labels[train_indices]) == set(labels)


def test_folds_spread_groups_of_rare_class_evenly():
    groups = np.arange(400) // 4
    labels = np.zeros(400, int)
    labels[[1, 50, 102, 203, 399]] = 1
    splits = make_stratified_folds(labels, 5, np.random.default_rng(0), groups)
    assert [labels[test_indices].sum() for _, test_indices in splits] == [1] * 5
