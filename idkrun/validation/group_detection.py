"""Detection of groups of related rows: a repeated ID, exact or near duplicates, or autocorrelation in the row order.

Testing on a row whose group is also in the training set leaks information. Grouping independent rows does little harm
as long as the groups are many and small, so a grouping is accepted only if they are.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from idkrun.arrays import Bools, Floats, Ints
from idkrun.validation.duplicate_detection import (
    detect_exact_duplicates,
    detect_near_duplicates,
    is_feature_space_saturated,
)
from idkrun.validation.folds import count_groups_with_same_label
from idkrun.validation.row_similarity import MIN_GROUP_COUNT, is_mean_significantly_greater, standardize_features
from idkrun.validation.serial_correlation import detect_autocorrelated_blocks

_MIN_ROW_COUNT = 40  # With fewer rows, no similarity is significant.
_MIN_GROUPS_PER_CLASS = 3

_ID_NAME_PATTERN = re.compile(
    r"(.*[^a-z])?id|.*(?-i:[a-z]I[dD])"
    r"|(patient|subject|person|participant|user|customer|session|record(ing)?|episode|mrn)[ _.-]?(id|no|nbr|number)?",
    re.IGNORECASE,
)
_MIN_ID_CARDINALITY = 20  # A column with fewer values is categorical, unless it is a non-feature with an ID's name.
_MAX_DISTINCT_ID_FRACTION = 0.98  # Above this, too few IDs repeat to matter.
_MAX_PAIR_COUNT = 20_000
# Limits on the squared distance between rows with equal values, relative to that between rows with adjacent values.
_MAX_DISTANCE_RATIO = 0.7
_MAX_DISTANCE_RATIO_WITH_ID_NAME = 0.95


@dataclass(frozen=True)
class DetectedGroups:
    """The group index (n_rows,) of each row, from 0, and a phrase that says why the rows were grouped."""

    groups: Ints
    reason: str

    def __str__(self) -> str:
        return (
            f"Rows are related ({self.reason}). "
            f"Each of the {self.groups.max() + 1:,} groups is kept on one side of every split."
        )


class _IdColumn(NamedTuple):
    name: str
    codes: Ints  # (n_rows,)
    has_id_name: bool


def detect_groups(
    features: Floats,
    labels: Ints,
    categorical_mask: Bools,
    unused_columns: Mapping[str, Any] | None = None,
    feature_names: Sequence[str] = (),
) -> DetectedGroups | None:
    """Return the groups of related rows, or None if the rows appear independent. The result is deterministic.

    Args:
        features: (n_rows, n_features) The table, in the order of its file.
        labels: (n_rows,) Class indices.
        categorical_mask: (n_features,) The features that hold category codes.
        unused_columns: The columns that no model reads, by name. Any of them can be an ID.
        feature_names: A feature can be an ID only if its name is that of an ID.
    """
    if len(labels) < _MIN_ROW_COUNT:
        return None
    rng = np.random.default_rng(0)
    points = standardize_features(features, categorical_mask, rng)
    id_features = {
        name: values
        for name, values in zip(feature_names, features.T, strict=False)
        if _ID_NAME_PATTERN.fullmatch(name) and len(np.unique(values)) >= _MIN_ID_CARDINALITY
    }
    id_columns = _detect_id_columns({**(unused_columns or {}), **id_features}, points, labels, rng)
    groupings = [DetectedGroups(column.codes, f"the column {column.name!r} is a repeated ID") for column in id_columns]
    if is_feature_space_saturated(features):
        return _merge_groupings(groupings, labels)

    blocks = None if id_columns else detect_autocorrelated_blocks(points, labels, rng)
    if blocks is not None:
        groupings.append(DetectedGroups(blocks, "adjacent rows are autocorrelated"))
    near_duplicates = detect_near_duplicates(points, labels, rng)
    if near_duplicates is not None:
        groupings.append(DetectedGroups(near_duplicates, "some are near duplicates"))
    else:
        exact_duplicates = detect_exact_duplicates(features, points)
        if exact_duplicates is not None:
            groupings.append(DetectedGroups(exact_duplicates, "some are exact duplicates"))
    return _merge_groupings(groupings, labels)


def _merge_groupings(groupings: list[DetectedGroups], labels: Ints) -> DetectedGroups | None:
    """Merge `groupings` in order, skipping any that merges no groups or would leave too few to split."""
    groups: Ints = np.arange(len(labels))
    reasons = []
    for grouping in groupings:
        merged_groups = _join_partitions(groups, grouping.groups)
        if merged_groups.max() < groups.max() and _can_split_groups(merged_groups, labels):
            groups = merged_groups
            reasons.append(grouping.reason)
    return DetectedGroups(groups, "; ".join(reasons)) if reasons else None


def _join_partitions(first_groups: Ints, second_groups: Ints) -> Ints:
    """Return the finest grouping (n_rows,) that keeps together the rows that share a group in either argument."""
    # A bipartite graph, with a node for each group and an edge for each row.
    second_offset = first_groups.max() + 1
    node_count = second_offset + second_groups.max() + 1
    adjacency = coo_array(
        (np.ones(len(first_groups), bool), (first_groups, second_offset + second_groups)),
        shape=(node_count, node_count),
    )
    component_indices = connected_components(adjacency, directed=False)[1]
    return np.unique(component_indices[first_groups], return_inverse=True)[1]


def _can_split_groups(groups: Ints, labels: Ints) -> bool:
    """Return whether there are enough `groups`, none has over half of the rows, and they do not mirror `labels`."""
    group_sizes = np.bincount(groups)
    return bool(
        len(group_sizes) >= MIN_GROUP_COUNT
        and group_sizes.max() <= len(groups) / 2
        and np.median(count_groups_with_same_label(labels, groups)) >= _MIN_GROUPS_PER_CLASS
    )


def _detect_id_columns(
    columns: Mapping[str, Any], points: Floats, labels: Ints, rng: np.random.Generator
) -> list[_IdColumn]:
    """Return those of `columns` that are repeated IDs: those with an ID's name first, by increasing cardinality."""
    id_columns = []
    for name, values in columns.items():
        column = _IdColumn(name, _encode_by_rank(values), has_id_name=bool(_ID_NAME_PATTERN.fullmatch(name)))
        if _is_repeated_id(column, points, labels, rng):
            id_columns.append(column)
    return sorted(id_columns, key=lambda column: (not column.has_id_name, column.codes.max()))


def _is_repeated_id(column: _IdColumn, points: Floats, labels: Ints, rng: np.random.Generator) -> bool:
    """Return whether rows with equal values in `column` are more similar than rows with adjacent values.

    That contrast distinguishes an ID from a measurement such as age, for which the adjacent value is just as similar.
    """
    min_cardinality = MIN_GROUP_COUNT if column.has_id_name else _MIN_ID_CARDINALITY
    if not min_cardinality <= column.codes.max() + 1 <= _MAX_DISTINCT_ID_FRACTION * len(column.codes):
        return False
    anchor_indices, equal_value_indices, next_value_indices = _sample_row_pairs(column.codes, rng)

    def compare_with_anchors(partner_indices: Ints) -> tuple[Floats, Bools]:
        """Return the squared distances of the pairs with equal labels, and the mask of those pairs."""
        same_label_mask = labels[anchor_indices] == labels[partner_indices]
        squared_distances = np.square(points[anchor_indices] - points[partner_indices]).sum(axis=1)
        return squared_distances[same_label_mask], same_label_mask

    within_distances, within_agreement_mask = compare_with_anchors(equal_value_indices)
    between_distances, between_agreement_mask = compare_with_anchors(next_value_indices)
    max_distance_ratio = _MAX_DISTANCE_RATIO_WITH_ID_NAME if column.has_id_name else _MAX_DISTANCE_RATIO
    if is_mean_significantly_greater(max_distance_ratio * between_distances, within_distances):
        return True
    return column.has_id_name and is_mean_significantly_greater(within_agreement_mask, between_agreement_mask)


def _encode_by_rank(values: Any) -> Ints:
    """Return the rank (n_rows,) of each of `values` among the distinct values. Each missing value gets its own code."""
    series = pd.Series(values)
    if series.dtype == object:  # Mixed types cannot be sorted.
        series = series.astype(str).where(series.notna())
    codes = pd.factorize(series, sort=True)[0]
    missing_mask = codes < 0
    return np.where(missing_mask, codes.max() + np.cumsum(missing_mask), codes)


def _sample_row_pairs(codes: Ints, rng: np.random.Generator) -> tuple[Ints, Ints, Ints]:
    """Sample rows whose code repeats. Return their indices, partners with the same code, and partners with the next."""
    shuffled_indices = rng.permutation(len(codes))
    rows_by_code = shuffled_indices[np.argsort(codes[shuffled_indices], kind="stable")]
    (repeat_positions,) = np.nonzero(codes[rows_by_code[:-1]] == codes[rows_by_code[1:]])
    repeat_positions = rng.permutation(repeat_positions)[:_MAX_PAIR_COUNT]
    anchor_indices = rows_by_code[repeat_positions]

    code_counts = np.bincount(codes)
    code_starts = code_counts.cumsum() - code_counts
    next_codes = (codes[anchor_indices] + 1) % len(code_counts)
    next_value_indices = rows_by_code[code_starts[next_codes] + rng.integers(code_counts[next_codes])]
    return anchor_indices, rows_by_code[repeat_positions + 1], next_value_indices
