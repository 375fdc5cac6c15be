"""An index of the few rows of each sparse column that are outside its most frequent bin, for faster histograms."""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from idkrun.arrays import Bools, Ints
from idkrun.jit import compile_kernel
from idkrun.learners.stumps.binning import BinnedFeatures

# Sparsity is estimated from this many evenly spaced rows. A wrong estimate affects only the speed.
_PROBE_ROW_COUNT = 64
# An indexed row takes about three times as long as a sequential one, and building the index takes time too.
_MIN_MODE_FRACTION = 0.75
_BYTES_PER_WORD = 8
_BITS_PER_WORD = 64


class SparseColumns(NamedTuple):
    """The entries of the sparse columns that differ from their column's mode, in a layout like CSC.

    Attributes:
        sparse_mask: Whether each column is sparse (n_columns,).
        mode_bins: The most frequent bin of each column (n_columns,). It is valid only for sparse columns.
        entry_indices: The flat index `column * n_rows + row` of each entry, in ascending order.
        column_starts: The position in `entry_indices` where each column starts, then its length (n_columns + 1,).
    """

    sparse_mask: Bools
    mode_bins: Ints
    entry_indices: Ints
    column_starts: Ints


def find_sparse_columns(binned: BinnedFeatures) -> SparseColumns:
    """Return the index of the columns of `binned` (n_columns, n_rows) that have most of their rows in one bin."""
    column_count, row_count = binned.shape
    probe_stride = row_count // _PROBE_ROW_COUNT + 1
    sorted_probes = np.sort(binned[:, ::probe_stride], kind="stable")
    probe_count = sorted_probes.shape[1]
    mode_bins = sorted_probes[:, probe_count // 2, None]  # A bin that holds a majority of the rows holds the median.
    sparse_mask = (sorted_probes == mode_bins).sum(axis=1) >= _MIN_MODE_FRACTION * probe_count

    entry_indices: Ints = np.empty(0, np.intp)
    if sparse_mask.any():
        entry_mask = binned != mode_bins
        entry_mask[~sparse_mask] = False
        entry_indices = _find_flat_indices(entry_mask)
    column_starts = entry_indices.searchsorted(row_count * np.arange(column_count + 1))
    return SparseColumns(sparse_mask, mode_bins.ravel().astype(np.intp), entry_indices, column_starts)


def _find_flat_indices(mask: Bools) -> Ints:
    """Return `np.flatnonzero(mask)`. Scanning packed words is several times faster for a sparse `mask`."""
    packed_bytes = np.packbits(mask, bitorder="little")
    padding = np.zeros(-len(packed_bytes) % _BYTES_PER_WORD, np.uint8)
    words = np.append(packed_bytes, padding).view("<u8")
    indices = np.empty(int(np.bitwise_count(words).sum()), np.intp)
    _list_set_bits(words, indices)
    return indices


@compile_kernel
def _list_set_bits(words: NDArray[np.uint64], bit_indices: Ints) -> None:
    """Fill `bit_indices` with the index of every set bit in `words`, in ascending order."""
    set_bit_count = 0
    for word_index in range(len(words)):
        word = words[word_index]
        while word:
            lowest_set_bit = np.int64(trailing_zeros(word))  # type: ignore[call-arg]
            bit_indices[set_bit_count] = _BITS_PER_WORD * word_index + lowest_set_bit
            word &= word - np.uint64(1)  # Clear the lowest set bit.
            set_bit_count += 1
