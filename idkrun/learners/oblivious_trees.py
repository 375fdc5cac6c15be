"""Gradient boosting of oblivious trees, in which all nodes of a level have the same split.

The trees are CatBoost's (Prokhorenkova et al. 2018). One multi-output tree serves all classes, and its splits are
selected on a random sketch of the gradients (Iosipoi and Vakhrushev 2022), so many classes cost little more than two.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from idkrun.arrays import Float32Array, Floats, Ints
from idkrun.jit import compile_kernel

type UInt8Array = NDArray[np.uint8]

# The split search tries a few evenly spaced thresholds of each feature, starting from a random offset.
_MIN_SPLIT_CANDIDATES = 8
_MAX_SPLIT_CANDIDATES = 32
_ROWS_PER_EXTRA_CANDIDATE = 32
# The row subsample is capped at `_SUBSAMPLE_VALUE_BUDGET / n_features` rows, with the cap clipped to this range.
_SUBSAMPLE_VALUE_BUDGET = 150_000
_MIN_SUBSAMPLE_CAP = 2000
_MAX_SUBSAMPLE_CAP = 10_000
_PROJECTION_COUNT = 3  # The maximum number of gradient projections in a sketch.
_LAST_BIN = 255  # A split at this bin sends every row to the same side.
_MAX_NEWTON_STEP = 4.0
_MIN_PROBABILITY = 1e-30


class BoostingState(NamedTuple):
    """The rows of one fit and their current predictions. The training rows come first, then the held-out rows."""

    binned_features: UInt8Array  # (n_features, n_rows)
    targets: Floats  # (n_rows, n_outputs)
    weights: Floats  # (n_rows,)
    predictions: Floats  # (n_rows, n_outputs): updated in place by `grow_trees`.
    training_count: int


class TreeHyperparameters(NamedTuple):
    """The hyperparameters of boosted oblivious trees."""

    is_softmax: bool  # True for softmax cross-entropy on one-hot targets, false for squared error.
    depth: int
    learning_rate: float
    l2_penalty: float  # On the leaf values.
    subsample_fraction: float  # The fraction of the training rows on which a tree's splits are selected.


class _SplitSample(NamedTuple):
    """The subsample of rows on which the split of one level is selected."""

    binned_features: UInt8Array  # (n_features, n_sampled_rows)
    node_indices: UInt8Array  # (n_sampled_rows,): each row's node in this level.
    sketch: Float32Array  # (n_sampled_rows, sketch_width): see `_sample_sketch`.
    node_count: int


@compile_kernel
def grow_trees(
    state: BoostingState,
    bin_counts: Ints,
    hyperparameters: TreeHyperparameters,
    tree_count: int,
    rng: np.random.Generator,
) -> tuple[Ints, Ints, Floats]:
    """Fit `tree_count` more trees, and update `state.predictions`. `bin_counts` has the shape (n_features,).

    Returns:
        The split features (tree_count, depth), the split bins (tree_count, depth) and the leaf values
        (tree_count, 2**depth, n_outputs). A level's bit of the leaf index is set for bins above its split bin.
    """
    depth = hyperparameters.depth
    split_features = np.empty((tree_count, depth), np.int64)
    split_bins = np.empty((tree_count, depth), np.int64)
    leaf_values = np.empty((tree_count, 1 << depth, state.targets.shape[1]))
    for tree in range(tree_count):
        sampled_rows, sketch = _sample_sketch(state, hyperparameters, rng)
        sampled_features = np.empty((len(state.binned_features), len(sampled_rows)), np.uint8)
        for feature in range(len(sampled_features)):
            source_bins = state.binned_features[feature]
            sampled_bins = sampled_features[feature]
            for sample_index in range(len(sampled_rows)):
                sampled_bins[sample_index] = source_bins[sampled_rows[sample_index]]

        leaf_indices = np.zeros(len(state.weights), np.uint8)
        sampled_leaf_indices = np.zeros(len(sampled_rows), np.uint8)
        for level in range(depth):
            sample = _SplitSample(sampled_features, sampled_leaf_indices, sketch, 1 << level)
            split_feature, split_bin = _find_best_split(bin_counts, sample, hyperparameters.l2_penalty, rng)
            split_features[tree, level] = split_feature
            split_bins[tree, level] = split_bin
            _apply_split(state.binned_features[split_feature], split_bin, level, leaf_indices)
            _apply_split(sampled_features[split_feature], split_bin, level, sampled_leaf_indices)
        _fit_leaf_values(state, leaf_indices, hyperparameters, leaf_values[tree])
        _update_predictions(state.predictions, leaf_indices, hyperparameters.is_softmax, leaf_values[tree])
    return split_features, split_bins, leaf_values


@compile_kernel
def _apply_split(bins: UInt8Array, split_bin: int, level: int, leaf_indices: UInt8Array) -> None:
    """Set bit `level` of `leaf_indices` (n_rows,) where `bins` (n_rows,) exceeds `split_bin`."""
    threshold_bin = np.uint8(split_bin)
    level_bit = np.uint8(1 << level)
    for row in range(len(leaf_indices)):
        leaf_indices[row] |= level_bit if bins[row] > threshold_bin else np.uint8(0)


@compile_kernel(inline="always")
def _compute_hessian(prediction: float, is_softmax: bool) -> float:
    """Return the loss's second derivative with respect to the score of one output."""
    return prediction * (1 - prediction) if is_softmax else 1.0


@compile_kernel(fastmath=True)
def _sample_sketch(
    state: BoostingState, hyperparameters: TreeHyperparameters, rng: np.random.Generator
) -> tuple[Ints, Float32Array]:
    """Return the indices of a stratified sample of the training rows, and its sketch (n_sampled_rows, 2 or 4).

    A row of the sketch holds the Hessian summed over outputs, followed by one or three projections of the negative
    gradient, all multiplied by the row's weight. The projections are random only if there are more than three outputs.
    """
    targets = state.targets
    predictions = state.predictions
    training_count = state.training_count
    output_count = targets.shape[1]
    projections = np.zeros((_PROJECTION_COUNT, output_count))
    for projection in range(_PROJECTION_COUNT):
        for output in range(output_count):
            if output_count > _PROJECTION_COUNT:
                projections[projection, output] = 2 * rng.random() - 1
            elif projection == output:
                projections[projection, output] = 1

    budgeted_row_count = _SUBSAMPLE_VALUE_BUDGET // len(state.binned_features)
    max_sample_size = min(max(budgeted_row_count, _MIN_SUBSAMPLE_CAP), _MAX_SUBSAMPLE_CAP)
    sample_size = max(1, int(min(hyperparameters.subsample_fraction * training_count, max_sample_size)))
    # With two classes, one projection is enough, because their gradients differ only in sign.
    has_three_projections = output_count > (2 if hyperparameters.is_softmax else 1)
    sampled_rows = np.empty(sample_size, np.uint32)
    sketch = np.empty((sample_size, 4 if has_three_projections else 2), np.float32)
    for sample_index in range(sample_size):
        row = min(int((sample_index + rng.random()) * training_count / sample_size), training_count - 1)
        sampled_rows[sample_index] = row
        gradient_0 = gradient_1 = gradient_2 = hessian = 0.0
        for output in range(output_count):
            residual = targets[row, output] - predictions[row, output]
            gradient_0 += projections[0, output] * residual
            gradient_1 += projections[1, output] * residual
            gradient_2 += projections[2, output] * residual
            hessian += _compute_hessian(predictions[row, output], hyperparameters.is_softmax)
        weight = state.weights[row]
        sketch[sample_index, 0] = weight * hessian
        sketch[sample_index, 1] = weight * gradient_0
        if has_three_projections:
            sketch[sample_index, 2] = weight * gradient_1
            sketch[sample_index, 3] = weight * gradient_2
    return sampled_rows, sketch


@compile_kernel
def _find_best_split(
    bin_counts: Ints, sample: _SplitSample, l2_penalty: float, rng: np.random.Generator
) -> tuple[int, int]:
    """Return the feature and the split bin with the largest gain on `sample`, summed over the level's nodes."""
    sample_size, sketch_width = sample.sketch.shape
    candidate_count = min(_MAX_SPLIT_CANDIDATES, _MIN_SPLIT_CANDIDATES + sample_size // _ROWS_PER_EXTRA_CANDIDATE)
    histogram = np.empty((candidate_count + 1, sample.node_count * sketch_width), np.float32)
    histogram_indices = np.empty(sample_size, np.uint16)
    node_indices = sample.node_indices
    node_count = np.uint16(sample.node_count)

    best_gain = np.float32(-1)
    best_feature = 0
    best_split_bin = _LAST_BIN
    for feature in range(len(sample.binned_features)):
        # Merge the bins into coarse bins of 2**shift, whose boundaries are the candidate splits.
        shift = 0
        while bin_counts[feature] > candidate_count << shift:
            shift += 1
        offset = int(rng.random() * (1 << shift))
        last_coarse_bin = (bin_counts[feature] - 1 + offset) >> shift

        # This loop is separate from the accumulation so that it vectorizes. `shift & 7` equals `shift`, and tells
        # the compiler that 16-bit lanes are enough.
        bins = sample.binned_features[feature]
        for row in range(len(histogram_indices)):
            row_coarse_bin = np.uint16(np.uint16(bins[row] + offset) >> (shift & 7))
            histogram_indices[row] = row_coarse_bin * node_count + node_indices[row]
        _build_cumulative_histogram(histogram_indices, sample.sketch, histogram[: last_coarse_bin + 1])

        for coarse_bin in range(last_coarse_bin):
            gain = _compute_split_gain(
                histogram[coarse_bin], histogram[last_coarse_bin], sketch_width, np.float32(l2_penalty)
            )
            if gain > best_gain:
                best_gain = gain
                best_feature = feature
                best_split_bin = ((coarse_bin + 1) << shift) - 1 - offset
    return best_feature, best_split_bin


def _make_vector_add_intrinsic(width: int) -> Any:
    """Return an intrinsic `add(totals, total_index, values, value_index)` that compiles to one SIMD addition.

    It treats both float32 arrays as sequences of vectors of `width` elements, and adds vector `value_index` of
    `values` to vector `total_index` of `totals`. This is the inner loop of boosting, and numba vectorizes only loops,
    never adjacent statements.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def get_vector_pointer(array_position: int) -> Any:
            """Return a pointer into the array argument at `array_position`, whose index is the next argument."""
            array = context.make_array(signature.args[array_position])(context, builder, arguments[array_position])
            vectors = builder.bitcast(array.data, ir.VectorType(ir.FloatType(), width).as_pointer())
            return builder.gep(vectors, [arguments[array_position + 1]])

        total_pointer = get_vector_pointer(0)
        value_pointer = get_vector_pointer(2)
        vector_sum = builder.fadd(builder.load(total_pointer, align=4), builder.load(value_pointer, align=4))
        builder.store(vector_sum, total_pointer, align=4)

    def add_vector(typing_context: Any, totals: Any, total_index: Any, values: Any, value_index: Any) -> Any:
        return types.void(totals, types.intp, values, types.intp), generate_code

    return intrinsic(add_vector)


_add_vector_of_2 = _make_vector_add_intrinsic(2)
_add_vector_of_4 = _make_vector_add_intrinsic(4)


@compile_kernel
def _build_cumulative_histogram(histogram_indices: Ints, sketch: Float32Array, histogram: Float32Array) -> None:
    """Fill `histogram` (n_coarse_bins, n_nodes * sketch_width) with sums of `sketch`, cumulative over the bins.

    `histogram_indices` (n_sampled_rows,) holds `coarse_bin * n_nodes + node` for each row of `sketch`.
    """
    flat_histogram = histogram.reshape(-1)
    for index in range(len(flat_histogram)):
        flat_histogram[index] = 0.0
    for row in range(len(histogram_indices)):
        if sketch.shape[1] == 2:
            _add_vector_of_2(flat_histogram, histogram_indices[row], sketch, row)
        else:
            _add_vector_of_4(flat_histogram, histogram_indices[row], sketch, row)
    next_bin_view = flat_histogram[histogram.shape[1] :]
    for index in range(len(next_bin_view)):
        next_bin_view[index] += flat_histogram[index]


@compile_kernel(fastmath=True)
def _compute_split_gain(
    left_sums: Float32Array, total_sums: Float32Array, sketch_width: int, l2_penalty: np.float32
) -> np.float32:
    """Return a split's gain over all nodes. `left_sums` and `total_sums` have the shape (n_nodes * sketch_width,)."""
    gain = np.float32(0)
    if sketch_width == 2:  # Each branch passes a constant width, for which the inlined call is specialized.
        for node in range(len(left_sums) // 2):
            gain += _compute_node_gain(left_sums, total_sums, 2 * node, 2, l2_penalty)
    else:
        for node in range(len(left_sums) // 4):
            gain += _compute_node_gain(left_sums, total_sums, 4 * node, 4, l2_penalty)
    return gain


@compile_kernel(fastmath=True, inline="always")
def _compute_node_gain(
    left_sums: Float32Array, total_sums: Float32Array, start: int, sketch_width: int, l2_penalty: np.float32
) -> np.float32:
    """Return |gradient|² / (Hessian + `l2_penalty`), summed over the two children of the node at index `start`."""
    left_squared_norm = right_squared_norm = np.float32(0)
    for projection in range(1, sketch_width):
        left_gradient = left_sums[start + projection]
        right_gradient = total_sums[start + projection] - left_gradient
        left_squared_norm += left_gradient * left_gradient
        right_squared_norm += right_gradient * right_gradient
    left_hessian = left_sums[start] + l2_penalty
    right_hessian = total_sums[start] - left_sums[start] + l2_penalty
    # A common denominator saves one division.
    return (left_squared_norm * right_hessian + right_squared_norm * left_hessian) / (left_hessian * right_hessian)


@compile_kernel(fastmath=True)
def _fit_leaf_values(
    state: BoostingState, leaf_indices: UInt8Array, hyperparameters: TreeHyperparameters, leaf_values: Floats
) -> None:
    """Fill `leaf_values` (n_leaves, n_outputs) with a clipped Newton step on all training rows of each leaf."""
    targets = state.targets
    predictions = state.predictions
    negative_gradients = np.zeros(leaf_values.shape)
    hessians = np.zeros(leaf_values.shape)
    for row in range(state.training_count):
        leaf = leaf_indices[row]
        weight = state.weights[row]
        for output in range(leaf_values.shape[1]):
            negative_gradients[leaf, output] += weight * (targets[row, output] - predictions[row, output])
            hessians[leaf, output] += weight * _compute_hessian(predictions[row, output], hyperparameters.is_softmax)
    for leaf in range(len(leaf_values)):
        for output in range(leaf_values.shape[1]):
            step = negative_gradients[leaf, output] / (hessians[leaf, output] + hyperparameters.l2_penalty)
            clipped_step = min(max(step, -_MAX_NEWTON_STEP), _MAX_NEWTON_STEP)
            leaf_values[leaf, output] = hyperparameters.learning_rate * clipped_step


@compile_kernel(fastmath=True)
def _update_predictions(predictions: Floats, leaf_indices: UInt8Array, is_softmax: bool, leaf_values: Floats) -> None:
    """Add one tree's `leaf_values` (n_leaves, n_outputs) to the scores behind `predictions` (n_rows, n_outputs).

    For a softmax, the probabilities are multiplied by `exp(leaf_values)` and renormalized, which takes one
    exponential for each leaf instead of one for each row.
    """
    odds_factors = np.empty(leaf_values.shape)
    for leaf in range(len(leaf_values)):
        for output in range(leaf_values.shape[1]):
            odds_factors[leaf, output] = np.exp(leaf_values[leaf, output])
    for row in range(len(predictions)):
        leaf = leaf_indices[row]
        if is_softmax:
            normalizer = 0.0
            for output in range(predictions.shape[1]):
                normalizer += predictions[row, output] * odds_factors[leaf, output]
            for output in range(predictions.shape[1]):
                probability = predictions[row, output] * odds_factors[leaf, output] / normalizer
                predictions[row, output] = max(probability, _MIN_PROBABILITY)
        else:
            for output in range(predictions.shape[1]):
                predictions[row, output] += leaf_values[leaf, output]
