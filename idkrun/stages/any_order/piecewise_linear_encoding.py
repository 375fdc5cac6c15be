"""Encodes features as network inputs. An unobserved feature encodes to 0, so one network takes any feature subset.

A numeric feature becomes an observed indicator, its z-score, and a few linear segments between knots that are taken
from the splits of a small random forest (piecewise linear encoding; Gorishniy et al. 2022). The segments let a network
learn a sharp decision boundary, as trees do. Features of low importance in the forest are scaled down, which keeps the
network from fitting their noise.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
lazy from sklearn.tree import DecisionTreeClassifier

from idkrun.arrays import Float32Array, Floats, Ints
from idkrun.jit import compile_kernel
from idkrun.learners.feature_encoder import MISSING_INDICATOR, NUMERIC_VALUE, FeatureEncoder
from idkrun.stages.dataset import StagedDataset

_TREE_COUNT = 8
_MAX_FOREST_ROW_COUNT = 5000
_TOTAL_KNOT_COUNT = 80  # Divided among the columns by importance.
_KNOT_LIMIT_RANGE = (8, 16)  # One column's knots are limited to an equal part of the total, clipped to this range.
_MAX_ENCODED_FEATURE_COUNT = 400  # Numeric columns plus categories. The least important beyond this are dropped.
_MAX_Z_SCORE = 3.0
_MIN_SEGMENT_WIDTH = 1 / 1e100  # Keeps the slopes finite.
_IMPORTANCE_OFFSET = 0.05  # Added to each column's relative importance, so that no column is scaled to 0.
_MIN_SPLIT_GAIN_BITS = 6.0  # The best split of pure noise seldom removes this much entropy.


class _Segment(NamedTuple):
    """A function that is linear from (`low`, `low_output`) to (`high`, `high_output`), and constant outside."""

    low: float
    high: float
    low_output: float
    high_output: float


_IDENTITY_SEGMENT = _Segment(0, 1, 0, 1)  # Passes a category's indicator through.


class _ForestSplits(NamedTuple):
    """The splits of a random forest. Each array is (n_splits,)."""

    feature_indices: Ints  # Indices of encoded features.
    thresholds: Floats
    gains: Floats  # The entropy removed, in bits, beyond `_MIN_SPLIT_GAIN_BITS`.


@dataclass(frozen=True)
class PiecewiseLinearEncoder:
    """Maps features to network inputs, each of which is a clipped linear function of one column.

    Attributes:
        source_columns: The column that each input reads (n_inputs,).
        encodings: `NUMERIC_VALUE` to read the column's value, or a category code to read its indicator (n_inputs,).
        segments: The lower bound, the upper bound, the output at the lower bound, and the slope (n_inputs, 4).
    """

    source_columns: Ints
    encodings: Ints
    segments: Floats

    def __post_init__(self) -> None:
        input_count = len(self.segments)
        has_entry_per_input = self.source_columns.shape == self.encodings.shape == (input_count,)
        if not has_entry_per_input or self.segments.shape != (input_count, 4):
            raise ValueError("'columns' and 'kinds' must have shape (n_inputs,), and 'lines' shape (n_inputs, 4)")
        if self.source_columns.min() < 0:
            raise ValueError(f"'columns' contains the negative index {self.source_columns.min()}")

    @classmethod
    def fit(cls, dataset: StagedDataset, rng: np.random.Generator) -> Self:
        """Choose the segments and the scale of each column from a random forest on a sample of `dataset`."""
        sample = dataset.select_rows(rng.permutation(len(dataset.labels))[:_MAX_FOREST_ROW_COUNT])
        encoder = _fit_encoder_without_missing_indicators(sample)
        encoded_features = encoder.transform(sample.features)
        splits = _collect_forest_splits(encoded_features, sample, rng)

        column_count = len(dataset.categorical_mask)
        column_gains = np.bincount(encoder.source_columns[splits.feature_indices], splits.gains, column_count)
        importances = np.sqrt(column_gains) + 1e-12
        scales = np.sqrt(importances / importances.max() + _IMPORTANCE_OFFSET)
        max_knot_count = np.clip(_TOTAL_KNOT_COUNT // column_count, *_KNOT_LIMIT_RANGE)
        proportional_counts = np.rint(_TOTAL_KNOT_COUNT * importances / importances.sum())
        knot_counts = np.minimum(proportional_counts, max_knot_count).astype(int)

        source_columns = []
        encodings = []
        segment_parameters = []
        for feature_index in _select_encoded_features(encoder, encoded_features, splits):
            column = encoder.source_columns[feature_index]
            encoding = encoder.encodings[feature_index]
            if encoding == NUMERIC_VALUE:
                observed_values = encoded_features[feature_index, ~np.isnan(sample.features[:, column])]
                split_mask = splits.feature_indices == feature_index
                knots = _select_knots(splits.thresholds[split_mask], splits.gains[split_mask], knot_counts[column])
                segments = list(_iterate_numeric_segments(observed_values, knots))
            else:
                segments = [_IDENTITY_SEGMENT]
            for low, high, low_output, high_output in segments:
                slope = (high_output - low_output) / max(high - low, _MIN_SEGMENT_WIDTH)
                source_columns.append(column)
                encodings.append(encoding)
                segment_parameters.append((low, high, scales[column] * low_output, scales[column] * slope))
        return cls(np.array(source_columns), np.array(encodings), np.array(segment_parameters))

    def transform(self, observed_features: Floats) -> Float32Array:
        """Encode `observed_features` (n_rows, n_features), which is NaN where unobserved, as (n_rows, n_inputs)."""
        inputs = np.zeros((len(observed_features), len(self.source_columns)), np.float32)
        features = np.ascontiguousarray(observed_features)
        _evaluate_segments(features, self.source_columns, self.encodings, self.segments, inputs)
        return inputs


def _fit_encoder_without_missing_indicators(dataset: StagedDataset) -> FeatureEncoder:
    """Return an encoder of the numeric values and the category indicators of `dataset`."""
    encoder = FeatureEncoder.fit(dataset.features, dataset.categorical_mask)
    keep_mask = encoder.encodings != MISSING_INDICATOR
    return FeatureEncoder(
        encoder.source_columns[keep_mask], encoder.encodings[keep_mask], encoder.fill_values[keep_mask]
    )


def _collect_forest_splits(encoded_features: Floats, dataset: StagedDataset, rng: np.random.Generator) -> _ForestSplits:
    """Fit a small random forest to `encoded_features` (n_encoded, n_rows), and return its significant splits."""
    # scikit-learn's trees work in single precision, so they are fitted on ranks.
    distinct_values, ranks = zip(*(np.unique(values, return_inverse=True) for values in encoded_features), strict=True)
    X = np.array(ranks, np.float32).T
    weights = dataset.row_weights * dataset.class_weights[dataset.labels]
    splits_by_tree = []
    for seed in rng.integers(2**31, size=_TREE_COUNT):
        classifier = DecisionTreeClassifier(
            criterion="entropy", max_leaf_nodes=64, max_features=0.3, min_samples_leaf=3, random_state=seed
        )
        tree = classifier.fit(X, dataset.labels, weights / weights.mean()).tree_
        entropies = tree.impurity * tree.weighted_n_node_samples
        gains = entropies - entropies[tree.children_left] - entropies[tree.children_right] - _MIN_SPLIT_GAIN_BITS
        split_mask = (tree.feature >= 0) & (gains > 0)  # A leaf has a negative feature index.
        splits_by_tree.append((tree.feature[split_mask], tree.threshold[split_mask], gains[split_mask]))
    feature_indices, rank_thresholds, gains = map(np.concatenate, zip(*splits_by_tree, strict=True))

    # Convert each threshold on ranks to the midpoint of the two values on either side of it.
    thresholds = [
        distinct_values[feature_index][lower_rank : lower_rank + 2].mean()
        for feature_index, lower_rank in zip(feature_indices, rank_thresholds.astype(int), strict=True)
    ]
    return _ForestSplits(feature_indices, np.array(thresholds), gains)


def _select_encoded_features(encoder: FeatureEncoder, encoded_features: Floats, splits: _ForestSplits) -> Ints:
    """Return the sorted indices of the encoded features to keep: those with the largest total gain in `splits`.

    Ties go to numeric features, and then to the more frequent categories.
    """
    total_gains = np.bincount(splits.feature_indices, splits.gains, len(encoded_features))
    frequencies = np.where(encoder.encodings == NUMERIC_VALUE, 1, encoded_features.mean(axis=1))
    ascending_indices = np.lexsort((frequencies, total_gains))
    return np.sort(ascending_indices[-_MAX_ENCODED_FEATURE_COUNT:])


def _select_knots(thresholds: Floats, gains: Floats, knot_count: int) -> Floats:
    """Return `knot_count` evenly spaced quantiles of the split `thresholds`, weighted by their `gains`."""
    if knot_count == 0 or len(thresholds) == 0:
        return np.empty(0)
    quantile_levels = (np.arange(knot_count) + 0.5) / knot_count
    return np.quantile(thresholds, quantile_levels, weights=gains, method="inverted_cdf")


def _iterate_numeric_segments(observed_values: Floats, knots: Floats) -> Iterator[_Segment]:
    """Yield one segment for each network input of a numeric column with `observed_values` and `knots`."""
    if len(observed_values) == 0 or observed_values.min() == observed_values.max():
        yield _Segment(0, 0, 0, 0)  # An empty or constant column is uninformative.
        return
    minimum = observed_values.min()
    maximum = observed_values.max()
    if ((observed_values == minimum) | (observed_values == maximum)).all():  # A binary column is one-hot encoded.
        yield _Segment(minimum, maximum, 0, 1)
        yield _Segment(minimum, maximum, 1, 0)
        return

    yield _Segment(0, 0, 1, 1)  # The observed indicator.
    mean = observed_values.mean()
    half_width = _MAX_Z_SCORE * observed_values.std()
    yield _Segment(mean - half_width, mean + half_width, -_MAX_Z_SCORE, _MAX_Z_SCORE)  # The clipped z-score.
    if len(knots) == 0:
        return
    outer_knots = np.quantile(observed_values, [0.01, 0.99])
    for low, high in pairwise(np.union1d(outer_knots, knots)):
        # Center each segment, so that its mean equals the encoding of an unobserved value.
        mean_output = np.mean((observed_values.clip(low, high) - low) / (high - low))
        yield _Segment(low, high, -mean_output, 1 - mean_output)


@compile_kernel
def _evaluate_segments(
    observed_features: Floats, source_columns: Ints, encodings: Ints, segments: Floats, inputs: Float32Array
) -> None:
    """Write the encoding of `observed_features` into `inputs` (n_rows, n_inputs), skipping unobserved values."""
    for input_index in range(len(source_columns)):
        column = source_columns[input_index]
        encoding = encodings[input_index]
        low = segments[input_index, 0]
        high = segments[input_index, 1]
        low_output = segments[input_index, 2]
        slope = segments[input_index, 3]
        if column >= observed_features.shape[1]:
            raise ValueError("a network input's column index is out of range")
        for row in range(len(observed_features)):
            value = observed_features[row, column]
            if np.isnan(value):
                continue
            if encoding != NUMERIC_VALUE:
                value = 1.0 if value == encoding else 0.0
            clipped_value = min(max(value, low), high)
            inputs[row, input_index] = low_output + slope * (clipped_value - low)
