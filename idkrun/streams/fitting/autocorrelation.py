"""Tests of whether the labels of a trace are autocorrelated enough for a stateful policy."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import entr

from idkrun.arrays import Bools, Floats, Ints

_CRITICAL_Z_SCORE = 4
_MIN_CHANGE_COUNT = 10
# In a trace that was recorded class by class, even twice over, no class is entered three times.
_MIN_CHANGES_PER_CLASS = 3


@dataclass(frozen=True)
class LabelAutocorrelation:
    """Statistics of the label changes between consecutive inputs.

    Attributes:
        labels: (n_rows,) Class indices, negative where unknown.
        sequence_start_mask: (n_rows,) The first input of each sequence.
    """

    labels: Ints
    sequence_start_mask: Bools

    @cached_property
    def change_mask(self) -> Bools:
        """(n_rows,) Where the label differs from that of the previous input in the same sequence."""
        return (np.diff(self.labels, prepend=0) != 0) & self._pair_mask

    @cached_property
    def is_significant(self) -> bool:
        """Whether labels change less often than in shuffled rows, by a one-sided binomial z-test."""
        pair_count = self._pair_mask.sum()
        change_probability = max(1 - float(self._class_frequencies @ self._class_frequencies), 0)
        standard_deviation = np.sqrt(pair_count * change_probability * (1 - change_probability))
        return bool(change_probability * pair_count - self.change_mask.sum() > _CRITICAL_Z_SCORE * standard_deviation)

    @cached_property
    def has_enough_changes(self) -> bool:
        """Whether labels change often enough to estimate the risk of carrying a prediction forward."""
        effective_class_count = np.exp(entr(self._class_frequencies).sum())  # The perplexity.
        return bool(self.change_mask.sum() >= max(_MIN_CHANGES_PER_CLASS * effective_class_count, _MIN_CHANGE_COUNT))

    @cached_property
    def _pair_mask(self) -> Bools:
        """(n_rows,) Where an input and its predecessor in the same sequence both have a label."""
        known_mask = self.labels >= 0
        return ~self.sequence_start_mask & known_mask & np.roll(known_mask, 1)

    @cached_property
    def _class_frequencies(self) -> Floats:
        known_labels = self.labels[self.labels >= 0]
        return np.bincount(known_labels, minlength=1) / max(len(known_labels), 1)
