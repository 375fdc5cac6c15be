"""Temporal dependence as a transition matrix Ψ: `transitions[b, j]` is the probability that boundary j follows b.

A single λ, a λ for each classifier and a general Markov chain are three ways to build Ψ. `success` has shape
(..., n_classifiers), weakest classifier first, so the functions take one collection or a batch.
"""

from typing import NamedTuple

import numpy as np

from idkrun.arrays import Floats, Ints
from idkrun.jit import compile_kernel


def compute_boundary_probabilities(success: Floats) -> Floats:
    """Return the probability that each classifier is the boundary of an independent input, P_i - P_(i-1)."""
    return np.diff(success, prepend=0.0)


def build_lambda_transitions(success: Floats, lambdas: Floats | float) -> Floats:
    """Return Ψ for Equations 1 and 3: boundary b repeats with probability λ_b, or else the next input is independent.

    `lambdas` must broadcast to the shape of `success`. The result has shape (..., n_classifiers, n_classifiers).
    """
    boundary_probabilities = compute_boundary_probabilities(success)
    lambdas = np.broadcast_to(lambdas, boundary_probabilities.shape)
    transitions = np.einsum("...b,...j->...bj", 1 - lambdas, boundary_probabilities, order="C")
    _add_to_diagonal(transitions, lambdas)
    return transitions


def build_markov_transitions(success: Floats, uniform_noise: Floats) -> Floats:
    """Return a random Ψ (Section 7) whose stationary distribution preserves the probabilities in `success`.

    Ψ is a Metropolis–Hastings chain, in which a rejected proposal repeats the boundary. Each row's proposal
    distribution is a sample from a flat Dirichlet distribution, made from `uniform_noise`, which has the shape of Ψ.
    """
    boundary_probabilities = compute_boundary_probabilities(success)
    support_mask = boundary_probabilities > 0
    # Normalized exponential variates have a flat Dirichlet distribution.
    proposal_weights = -np.log1p(-uniform_noise) * support_mask[..., None, :]
    proposed_flows = boundary_probabilities[..., None] * proposal_weights / proposal_weights.sum(axis=-1, keepdims=True)
    accepted_flows = np.minimum(proposed_flows, proposed_flows.swapaxes(-1, -2))
    transitions = accepted_flows / np.where(support_mask, boundary_probabilities, 1.0)[..., None]
    rejection_probabilities = np.maximum(1 - transitions.sum(axis=-1), 0.0)
    _add_to_diagonal(transitions, rejection_probabilities)
    return transitions


def _add_to_diagonal(matrices: Floats, values: Floats) -> None:
    """Add `values` (..., n) to the diagonals of `matrices` (..., n, n), in place."""
    diagonal_view = np.einsum("...bb->...b", matrices)
    diagonal_view += values


class _EliminationWorkspace(NamedTuple):
    """Scratch buffers for one Markov chain, indexed by state."""

    matrix: Floats  # A copy of Ψ, which the elimination overwrites.
    mass: Floats  # The initial distribution, which the elimination moves to the roots.
    weights: Floats  # The unnormalized stationary distribution of one closed class.
    roots: Ints  # The first state of each closed class.


def compute_long_run_distribution(transitions: Floats, initial_distribution: Floats, sizes: Ints) -> Floats:
    """Return the long-run frequency of each boundary (n_scenarios, max_size), starting from `initial_distribution`.

    `transitions` and `sizes` are as in `Scenarios`. The method is the state elimination of Grassmann, Taksar and
    Heyman, which is stable because it never subtracts. It is extended to chains with several closed classes, as at
    λ = 1: each class keeps one state, its root, which accumulates the probability of absorption in that class.
    """
    max_size = initial_distribution.shape[1]
    workspace = _EliminationWorkspace(
        matrix=np.empty((max_size, max_size)),
        mass=np.empty(max_size),
        weights=np.empty(max_size),
        roots=np.empty(max_size, np.int64),
    )
    distribution = np.zeros(initial_distribution.shape)
    _fill_long_run_distribution(transitions, initial_distribution, sizes, workspace, distribution)
    return distribution


@compile_kernel(_nrt=False)
def _fill_long_run_distribution(
    transitions: Floats,
    initial_distribution: Floats,
    sizes: Ints,
    workspace: _EliminationWorkspace,
    distribution: Floats,
) -> None:
    """Add the result of `compute_long_run_distribution` to `distribution`, which must be zero on entry."""
    matrix, mass, weights, roots = workspace
    for scenario in range(len(sizes)):
        size = sizes[scenario]
        for source in range(size):
            mass[source] = initial_distribution[scenario, source]
            for target in range(size):
                matrix[source, target] = transitions[scenario, source, target]
        root_count = _eliminate_states(matrix, mass, size, roots)
        for root_index in range(root_count):
            # Back substitution gives the stationary distribution of the root's class.
            root = roots[root_index]
            weights[root] = 1.0
            total_weight = 1.0
            for state in range(root + 1, size):
                weights[state] = 0.0
                for source in range(root, state):
                    weights[state] += weights[source] * matrix[source, state]
                total_weight += weights[state]
            for state in range(root, size):
                distribution[scenario, state] += mass[root] * weights[state] / total_weight


@compile_kernel(inline="always")
def _eliminate_states(matrix: Floats, mass: Floats, size: int, roots: Ints) -> int:
    """Eliminate the states of `matrix` from the last to the first, fill `roots`, and return the number of roots.

    Afterwards `matrix[source, state]`, for source < state, is the expected number of visits to `state` for each visit
    to `source`, and `mass[root]` is the probability of absorption in that root's class.
    """
    root_count = 0
    for state in range(size - 1, -1, -1):
        exit_probability = 0.0
        for target in range(state):
            exit_probability += matrix[state, target]
        for root_index in range(root_count):
            exit_probability += matrix[state, roots[root_index]]
        if exit_probability == 0:
            roots[root_count] = state
            root_count += 1
            continue
        for source in range(state):
            visit_count = matrix[source, state] / exit_probability
            matrix[source, state] = visit_count
            for target in range(state):
                matrix[source, target] += visit_count * matrix[state, target]
            for root_index in range(root_count):
                root = roots[root_index]
                matrix[source, root] += visit_count * matrix[state, root]
            mass[source] += mass[state] * matrix[state, source] / exit_probability
        for root_index in range(root_count):
            root = roots[root_index]
            mass[root] += mass[state] * matrix[state, root] / exit_probability
    return root_count
