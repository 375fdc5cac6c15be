"""Groups for rows in time order."""

import numpy as np

from idkrun.validation.blocks import assign_time_blocks


def test_time_blocks_keep_short_sequences_whole():
    sequence_ids = np.repeat([0, 1, 2, 3], 50)
    assert assign_time_blocks(sequence_ids).tolist() == sequence_ids.tolist()


def test_time_blocks_split_only_long_sequence():
    groups = assign_time_blocks(np.repeat([0, 1, 2], [60, 20, 20]), block_count=10)
    assert np.bincount(groups).tolist() == [10] * 6 + [20, 20]
