"""Tests of the multilayer perceptron and its optimizer."""

from itertools import pairwise

import numpy as np
import pytest

from idkrun.learners.mlp import MultilayerPerceptron, MuonOptimizer

LAYER_SIZES = (11, 9, 7, 3)


def make_random_network(rng, dtype=np.float32):
    weights = tuple(rng.normal(size=shape).astype(dtype) for shape in pairwise(LAYER_SIZES))
    biases = tuple(rng.normal(size=size).astype(dtype) for size in LAYER_SIZES[1:])
    return MultilayerPerceptron(weights, biases)


def compute_reference_outputs(network, row):
    """Return the outputs of `network` for one `row`, using scalar arithmetic."""
    values = row
    for layer, (weights, biases) in enumerate(zip(network.weights, network.biases, strict=True)):
        if layer > 0:
            values = [max(value, 0) for value in values]
        values = [
            bias + sum(map(np.multiply, values, column, strict=True))
            for bias, column in zip(biases, weights.T, strict=True)
        ]
    return values


def test_outputs_match_reference_for_any_number_of_zero_inputs():
    rng = np.random.default_rng(0)
    network = make_random_network(rng)
    # The rows have 11, 10, ..., 0 nonzero inputs.
    inputs = np.tril(rng.normal(size=(12, 11)), -1).astype(np.float32)[::-1].copy()
    expected = [compute_reference_outputs(network, row) for row in inputs]
    np.testing.assert_allclose(network.compute_outputs(inputs), expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(network.compute_activations(inputs)[-1], expected, rtol=1e-4, atol=1e-4)
    single_row_outputs = np.vstack([network.compute_outputs(row[None]) for row in inputs])
    assert np.array_equal(network.compute_outputs(inputs), single_row_outputs)


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(1)
    network = make_random_network(rng, dtype=np.float64)
    inputs = rng.normal(size=(5, 11))
    output_gradients = rng.normal(size=(5, 3))

    def compute_linear_loss():
        return np.vdot(output_gradients, network.compute_activations(inputs)[-1])

    gradients = network.compute_gradients(network.compute_activations(inputs), output_gradients)
    for parameter, gradient in zip(network.weights + network.biases, gradients, strict=True):
        original_loss = compute_linear_loss()
        perturbation = 1e-7 * rng.normal(size=parameter.shape)
        parameter += perturbation
        assert compute_linear_loss() - original_loss == pytest.approx(np.vdot(gradient, perturbation), rel=1e-3)


def test_optimizer_learns_product_of_inputs():
    rng = np.random.default_rng(2)
    network = MultilayerPerceptron.initialize_randomly([2, 32, 32], np.zeros(1, np.float32), rng)
    optimizer = MuonOptimizer(network, learning_rate=0.02)
    for _ in range(300):
        inputs = rng.uniform(-1, 1, (64, 2)).astype(np.float32)
        targets = inputs.prod(axis=1, keepdims=True)
        activations = optimizer.network.compute_activations(inputs)
        optimizer.update_parameters(activations, activations[-1] - targets, weight_decay=0.01)
    predictions = optimizer.build_averaged_network().compute_outputs(inputs)
    assert np.abs(predictions - targets).mean() < 0.03


def test_network_rejects_inconsistent_shapes():
    network = make_random_network(np.random.default_rng(3))
    with pytest.raises(ValueError, match="inconsistent shapes"):
        MultilayerPerceptron(network.weights[::-1], network.biases)
    with pytest.raises(ValueError, match="number of inputs"):
        network.compute_outputs(np.zeros((1, 4), np.float32))
