"""Discretization of each column into at most 64 bins, so that a stump's set of bins fits in one 64-bit mask."""

import numpy as np
from numpy.typing import NDArray

from idkrun.arrays import Bools, Floats
from idkrun.jit import compile_kernel

type BinnedFeatures = NDArray[np.uint8]  # (n_columns, n_rows)

_BIN_INDEX_BITS = 6
BIN_COUNT = 1 << _BIN_INDEX_BITS
MISSING_BIN = BIN_COUNT - 1  # The bin of NaN.

_MAX_EDGE_SAMPLE_ROWS = 8192  # Edges are estimated from a random sample of at most this many rows.
_BLOCK_SIZE = 512  # Rows are binned in blocks, which stay in the CPU cache while each column is processed.
_INDICATOR_PROBE_ROWS = 64
_INDICATOR_EDGE = 0.5
# Cosine spacing concentrates the edges in both tails, where a rare class tends to lie.
_QUANTILE_LEVELS = (1 - np.cos(np.pi * np.arange(1, MISSING_BIN) / MISSING_BIN)) / 2


def fit_bins(features: Floats) -> tuple[Floats, BinnedFeatures]:
    """Return the edges (n_columns, 63) and the bins (n_columns, n_rows) of `features` (n_rows, n_columns).

    The edges are those of `compute_bin_edges`, but 0/1 indicator columns are not sorted. Such columns are identified
    from the first rows, and verified during binning.
    """
    probe_rows = features[:_INDICATOR_PROBE_ROWS]
    indicator_mask = ((probe_rows == 0) | (probe_rows == 1) | np.isnan(probe_rows)).all(axis=0)
    edges = np.full((len(indicator_mask), MISSING_BIN), np.inf)
    edges[indicator_mask, 0] = _INDICATOR_EDGE
    if not indicator_mask.all():
        edges[~indicator_mask] = compute_bin_edges(features, ~indicator_mask)
    binned, nonbinary_mask = _bin_features(features, edges)

    false_indicator_mask = indicator_mask & nonbinary_mask
    if false_indicator_mask.any():
        edges[false_indicator_mask] = compute_bin_edges(features, false_indicator_mask)
        binned[false_indicator_mask] = assign_bins(features[:, false_indicator_mask], edges[false_indicator_mask])
    return edges, binned


def compute_bin_edges(features: Floats, columns: Bools | slice = slice(None)) -> Floats:
    """Return the upper bin edges (n_selected_columns, 63) of `columns` of `features` (n_rows, n_columns).

    Unused edges are infinite. If a column has few enough distinct values, each has its own bin.
    """
    if len(features) > _MAX_EDGE_SAMPLE_ROWS:
        sampled_rows = np.random.default_rng(0).choice(len(features), _MAX_EDGE_SAMPLE_ROWS, replace=False)
        features = features.take(sampled_rows, axis=0)
    sorted_columns = np.array(features.T[columns], dtype=np.float64, order="C")
    sorted_columns.sort()
    edges = np.full((len(sorted_columns), MISSING_BIN), np.inf)
    _fill_edges(sorted_columns, _QUANTILE_LEVELS, edges)
    return edges


def assign_bins(features: Floats, edges: Floats) -> BinnedFeatures:
    """Return the bins (len(edges), n_rows) of the first `len(edges)` columns of `features` (n_rows, n_columns)."""
    if features.shape[1] < len(edges):
        raise ValueError(f"{len(edges)} columns are required, but features has {features.shape[1]}")
    binned, _ = _bin_features(features, edges)
    return binned


def _bin_features(features: Floats, edges: Floats) -> tuple[BinnedFeatures, Bools]:
    """Return the bins of `features`, and a mask of the columns that have a value other than 0, 1 and NaN."""
    row_count = len(features)
    column_count = len(edges)
    binned = np.empty((column_count, row_count), np.uint8)
    nonbinary_mask = np.zeros(column_count, np.bool_)
    binary_bins = np.empty((min(_BLOCK_SIZE, row_count), column_count), np.uint8)
    first_edges = edges[:, 0].copy()
    _fill_bins(np.ascontiguousarray(features, np.float64), edges, first_edges, binary_bins, binned, nonbinary_mask)
    return binned, nonbinary_mask


@compile_kernel
def _fill_edges(sorted_columns: Floats, quantile_levels: Floats, edges: Floats) -> None:
    """Fill `edges` (n_columns, 63) with midpoints between distinct values of `sorted_columns` (n_columns, n_rows)."""
    max_edge_count = len(quantile_levels)
    for column in range(len(sorted_columns)):
        values = sorted_columns[column]
        observed_count = 1
        remaining_boundary_count = 0  # The number of positions where the sorted values increase.
        while observed_count < len(values) and not np.isnan(values[observed_count]):  # NaN sorts last.
            if values[observed_count - 1] < values[observed_count]:
                remaining_boundary_count += 1
            observed_count += 1

        edge_count = 0
        for rank in range(1, observed_count):
            low = values[rank - 1]
            high = values[rank]
            if low < high and edge_count < max_edge_count:
                has_reached_quantile = rank >= quantile_levels[edge_count] * observed_count
                has_edge_for_every_boundary = remaining_boundary_count <= max_edge_count - edge_count
                if has_reached_quantile or has_edge_for_every_boundary:
                    midpoint = low / 2 + high / 2
                    edges[column, edge_count] = midpoint if low <= midpoint < high else low
                    edge_count += 1
                remaining_boundary_count -= 1


@compile_kernel
def _fill_bins(
    features: Floats,
    edges: Floats,
    first_edges: Floats,
    binary_bins: BinnedFeatures,
    binned: BinnedFeatures,
    nonbinary_mask: Bools,
) -> None:
    """Fill `binned` (n_columns, n_rows) and `nonbinary_mask` (n_columns,) for `features` (n_rows, n_columns).

    `first_edges` is a contiguous copy of `edges[:, 0]`. `binary_bins` (block_size, n_columns) is scratch space for the
    bins that the first edge alone gives.
    """
    for start in range(0, len(features), _BLOCK_SIZE):
        block = features[start : start + _BLOCK_SIZE]
        # Compare with the first edge in row-major order, which vectorizes and reads memory sequentially.
        for row in range(len(block)):
            for column in range(len(edges)):
                value = block[row, column]
                binary_bins[row, column] = MISSING_BIN if np.isnan(value) else value > first_edges[column]
                nonbinary_mask[column] |= (value != 0) & (value != 1) & (value == value)
        for column in range(len(edges)):
            column_edges = edges[column]
            block_bins = binned[column, start : start + _BLOCK_SIZE]
            if column_edges[1] == np.inf:  # The column has no second edge.
                for row in range(len(block)):
                    block_bins[row] = binary_bins[row, column]
                continue
            for row in range(len(block)):
                value = block[row, column]
                # A branchless binary search, which determines one bit of the bin index in each step.
                bin_index = np.uint64(0)
                for bit in range(_BIN_INDEX_BITS - 1, -1, -1):
                    step = np.uint64(1 << bit)
                    bin_index += step * np.uint64(value > column_edges[bin_index + step - np.uint64(1)])
                block_bins[row] = MISSING_BIN if np.isnan(value) else bin_index
