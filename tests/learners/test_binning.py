"""Tests of the discretization of columns for boosted stumps."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from idkrun.learners.stumps.binning import MISSING_BIN, assign_bins, compute_bin_edges, fit_bins


@given(arrays(float, st.tuples(st.integers(1, 300), st.integers(1, 3)), elements=st.floats()))
def test_assign_bins_matches_searchsorted_for_any_floats(features):
    edges = compute_bin_edges(features)
    assert (edges[:, :-1] <= edges[:, 1:]).all()
    for values, column_edges, bins in zip(features.T, edges, assign_bins(features, edges), strict=True):
        expected = np.where(np.isnan(values), MISSING_BIN, column_edges.searchsorted(values))
        assert bins.tolist() == expected.tolist()


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=MISSING_BIN, unique=True))
def test_few_distinct_values_get_separate_bins(values):
    features = np.array(values + values[:1] * 200)[:, None]
    [bins] = assign_bins(features, compute_bin_edges(features))
    ranks = np.argsort(np.argsort(values))
    assert bins[: len(values)].tolist() == ranks.tolist()


def test_bin_edges_are_midpoints_between_values():
    [edges] = compute_bin_edges(np.array([[4.0], [1.0], [np.nan], [2.0]]))
    assert edges[:3].tolist() == [1.5, 3, np.inf]


def test_long_sorted_column_fills_all_bins_with_narrow_tail_bins():
    features = np.arange(50_000.0)[:, None]
    [bins] = assign_bins(features, compute_bin_edges(features))
    bin_fractions = np.bincount(bins) / len(features)
    assert len(bin_fractions) == MISSING_BIN
    assert bin_fractions.max() < 0.04
    assert bin_fractions[0] < 0.003
    assert bin_fractions[-1] < 0.003


def test_assign_bins_rejects_too_few_columns():
    with pytest.raises(ValueError, match="2 columns are required"):
        assign_bins(np.zeros((5, 1)), compute_bin_edges(np.zeros((5, 2))))


@pytest.mark.parametrize("row_count", [70, 600, 9000])
def test_fit_bins_indicator_fast_path_matches_general_path(row_count):
    rng = np.random.default_rng(row_count)
    features = np.column_stack([rng.choice([0, 1, np.nan], (row_count, 3)), rng.integers(4, size=row_count)])
    # Columns 1 and 2 are indicators only in the rows that `fit_bins` probes.
    features[65:, 1] *= rng.integers(1, 4, row_count - 65)
    features[-1, 2] = 0.25
    edges, binned = fit_bins(features)
    np.testing.assert_array_equal(edges, compute_bin_edges(features))
    edge_counts = np.isfinite(edges).sum(axis=1).tolist()
    assert edge_counts[:2] != [1, 1]
    np.testing.assert_array_equal(binned, assign_bins(features, edges))
