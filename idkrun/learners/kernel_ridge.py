"""A fitted kernel ridge regression on a few landmarks. `kernel_ridge_fitting` fits it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from idkrun.arrays import Float32Array, Floats
from idkrun.jit import compile_kernel

_BLOCK_SIZE = 256  # Rows are scored in blocks that fit in the CPU cache.
_MIN_ROWS_FOR_BLOCKS = 64  # Fewer rows are faster to score one at a time.
_MAX_COORDINATE = 1e6  # Scaled features are clipped to this, so that distances stay finite in float32.


@dataclass(frozen=True)
class KernelRidge:
    """A weighted sum of rational quadratic kernels 1 / (1 + d²)², which need no exponential.

    d is the Euclidean distance between a landmark and a row's scaled features, `(features - offsets) * scales`.
    """

    offsets: Floats  # (n_features,)
    scales: Floats  # (n_features,)
    landmarks: Float32Array  # (n_features, n_landmarks)
    coefficients: Float32Array  # (n_outputs, n_landmarks)

    def __post_init__(self) -> None:
        feature_count, landmark_count = self.landmarks.shape
        has_matching_scaling = self.offsets.shape == self.scales.shape == (feature_count,)
        has_matching_coefficients = self.coefficients.shape[1:] == (landmark_count,)
        if not (landmark_count and has_matching_scaling and has_matching_coefficients):
            raise ValueError("the kernel ridge's offsets, scales, landmarks and coefficients have inconsistent shapes")

    def scale_coefficients(self, factor: float) -> Self:
        """Return a copy whose scores are multiplied by `factor`."""
        return replace(self, coefficients=(factor * self.coefficients).astype(np.float32))

    @property
    def jit_arguments(self) -> tuple[Floats, Floats, Float32Array, Float32Array]:
        """The arguments of `add_kernel_ridge_scores` that follow `features`."""
        return self.offsets, self.scales, self.landmarks, self.coefficients

    def add_scores(self, scores: Floats, features: Floats) -> None:
        """Add the scores of `features` (n_features, n_rows) to `scores` (n_rows, n_outputs) in place."""
        add_kernel_ridge_scores(scores, features, *self.jit_arguments)


@compile_kernel(fastmath={"contract"})
def add_kernel_ridge_scores(
    scores: Floats,
    features: Floats,
    offsets: Floats,
    scales: Floats,
    landmarks: Float32Array,
    coefficients: Float32Array,
) -> None:
    """Add the scores of `features` (n_features, n_rows) to `scores` (n_rows, n_outputs) in place.

    The other arguments are `KernelRidge.jit_arguments`. The loops are vectorized over rows if there are many, and
    otherwise over landmarks. Both ways give bitwise identical sums.
    """
    feature_count, landmark_count = landmarks.shape
    output_count = len(coefficients)
    row_count = len(scores)
    if features.shape != (feature_count, row_count) or scores.shape[1] != output_count:
        raise ValueError("the shapes of the features and scores do not match the kernel ridge")
    block_size = _BLOCK_SIZE if row_count >= _MIN_ROWS_FOR_BLOCKS else 1
    # One allocation holds all three buffers.
    vector_length = block_size if block_size > 1 else landmark_count
    workspace = np.empty((feature_count + output_count + 1, vector_length), np.float32)
    scaled_features = workspace[:feature_count]
    block_scores = workspace[feature_count:-1]
    kernel_values = workspace[-1]

    for start in range(0, row_count, block_size):
        block_row_count = min(block_size, row_count - start)
        for feature in range(feature_count):
            values = features[feature, start : start + block_row_count]
            offset = offsets[feature]
            scale = scales[feature]
            for row in range(block_row_count):
                coordinate = (values[row] - offset) * scale
                scaled_features[feature, row] = min(max(coordinate, -_MAX_COORDINATE), _MAX_COORDINATE)
        if block_size > 1:
            _score_block(scaled_features, landmarks, coefficients, kernel_values[:block_row_count], block_scores)
        else:
            _score_single_row(scaled_features, landmarks, coefficients, kernel_values, block_scores)
        for output in range(output_count):
            for row in range(block_row_count):
                scores[start + row, output] += block_scores[output, row]


@compile_kernel(fastmath={"contract"})
def _score_block(
    scaled_features: Float32Array,
    landmarks: Float32Array,
    coefficients: Float32Array,
    kernel_values: Float32Array,
    block_scores: Float32Array,
) -> None:
    """Write the scores of the first `n_rows` columns of `scaled_features` to those columns of `block_scores`.

    `kernel_values` (n_rows,) is scratch space.
    """
    row_count = len(kernel_values)
    for output in range(len(block_scores)):
        for row in range(row_count):
            block_scores[output, row] = 0
    for landmark in range(landmarks.shape[1]):
        for row in range(row_count):
            kernel_values[row] = 1
        for feature in range(len(landmarks)):
            landmark_coordinate = landmarks[feature, landmark]
            for row in range(row_count):
                difference = scaled_features[feature, row] - landmark_coordinate
                kernel_values[row] += difference * difference
        for row in range(row_count):
            kernel_values[row] = np.float32(1) / (kernel_values[row] * kernel_values[row])
        for output in range(len(block_scores)):
            coefficient = coefficients[output, landmark]
            for row in range(row_count):
                block_scores[output, row] += coefficient * kernel_values[row]


@compile_kernel(fastmath={"contract"})
def _score_single_row(
    scaled_features: Float32Array,
    landmarks: Float32Array,
    coefficients: Float32Array,
    kernel_values: Float32Array,
    block_scores: Float32Array,
) -> None:
    """Write the scores of `scaled_features[:, 0]` to `block_scores[:, 0]`.

    `kernel_values` (n_landmarks,) is scratch space.
    """
    landmark_count = len(kernel_values)
    for landmark in range(landmark_count):
        kernel_values[landmark] = 1
    for feature in range(len(landmarks)):
        coordinate = scaled_features[feature, 0]
        for landmark in range(landmark_count):
            difference = coordinate - landmarks[feature, landmark]
            kernel_values[landmark] += difference * difference
    for landmark in range(landmark_count):
        kernel_values[landmark] = np.float32(1) / (kernel_values[landmark] * kernel_values[landmark])
    for output in range(len(block_scores)):
        score = np.float32(0)
        for landmark in range(landmark_count):
            score += coefficients[output, landmark] * kernel_values[landmark]
        block_scores[output, 0] = score
