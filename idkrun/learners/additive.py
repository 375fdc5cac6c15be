"""The additive model that `lookahead` fits: the sum of a linear model, kernel ridge regression and oblivious trees."""

from dataclasses import dataclass

import numpy as np

from idkrun.arrays import Float32Array, Floats, Ints
from idkrun.jit import compile_kernel
from idkrun.learners.kernel_ridge import KernelRidge

_MAX_DEPTH = 8  # A leaf index must fit in one byte.
_BLOCK_SIZE = 256  # Rows are scored in blocks that fit in the CPU cache.
_MIN_VECTORIZED_ROWS = 8  # Smaller blocks are faster to score one row at a time.


@dataclass(frozen=True)
class ObliviousTrees:
    """An ensemble of oblivious trees, in which all nodes of a level have the same split.

    Bit `level` of a row's leaf index is set if its feature `split_features[tree, level]` exceeds
    `thresholds[tree, level]`.
    """

    split_features: Ints  # (n_trees, depth)
    thresholds: Floats  # (n_trees, depth)
    leaf_values: Float32Array  # (n_trees, 2**depth, n_outputs)

    def __post_init__(self) -> None:
        tree_count, leaf_count, _ = self.leaf_values.shape
        depth = leaf_count.bit_length() - 1
        has_matching_splits = self.split_features.shape == self.thresholds.shape == (tree_count, depth)
        has_valid_leaf_count = leaf_count == 2**depth and depth <= _MAX_DEPTH
        if not (has_matching_splits and has_valid_leaf_count):
            raise ValueError("the trees' split_features, thresholds and leaf_values have inconsistent shapes")


@dataclass(frozen=True)
class AdditiveModel:
    """A model whose scores are the sum of a linear model, an optional kernel ridge regression and oblivious trees.

    The linear model clips each feature to its range in the training data, so it does not extrapolate.
    """

    intercepts: Floats  # (n_outputs,)
    coefficients: Floats  # (n_features, n_outputs)
    feature_ranges: Floats  # (n_features, 2): the minimum and the maximum.
    kernel_ridge: KernelRidge | None
    trees: ObliviousTrees

    def __post_init__(self) -> None:
        feature_count, output_count = self.coefficients.shape
        if (
            self.intercepts.shape != (output_count,)
            or self.feature_ranges.shape != (feature_count, 2)
            or self.trees.leaf_values.shape[2] != output_count
        ):
            raise ValueError("the linear model and the trees have inconsistent shapes")
        split_features = self.trees.split_features
        if ((split_features < 0) | (split_features >= feature_count)).any():
            raise ValueError(f"a tree splits on a feature index outside the model's {feature_count} features")

    @property
    def jit_arguments(self) -> tuple[Floats, Floats, Floats, Ints, Floats, Float32Array]:
        """The arguments of `predict_linear_and_tree_scores` that follow `features`."""
        return (
            self.intercepts,
            self.coefficients,
            self.feature_ranges,
            self.trees.split_features,
            self.trees.thresholds,
            self.trees.leaf_values,
        )

    def predict_scores(self, features: Floats) -> Floats:
        """Return the scores (n_rows, n_outputs) of `features` (n_features, n_rows)."""
        scores = predict_linear_and_tree_scores(features, *self.jit_arguments)
        if self.kernel_ridge is not None:
            self.kernel_ridge.add_scores(scores, features)
        return scores


@compile_kernel
def predict_linear_and_tree_scores(
    features: Floats,
    intercepts: Floats,
    coefficients: Floats,
    feature_ranges: Floats,
    split_features: Ints,
    thresholds: Floats,
    leaf_values: Float32Array,
) -> Floats:
    """Return the linear model's plus the trees' scores (n_rows, n_outputs) of `features` (n_features, n_rows).

    The other arguments are `AdditiveModel.jit_arguments`.
    """
    if len(features) != len(coefficients):
        raise ValueError("the number of features differs from the number of the model's coefficients")
    row_count = features.shape[1]
    output_count = len(intercepts)
    scores = np.empty((row_count, output_count))
    for row in range(row_count):
        for output in range(output_count):
            scores[row, output] = intercepts[output]
    for start in range(0, row_count, _BLOCK_SIZE):
        stop = min(start + _BLOCK_SIZE, row_count)
        _add_linear_scores(scores, features, start, stop, coefficients, feature_ranges)
        if stop - start < _MIN_VECTORIZED_ROWS:
            _add_tree_scores_by_row(scores, features, start, stop, split_features, thresholds, leaf_values)
        else:
            _add_tree_scores_by_level(scores, features, start, stop, split_features, thresholds, leaf_values)
    return scores


@compile_kernel
def _add_linear_scores(
    scores: Floats, features: Floats, start: int, stop: int, coefficients: Floats, feature_ranges: Floats
) -> None:
    """Add the linear model's scores to `scores[start:stop]`. Features that were constant in training are skipped."""
    flat_scores = scores[start:stop].reshape(-1)
    output_count = scores.shape[1]
    for feature in range(len(coefficients)):
        low = feature_ranges[feature, 0]
        high = feature_ranges[feature, 1]
        if not low < high:
            continue
        values = features[feature, start:stop]
        for output in range(output_count):
            coefficient = coefficients[feature, output]
            for row in range(len(values)):
                # The special case tells the compiler that the scores are contiguous, so it vectorizes the loop.
                index = row if output_count == 1 else row * output_count + output
                flat_scores[index] += min(max(values[row], low), high) * coefficient


@compile_kernel
def _add_tree_scores_by_row(
    scores: Floats,
    features: Floats,
    start: int,
    stop: int,
    split_features: Ints,
    thresholds: Floats,
    leaf_values: Float32Array,
) -> None:
    """Add the trees' scores to `scores[start:stop]`, one row at a time."""
    for row in range(start, stop):
        for tree in range(len(split_features)):
            leaf_index = 0
            for level in range(split_features.shape[1]):
                is_above_threshold = features[split_features[tree, level], row] > thresholds[tree, level]
                leaf_index |= is_above_threshold << level
            for output in range(scores.shape[1]):
                scores[row, output] += leaf_values[tree, leaf_index, output]


@compile_kernel
def _add_tree_scores_by_level(
    scores: Floats,
    features: Floats,
    start: int,
    stop: int,
    split_features: Ints,
    thresholds: Floats,
    leaf_values: Float32Array,
) -> None:
    """Compute the same sums in the same order as `_add_tree_scores_by_row`, with each split vectorized over rows."""
    block_scores = scores[start:stop]
    leaf_indices = np.empty(stop - start, np.uint8)
    for tree in range(len(split_features)):
        for row in range(len(leaf_indices)):
            leaf_indices[row] = 0
        for level in range(split_features.shape[1]):
            values = features[split_features[tree, level], start:stop]
            threshold = thresholds[tree, level]
            level_bit = np.uint8(1 << level)
            for row in range(len(leaf_indices)):
                leaf_indices[row] |= level_bit if values[row] > threshold else np.uint8(0)
        if scores.shape[1] == 1:  # The overhead of a one-iteration inner loop would exceed the cost of the addition.
            for row in range(len(leaf_indices)):
                block_scores[row, 0] += leaf_values[tree, leaf_indices[row], 0]
            continue
        for row in range(len(leaf_indices)):
            for output in range(scores.shape[1]):
                block_scores[row, output] += leaf_values[tree, leaf_indices[row], output]
