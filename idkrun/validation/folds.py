"""Cross-validation folds and train-test splits that keep each group on one side, and every class in training."""

import numpy as np

from idkrun.arrays import Ints

FOLD_COUNT = 5  # For every cross-validation in the package.

type Split = tuple[Ints, Ints]  # The training row indices, then the test row indices.


def assign_interleaved_folds(groups: Ints) -> Ints:
    """Return the fold index (n_rows,) of each row, for `groups` (n_rows,) that are numbered in time order.

    Groups are assigned round-robin, so the training rows of every fold span the whole time range.
    """
    return groups % FOLD_COUNT


def make_stratified_split(
    labels: Ints, test_fraction: float, rng: np.random.Generator, groups: Ints | None = None
) -> Split:
    """Return one random split that holds out `test_fraction` of each class in `labels` (n_rows,).

    If `groups` (n_rows,) is given, whole groups are held out.
    """
    group_indices, ordered_groups = _shuffle_groups_within_strata(labels, groups, rng)
    # Systematic sampling with a random offset: a group is held out wherever this count increases.
    cumulative_test_counts = np.floor(np.arange(len(ordered_groups) + 1) * test_fraction + rng.random())
    test_groups = ordered_groups[np.diff(cumulative_test_counts) > 0]
    return _split_rows(labels, group_indices, test_groups)


def make_stratified_folds(
    labels: Ints, fold_count: int, rng: np.random.Generator, groups: Ints | None = None
) -> list[Split]:
    """Return up to `fold_count` splits with disjoint test rows, stratified by `labels` (n_rows,).

    If `groups` (n_rows,) is given, whole groups are held out. Every row is tested once, except the only row or group
    of a class. A fold with no test rows is omitted.
    """
    group_indices, ordered_groups = _shuffle_groups_within_strata(labels, groups, rng)
    splits = (_split_rows(labels, group_indices, ordered_groups[fold::fold_count]) for fold in range(fold_count))
    return [(train_indices, test_indices) for train_indices, test_indices in splits if len(test_indices)]


def count_groups_with_same_label(labels: Ints, groups: Ints) -> Ints:
    """Return, for each row, the number of groups that contain its class.

    `labels` and `groups` are (n_rows,), both numbered from 0.
    """
    class_count = labels.max() + 1
    group_label_pairs = np.unique(groups.astype(np.int64) * class_count + labels)
    group_count_by_class = np.bincount(group_label_pairs % class_count)
    return group_count_by_class[labels]


def _shuffle_groups_within_strata(labels: Ints, groups: Ints | None, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Return each row's group index (n_rows,), and all group indices sorted by stratum, shuffled within each stratum.

    Without `groups`, each row is its own group. The stratum of a group is the rarest class in it, so that rare classes
    are spread evenly.
    """
    if groups is None:
        group_indices = np.arange(len(labels))
        strata = labels
    else:
        group_indices = np.unique(groups, return_inverse=True)[1]
        rows_by_class_size = np.argsort(np.bincount(labels)[labels], kind="stable")
        first_occurrences = np.unique(group_indices[rows_by_class_size], return_index=True)[1]
        strata = labels[rows_by_class_size[first_occurrences]]
    shuffled_groups = rng.permutation(len(strata))
    return group_indices, shuffled_groups[np.argsort(strata[shuffled_groups], kind="stable")]


def _split_rows(labels: Ints, group_indices: Ints, test_groups: Ints) -> Split:
    """Hold out `test_groups`. A class that would have no training row keeps its first test group for training."""
    # The rank of a group is its position in `test_groups`. Training groups rank after all of those.
    rank_by_group = np.full(group_indices.max() + 1, len(test_groups))
    rank_by_group[test_groups] = np.arange(len(test_groups))
    row_ranks = rank_by_group[group_indices]
    test_mask = row_ranks < len(test_groups)

    test_only_labels = np.flatnonzero((np.bincount(labels, ~test_mask) == 0) & (np.bincount(labels) > 0))
    for label in test_only_labels:
        class_mask = labels == label
        if test_mask[class_mask].all():  # A group that was kept for an earlier class may contain this class too.
            test_mask[row_ranks == row_ranks[class_mask].min()] = False
    return np.flatnonzero(~test_mask), np.flatnonzero(test_mask)
