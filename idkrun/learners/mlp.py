"""A small multilayer perceptron with ReLU activations, and an optimizer that trains it on any loss.

The hidden layers' weights are updated by Muon (Jordan et al. 2024), which makes more progress in each step than Adam.
The output layer's weights and all biases are updated by Adam. The result is a moving average of the recent
parameters, so training can stop at any step.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from idkrun.arrays import Float32Array
from idkrun.jit import compile_kernel

_MOMENTUM = 0.9  # Adam's β1, also used by Muon.
_SECOND_MOMENT_DECAY = 0.99  # Adam's β2.
_ADAM_EPSILON = 1e-7
_OUTPUT_BIAS_RATE_MULTIPLIER = 4
_WARMUP_STEPS = 20
_AVERAGING_FRACTION = 0.15  # The moving average spans this fraction of the steps so far.
_MUON_UPDATE_RMS = 0.2  # Gives Muon's updates the typical root mean square of Adam's.
# The coefficients of x, x³ and x⁵ in Muon's polynomial, which moves singular values toward 1.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEPS = 3
_NORM_EPSILON = 1e-12
_UNROLL_FACTOR = 4  # The number of inputs that the inner loop of `_apply_layer` adds at once.


@dataclass(frozen=True)
class MultilayerPerceptron:
    """A fully connected network, with a ReLU after every layer but the last."""

    weights: tuple[Float32Array, ...]  # (n_inputs, n_outputs) for each layer.
    biases: tuple[Float32Array, ...]  # (n_outputs,) for each layer.

    def __post_init__(self) -> None:
        layer_sizes = [len(self.weights[0]), *map(len, self.biases)]
        has_matching_weights = [weights.shape for weights in self.weights] == list(pairwise(layer_sizes))
        has_vector_biases = {biases.ndim for biases in self.biases} == {1}
        if not (has_matching_weights and has_vector_biases):
            raise ValueError("the network's weights and biases have inconsistent shapes")

    @classmethod
    def initialize_randomly(cls, layer_sizes: list[int], output_biases: Float32Array, rng: np.random.Generator) -> Self:
        """Return a network with random hidden layers that outputs `output_biases` (n_outputs,) for every input.

        `layer_sizes` holds the number of inputs, followed by the size of each hidden layer.
        """
        hidden_weights = [
            rng.standard_normal((input_count, unit_count), np.float32) / input_count**0.5
            for input_count, unit_count in pairwise(layer_sizes)
        ]
        hidden_biases = [np.zeros(unit_count, np.float32) for unit_count in layer_sizes[1:]]
        output_weights = np.zeros((layer_sizes[-1], len(output_biases)), np.float32)
        return cls((*hidden_weights, output_weights), (*hidden_biases, output_biases))

    def compute_outputs(self, inputs: Float32Array) -> Float32Array:
        """Return the outputs (n_rows, n_outputs) of `inputs` (n_rows, n_inputs).

        Unlike in `compute_activations`, a row's outputs are bitwise independent of the other rows in the batch.
        """
        activations = inputs
        for depth, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True), start=1):
            lower_bound = 0.0 if depth < len(self.weights) else -np.inf
            activations = _apply_layer(activations, weights, biases, lower_bound)
        return activations

    def compute_activations(self, inputs: Float32Array) -> list[Float32Array]:
        """Return `inputs` (n_rows, n_inputs), followed by the activations of each hidden layer and by the outputs."""
        activations = [inputs]
        for depth, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True), start=1):
            layer_outputs = activations[-1] @ weights
            layer_outputs += biases
            if depth < len(self.weights):
                np.maximum(layer_outputs, 0, out=layer_outputs)
            activations.append(layer_outputs)
        return activations

    def compute_gradients(self, activations: list[Float32Array], output_gradients: Float32Array) -> list[Float32Array]:
        """Backpropagate `output_gradients` (n_rows, n_outputs) through the result of `compute_activations`.

        Return the loss's gradient for each layer's weights, followed by its gradient for each layer's biases.
        """
        weight_gradients = []
        bias_gradients = []
        layer_gradients = output_gradients
        for layer in reversed(range(len(self.weights))):
            weight_gradients.append(activations[layer].T @ layer_gradients)
            bias_gradients.append(layer_gradients.sum(axis=0))
            if layer > 0:
                layer_gradients = layer_gradients @ self.weights[layer].T
                layer_gradients *= activations[layer] > 0
        return weight_gradients[::-1] + bias_gradients[::-1]


class MuonOptimizer:
    """An optimizer that updates the parameters of `network` in place, and keeps their moving average."""

    def __init__(self, network: MultilayerPerceptron, learning_rate: float) -> None:
        self.network = network
        self.step_count = 0
        self._learning_rate = learning_rate
        self._parameters = [*network.weights, *network.biases]
        self._momenta = [np.zeros_like(parameter) for parameter in self._parameters]
        self._second_moments = [np.zeros_like(parameter) for parameter in self._parameters]
        self._averages = [np.zeros_like(parameter) for parameter in self._parameters]

    def update_parameters(
        self, activations: list[Float32Array], output_gradients: Float32Array, weight_decay: float
    ) -> None:
        """Take one step on a batch, given its `activations` and the loss's `output_gradients` (n_rows, n_outputs).

        `weight_decay` is decoupled from the gradient, and does not apply to the biases.
        """
        self.step_count += 1
        learning_rate = self._learning_rate * min(1, self.step_count / _WARMUP_STEPS)
        layer_count = len(self.network.weights)
        for index, gradient in enumerate(self.network.compute_gradients(activations, output_gradients)):
            parameter = self._parameters[index]
            momentum = self._momenta[index]
            momentum += (1 - _MOMENTUM) * (gradient - momentum)
            is_weight_matrix = index < layer_count
            is_hidden_weight_matrix = index < layer_count - 1
            if is_weight_matrix:
                parameter *= 1 - learning_rate * weight_decay
            if is_hidden_weight_matrix:
                self._apply_muon_update(index, gradient, learning_rate)
            else:
                self._apply_adam_update(index, gradient, learning_rate)
            average = self._averages[index]
            average += (parameter - average) / max(1, _AVERAGING_FRACTION * self.step_count)

    def build_averaged_network(self) -> MultilayerPerceptron:
        """Return a new network whose parameters are copies of the moving averages."""
        parameters = tuple(average.copy() for average in self._averages)
        layer_count = len(self.network.weights)
        return MultilayerPerceptron(parameters[:layer_count], parameters[layer_count:])

    def _apply_muon_update(self, index: int, gradient: Float32Array, learning_rate: float) -> None:
        """Update parameter `index` along its orthogonalized Nesterov momentum."""
        nesterov_momentum = self._momenta[index] + (1 - _MOMENTUM) / _MOMENTUM * gradient
        step_size = learning_rate * _MUON_UPDATE_RMS * max(gradient.shape) ** 0.5
        self._parameters[index] -= step_size * _orthogonalize_matrix(nesterov_momentum)

    def _apply_adam_update(self, index: int, gradient: Float32Array, learning_rate: float) -> None:
        """Update the second moment of parameter `index`, and then the parameter."""
        second_moment = self._second_moments[index]
        second_moment += (1 - _SECOND_MOMENT_DECAY) * (gradient * gradient - second_moment)
        bias_correction = (1 - _SECOND_MOMENT_DECAY**self.step_count) ** 0.5 / (1 - _MOMENTUM**self.step_count)
        step_size = learning_rate * bias_correction
        is_output_bias = index == len(self._parameters) - 1
        if is_output_bias:
            step_size *= _OUTPUT_BIAS_RATE_MULTIPLIER
        self._parameters[index] -= step_size * self._momenta[index] / (np.sqrt(second_moment) + _ADAM_EPSILON)


def _orthogonalize_matrix(matrix: Float32Array) -> Float32Array:
    """Return `matrix` with its singular values moved toward 1 by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:  # The transpose has the smaller Gram matrix.
        return _orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (float(np.linalg.norm(matrix)) + _NORM_EPSILON)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram_matrix = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram_matrix + quintic * (gram_matrix @ gram_matrix)) @ matrix
    return matrix


@compile_kernel(fastmath={"contract"})
def _apply_layer(inputs: Float32Array, weights: Float32Array, biases: Float32Array, lower_bound: float) -> Float32Array:
    """Return `maximum(inputs @ weights + biases, lower_bound)` for `inputs` (n_rows, n_inputs).

    Most inputs are 0, because they are unobserved or come from a ReLU, so only the nonzero ones are multiplied.
    """
    input_count = len(weights)
    if inputs.shape[1] != input_count:
        raise ValueError("the number of inputs differs from the network's input size")
    outputs = np.empty((len(inputs), len(biases)), np.float32)
    min_output = np.float32(lower_bound)
    padding = _UNROLL_FACTOR - 1
    nonzero_indices = np.zeros(input_count + padding, np.uint32)
    nonzero_values = np.zeros(input_count + padding, np.float32)
    for row in range(len(inputs)):
        # Branchless compaction: an entry is overwritten by the next one unless it is nonzero.
        nonzero_count = 0
        for input_index in range(input_count):
            nonzero_indices[nonzero_count] = input_index
            nonzero_values[nonzero_count] = inputs[row, input_index]
            nonzero_count += inputs[row, input_index] != 0
        for padding_index in range(nonzero_count, nonzero_count + padding):
            nonzero_values[padding_index] = 0

        row_outputs = outputs[row]
        for unit in range(len(row_outputs)):
            row_outputs[unit] = biases[unit]
        for start in range(0, nonzero_count, _UNROLL_FACTOR):
            index_0 = nonzero_indices[start]
            index_1 = nonzero_indices[start + 1]
            index_2 = nonzero_indices[start + 2]
            index_3 = nonzero_indices[start + 3]
            value_0 = nonzero_values[start]
            value_1 = nonzero_values[start + 1]
            value_2 = nonzero_values[start + 2]
            value_3 = nonzero_values[start + 3]
            for unit in range(len(row_outputs)):
                row_outputs[unit] += (
                    value_0 * weights[index_0, unit]
                    + value_1 * weights[index_1, unit]
                    + value_2 * weights[index_2, unit]
                    + value_3 * weights[index_3, unit]
                )
        for unit in range(len(row_outputs)):
            row_outputs[unit] = max(row_outputs[unit], min_output)
    return outputs
