"""A classifier's training data and its cross-validation folds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from idkrun.arrays import Floats, Ints
from idkrun.validation.folds import Split

_MIN_SCALED_GROUP_SIZE = 2  # With a lower mean group size, the unscaled penalties are enough.


@dataclass(frozen=True)
class TrainingSet:
    """Labeled, weighted rows with cross-validation folds.

    Attributes:
        features: The encoded features (n_features, n_rows).
        labels: The class indices (n_rows,). Every class occurs in the training rows of every fold.
        weights: The row weights (n_rows,).
        folds: The training and test indices of each fold.
        groups: The group indices (n_rows,), numbered from 0, or None if the rows are independent. No fold splits a
            group.
    """

    features: Floats
    labels: Ints
    weights: Floats
    folds: list[Split]
    groups: Ints | None = None

    @cached_property
    def one_hot_labels(self) -> Floats:
        """The labels as indicators (n_rows, n_classes)."""
        return np.eye(self.labels.max() + 1)[self.labels]

    @property
    def class_priors(self) -> Floats:
        """The weighted frequency (n_classes,) of each class."""
        return np.bincount(self.labels, self.weights) / self.weights.sum()

    @property
    def penalty_scales(self) -> tuple[float, ...]:
        """The factors by which to extend a grid of L2 penalties, the largest first.

        Duplicating each row k times weakens a penalty by a factor of k, so the factors include the mean group size.
        """
        if self.groups is None:
            return (1.0,)
        mean_group_size = len(self.groups) / (self.groups.max() + 1)
        if mean_group_size < _MIN_SCALED_GROUP_SIZE:
            return (1.0,)
        return (mean_group_size, 1.0)
