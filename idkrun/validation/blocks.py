"""Groups for rows in time order: whole sequences where there are several, and long contiguous blocks otherwise."""

import numpy as np

from idkrun.arrays import Ints

# Enough blocks for Student's t to be close to the normal distribution, and no more, so that each block is long.
DEFAULT_BLOCK_COUNT = 40
# A sequence with more than this fraction of the rows is split. Otherwise a bound could depend on only three groups.
_MAX_SEQUENCE_FRACTION = 0.3


def assign_time_blocks(sequence_ids: Ints, block_count: int = DEFAULT_BLOCK_COUNT) -> Ints:
    """Return the group index (n_rows,) of each row, increasing from 0.

    The rows of each sequence in `sequence_ids` (n_rows,) must be contiguous. A sequence is one group, unless it is
    long: then it is split at the boundaries of `block_count` equal blocks of all the rows.
    """
    row_count = len(sequence_ids)
    sequence_start_mask = np.diff(sequence_ids, prepend=-1) != 0
    sequence_indices = sequence_start_mask.cumsum() - 1
    is_long_sequence = np.bincount(sequence_indices) > _MAX_SEQUENCE_FRACTION * row_count
    block_indices = np.arange(row_count) * block_count // row_count
    block_start_mask = np.diff(block_indices, prepend=-1) != 0
    group_start_mask = sequence_start_mask | (block_start_mask & is_long_sequence[sequence_indices])
    return group_start_mask.cumsum() - 1
