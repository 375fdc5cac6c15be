"""Detection of exact and near-duplicate rows that are more frequent than independent sampling explains.

`features` (n_rows, n_features) is the table, `points` is its result from `standardize_features`, and `labels` (n_rows,)
is numbered from 0. Each detector returns the group index (n_rows,) of each row, or None.
"""

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from idkrun.arrays import Bools, Floats, Ints
from idkrun.validation.row_similarity import MAX_SAMPLE_ROWS, MIN_GROUP_COUNT, is_mean_significantly_greater

# With a smaller fraction of related rows, an error rate changes by less than the width of its confidence interval.
_MIN_RELATED_FRACTION = 0.02

# Exact duplicates. The expected counts are those of `_estimate_expected_duplicates`.
_MAX_DISCRETE_LEVELS = 20
_SATURATED_EXPECTED_DUPLICATES = 0.05
_IMPROBABLE_EXPECTED_DUPLICATES = 0.01
_DEPENDENCE_SAFETY_FACTOR = 30  # Dependent columns produce far more equal rows than independent columns would.

# Near duplicates.
_QUERY_COUNT = 256  # Rows whose distances to all other rows are computed.
_QUERY_BATCH_SIZE = 32
_DISTANCE_BIN_COUNT = 64  # The squared distance grows by a factor of √2 from each bin to the next.
_MIN_CLUSTER_COUNT = 20  # A typical cluster has no more rows than if the table had this many clusters.
_TREE_COUNT = 8
_MAX_LEAF_SIZE = 64
_LEAF_BATCH_SIZE = 256


def is_feature_space_saturated(features: Floats) -> bool:
    """Return whether so few distinct rows are possible that new rows will repeat these, so duplicates leak nothing."""
    sampled_features = features[:: len(features) // MAX_SAMPLE_ROWS + 1]
    if any(len(np.unique(values)) > _MAX_DISCRETE_LEVELS for values in sampled_features.T):
        return False
    return bool(np.median(_estimate_expected_duplicates(features)) > _SATURATED_EXPECTED_DUPLICATES)


def detect_exact_duplicates(features: Floats, points: Floats) -> Ints | None:
    """Group equal rows of `features`, unless they are few or are likely to be equal by coincidence."""
    row_count = len(points)
    min_duplicate_count = _MIN_RELATED_FRACTION * row_count
    distinct_point_count = len(_find_distinct_rows(points)[0])
    if row_count - distinct_point_count < min_duplicate_count / 2:
        return None

    first_indices, distinct_indices = _find_distinct_rows(np.ascontiguousarray(np.nan_to_num(features, nan=np.inf)))
    repeated_mask = np.bincount(distinct_indices)[distinct_indices] > 1
    expected_duplicates = _estimate_expected_duplicates(features)
    improbable_mask = expected_duplicates < _IMPROBABLE_EXPECTED_DUPLICATES
    duplicate_mask = improbable_mask & repeated_mask
    max_expected_count = _DEPENDENCE_SAFETY_FACTOR * float(expected_duplicates[improbable_mask].sum())
    if duplicate_mask.sum() < max(min_duplicate_count, max_expected_count):
        return None

    # A row repeats by coincidence only in a dense region, which also contains rows that differ from it in one column.
    dense_mask = _has_hamming_neighbor(features[first_indices])[duplicate_mask[first_indices]]
    if int(np.sum(~dense_mask)) < max(MIN_GROUP_COUNT, int(dense_mask.sum())):
        return None
    singleton_ids = row_count + np.arange(row_count)
    return np.unique(np.where(duplicate_mask, distinct_indices, singleton_ids), return_inverse=True)[1]


def detect_near_duplicates(points: Floats, labels: Ints, rng: np.random.Generator) -> Ints | None:
    """Group tight, well-separated clusters of `points`, if `labels` agree more within a cluster than just outside."""
    first_indices, distinct_indices = _find_distinct_rows(points)
    distinct_points = points[first_indices]
    squared_radius = _estimate_squared_cluster_radius(distinct_points, labels[first_indices], rng)
    if squared_radius is None:
        return None
    source_indices, neighbor_indices = _find_close_pairs(distinct_points, squared_radius, rng)
    adjacency = coo_array(
        (np.ones(len(source_indices), bool), (source_indices, neighbor_indices)),
        shape=(len(distinct_points), len(distinct_points)),
    )
    component_indices = connected_components(adjacency, directed=False)[1]
    return component_indices[distinct_indices].astype(np.intp)


def _estimate_expected_duplicates(features: Floats) -> Floats:
    """Return the expected number (n_rows,) of other rows that equal each row, if the columns were independent."""
    expected_counts = np.full(len(features), float(len(features)))
    for values in features.T:
        _, codes, value_counts = np.unique(values, return_inverse=True, return_counts=True)
        expected_counts *= value_counts[codes] / len(values)
    return expected_counts


def _find_distinct_rows(matrix: Floats) -> tuple[Ints, Ints]:
    """Return the first index (n_distinct,) of each distinct row, and the index (n_rows,) of each row among those.

    `matrix` must be C-contiguous, because its rows are compared as bytes.
    """
    row_bytes = matrix.view(f"V{matrix.itemsize * matrix.shape[1]}").ravel()
    _, first_indices, distinct_indices = np.unique(row_bytes, return_index=True, return_inverse=True)
    return first_indices, distinct_indices


def _has_hamming_neighbor(distinct_rows: Floats) -> Bools:
    """Return, for each of `distinct_rows`, whether another row differs from it in exactly one column.

    The hash of a row is the sum of one random integer for each value, so a subtraction leaves one column out.
    """
    rng = np.random.default_rng(0)
    column_hashes = []
    for values in distinct_rows.T:
        codes = np.unique(values, return_inverse=True)[1]
        column_hashes.append(rng.integers(2**64, size=len(distinct_rows), dtype=np.uint64)[codes])
    row_hashes = sum(column_hashes)
    neighbor_mask = np.zeros(len(distinct_rows), bool)
    for value_hashes in column_hashes:
        _, bucket_indices, bucket_sizes = np.unique(row_hashes - value_hashes, return_inverse=True, return_counts=True)
        neighbor_mask |= bucket_sizes[bucket_indices] > 1
    return neighbor_mask


def _estimate_squared_cluster_radius(points: Floats, labels: Ints, rng: np.random.Generator) -> float | None:
    """Return the squared distance that separates clusters of near duplicates, or None if there are no clusters."""
    # All classes are sampled equally, because duplicates inflate a model's score on a rare class the most.
    query_indices = np.argsort(rng.exponential(np.bincount(labels)[labels]))[:_QUERY_COUNT]
    max_squared_distance = 8.0 * points.shape[1]  # Four times the mean for independent rows.
    neighbor_counts, same_label_counts = _count_neighbors_by_distance(
        points, labels, query_indices, max_squared_distance
    )
    cumulative_counts = neighbor_counts.cumsum(axis=1)
    plateau_bin = _find_plateau_bin(cumulative_counts, len(points))
    if plateau_bin is None:
        return None
    if not _is_label_agreement_higher_inside(cumulative_counts, same_label_counts.cumsum(axis=1), plateau_bin):
        return None
    return max_squared_distance * 2 ** ((plateau_bin + 1 - _DISTANCE_BIN_COUNT) / 2)  # The upper edge of the bin.


def _find_plateau_bin(cumulative_counts: Ints, point_count: int) -> int | None:
    """Return the distance bin in which the neighbor counts `cumulative_counts` (n_queries, n_bins) plateau, or None.

    Among independent rows, the count grows as a power of the distance, and its growth only slows down. With clusters,
    it rises, plateaus, and then rises again.
    """
    # Averaging logarithms prevents a few queries in a dense region from dominating.
    mean_log_counts = np.log1p(cumulative_counts).mean(axis=0)
    # Each window spans two bins, over which the distance grows by a factor of √2.
    start_log_counts = mean_log_counts[:-2]
    growth = mean_log_counts[2:] - start_log_counts
    fraction_with_neighbor = (cumulative_counts[:, :-2] > 0).mean(axis=0)
    max_log_count = np.log(max(point_count / _MIN_CLUSTER_COUNT, 2))
    candidate_mask = (fraction_with_neighbor >= 5 * _MIN_RELATED_FRACTION) & (start_log_counts <= max_log_count)
    # Dividing by n / (1 + n) converts the growth of log(1 + n) to that of log(n).
    relative_growth = np.where(candidate_mask, growth / np.maximum(1 - np.exp(-start_log_counts), 1e-9), np.inf)
    start_bin = int(relative_growth.argmin())
    is_plateau = relative_growth[start_bin] < growth[start_bin:].max() / 2
    return start_bin + 1 if is_plateau else None


def _is_label_agreement_higher_inside(cumulative_counts: Ints, cumulative_matches: Ints, plateau_bin: int) -> bool:
    """Return whether neighbors up to `plateau_bin` share the query's label more often than the nearest ones beyond.

    `cumulative_counts` (n_queries, n_bins) counts all neighbors, and `cumulative_matches` those with the same label.
    """
    inside_counts = cumulative_counts[:, plateau_bin]
    (clustered_queries,) = np.nonzero((inside_counts > 0) & (inside_counts < cumulative_counts[:, -1]))
    inside_counts = inside_counts[clustered_queries]
    inside_matches = cumulative_matches[clustered_queries, plateau_bin]

    next_occupied_bins = (cumulative_counts[clustered_queries] > inside_counts[:, None]).argmax(axis=1)
    outside_counts = cumulative_counts[clustered_queries, next_occupied_bins] - inside_counts
    outside_matches = cumulative_matches[clustered_queries, next_occupied_bins] - inside_matches
    return is_mean_significantly_greater(inside_matches / inside_counts, outside_matches / outside_counts)


def _count_neighbors_by_distance(
    points: Floats, labels: Ints, query_indices: Ints, max_squared_distance: float
) -> tuple[Ints, Ints]:
    """Return two histograms (n_queries, n_bins) of distances: to all other rows, and to those with the same label."""
    # Axes: query, distance bin, whether the label is the same.
    histograms = np.zeros((len(query_indices), _DISTANCE_BIN_COUNT, 2), np.intp)
    squared_norms = np.square(points).sum(axis=1)
    for batch_start in range(0, len(query_indices), _QUERY_BATCH_SIZE):
        batch_indices = query_indices[batch_start : batch_start + _QUERY_BATCH_SIZE]
        dot_products = points[batch_indices] @ points.T
        for offset, row_index in enumerate(batch_indices):
            squared_distances = squared_norms + squared_norms[row_index] - 2 * dot_products[offset]
            squared_distances = squared_distances.clip(max_squared_distance * 2.0**-20, 0.99 * max_squared_distance)
            bin_indices = (_DISTANCE_BIN_COUNT + 2 * np.log2(squared_distances / max_squared_distance)).astype(np.uint8)
            flat_indices = 2 * bin_indices + (labels == labels[row_index])
            histogram = np.bincount(flat_indices, minlength=2 * _DISTANCE_BIN_COUNT).reshape(_DISTANCE_BIN_COUNT, 2)
            histogram[bin_indices[row_index], 1] -= 1  # The query is not its own neighbor.
            histograms[batch_start + offset] = histogram
    return histograms.sum(axis=2), histograms[:, :, 1]


def _find_close_pairs(points: Floats, squared_radius: float, rng: np.random.Generator) -> tuple[Ints, Ints]:
    """Return two index arrays that pair rows within `squared_radius`, enough to connect each cluster.

    The search is approximate: it compares only rows in the same leaf of a random projection tree (Dasgupta and Freund,
    2008), and pairs each row with the first close row of its leaf, which may be itself.
    """
    source_indices = []
    neighbor_indices = []
    for _ in range(_TREE_COUNT):
        leaves = _build_random_projection_leaves(points, rng)
        for leaf_batch in np.array_split(leaves, 1 + len(leaves) // _LEAF_BATCH_SIZE):
            leaf_points = points[leaf_batch]  # (n_leaves, leaf_size, n_features)
            squared_norms = np.square(leaf_points).sum(axis=2)
            doubled_dot_products = 2 * leaf_points @ leaf_points.transpose(0, 2, 1)
            close_mask = squared_norms[:, :, None] + squared_norms[:, None] - doubled_dot_products <= squared_radius
            close_mask |= np.eye(leaves.shape[1], dtype=bool)
            source_indices.append(leaf_batch.ravel())
            neighbor_indices.append(np.take_along_axis(leaf_batch, close_mask.argmax(axis=2), axis=1).ravel())
    return np.concatenate(source_indices), np.concatenate(neighbor_indices)


def _build_random_projection_leaves(points: Floats, rng: np.random.Generator) -> Ints:
    """Return the row indices (n_leaves, leaf_size) in each leaf of a balanced tree. Some rows repeat as padding."""
    depth = max(int(np.ceil(np.log2(len(points) / _MAX_LEAF_SIZE))), 0)
    leaf_count = 2**depth
    leaf_size = (len(points) + leaf_count - 1) // leaf_count
    row_indices = np.resize(rng.permutation(len(points)), leaf_count * leaf_size)
    for level in range(depth):
        nodes = row_indices.reshape(2**level, -1)
        projections = points @ rng.standard_normal(points.shape[1], np.float32)
        median_partition = projections[nodes].argpartition(nodes.shape[1] // 2, axis=1)
        row_indices = np.take_along_axis(nodes, median_partition, axis=1)
    return row_indices.reshape(leaf_count, leaf_size)
