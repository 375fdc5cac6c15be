"""Encoding of columns as finite numeric features, by median imputation, missing indicators and one-hot encoding."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.errors import InputError
from idkrun.jit import compile_kernel

# The values of `FeatureEncoder.encodings`. A value of 0 or more is the one-hot indicator of that category code.
NUMERIC_VALUE = -1
MISSING_INDICATOR = -2

_MAX_CATEGORIES = 255  # For each column. Rarer categories have no indicator, so they share one encoding.
_MAX_ENCODED_VALUES = 100_000_000
_MAX_MAGNITUDE = 1e100  # Values are clipped to this, so that sums of squares stay finite.


class _EncodedFeature(NamedTuple):
    source_column: int
    encoding: int
    fill_value: float = 0.0


@dataclass(frozen=True)
class FeatureEncoder:
    """A fitted mapping from input columns to encoded features.

    Attributes:
        source_columns: The input column (n_features,) that each encoded feature is computed from.
        encodings: The encoding (n_features,) of each feature: `NUMERIC_VALUE`, `MISSING_INDICATOR` or a category code.
        fill_values: The replacement (n_features,) for a missing numeric value, which is the column's median.
    """

    source_columns: Ints
    encodings: Ints
    fill_values: Floats

    def __post_init__(self) -> None:
        expected_shape = (self.fill_values.size,)
        if not self.source_columns.shape == self.encodings.shape == self.fill_values.shape == expected_shape:
            raise ValueError("the encoder's source_columns, encodings and fill_values have inconsistent shapes")
        if self.source_columns.min() < 0:
            raise ValueError("the encoder's source_columns contains a negative index")

    @classmethod
    def fit(cls, features: Floats, categorical_mask: Bools) -> Self:
        """Fit the encoder to `features` (n_rows, n_columns), in which NaN marks missing values.

        The columns in `categorical_mask` hold category codes. Encoded features are in the order of their columns, so
        numeric columns without missing values pass through unchanged.
        """
        encoded_features: list[_EncodedFeature] = []
        for column, values in enumerate(features.T):
            observed_values = values[~np.isnan(values)]
            if not len(observed_values):
                encoded_features.append(_EncodedFeature(column, NUMERIC_VALUE))
            elif categorical_mask[column]:
                encoded_features += [_EncodedFeature(column, code) for code in _select_categories(observed_values)]
            else:
                encoded_features.append(_EncodedFeature(column, NUMERIC_VALUE, float(np.median(observed_values))))
            if len(observed_values) < len(values):
                encoded_features.append(_EncodedFeature(column, MISSING_INDICATOR))

        if len(encoded_features) * len(features) > _MAX_ENCODED_VALUES:
            raise InputError(
                f"{len(features):,} rows times {len(encoded_features):,} encoded features (columns and categories) "
                f"exceeds lookahead's limit of {_MAX_ENCODED_VALUES:,} values. "
                "Fit on a sample of the rows, or use the method 'myopic'."
            )
        source_columns, encodings, fill_values = map(np.array, zip(*encoded_features, strict=True))
        return cls(source_columns, encodings, fill_values)

    def transform(self, features: Floats) -> Floats:
        """Return the encoded features (n_features, n_rows) of `features` (n_rows, n_columns)."""
        return encode_features(np.ascontiguousarray(features), self.source_columns, self.encodings, self.fill_values)


def _select_categories(codes: Floats) -> list[int]:
    """Return, in ascending order, the most frequent of the category `codes` that occur more than once.

    A category that occurs once carries no usable information. At least one category is always returned.
    """
    counts = np.bincount(codes.astype(np.intp))
    codes_by_frequency = np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]
    repeated_count = np.count_nonzero(counts > 1)
    return sorted(codes_by_frequency[: max(repeated_count, 1)].tolist())


@compile_kernel
def encode_features(features: Floats, source_columns: Ints, encodings: Ints, fill_values: Floats) -> Floats:
    """Return the encoded features (n_features, n_rows) of `features` (n_rows, n_columns).

    The other arguments are the fields of a `FeatureEncoder`.
    """
    encoded = np.empty((len(source_columns), len(features)))
    for feature in range(len(source_columns)):
        column = source_columns[feature]
        encoding = encodings[feature]
        fill_value = fill_values[feature]
        if column >= features.shape[1]:
            raise ValueError("an encoded feature reads a column that its stage has not acquired")
        for row in range(len(features)):
            value = features[row, column]
            is_missing = value != value
            if encoding == NUMERIC_VALUE:
                encoded[feature, row] = fill_value if is_missing else min(max(value, -_MAX_MAGNITUDE), _MAX_MAGNITUDE)
            elif encoding == MISSING_INDICATOR:
                encoded[feature, row] = is_missing
            else:
                encoded[feature, row] = value == encoding
    return encoded
