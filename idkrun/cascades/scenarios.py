"""Scenarios: collections of contained classifiers, each with the temporal dependence of its stream.

Scenarios are batched, so that one kernel call serves thousands. Arrays are padded to the largest collection.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.cascades.dependence import compute_boundary_probabilities, compute_long_run_distribution

# A transient boundary has long-run frequency 0 but can still occur. This floor keeps its row of Ψ recoverable.
_MIN_BOUNDARY_FREQUENCY = 1e-100


@dataclass(frozen=True)
class Scenarios:
    """A batch of scenarios. Classifiers are sorted weakest first, and the last of each collection is deterministic.

    Attributes:
        costs: The execution times, (n_scenarios, max_size).
        success: The success probabilities, padded with 1, (n_scenarios, max_size).
        sizes: The number of classifiers in each collection, (n_scenarios,).
        transitions: Ψ, indexed by scenario, previous boundary and boundary, (n_scenarios, max_size, max_size).
        known_pair_frequencies: The value of `pair_frequencies`, if it need not be derived from Ψ.
        is_stationary: Whether `boundary_probabilities` is known to be stationary under Ψ, as it is for a single λ.
    """

    costs: Floats
    success: Floats
    sizes: Ints
    transitions: Floats
    known_pair_frequencies: Floats | None = None
    is_stationary: bool = False

    def __len__(self) -> int:
        return len(self.sizes)

    def select_scenarios(self, indices: Ints) -> Scenarios:
        """Return the batch of the scenarios at `indices`."""
        return Scenarios(
            costs=self.costs[indices],
            success=self.success[indices],
            sizes=self.sizes[indices],
            transitions=self.transitions[indices],
            known_pair_frequencies=self.pair_frequencies[indices],
        )

    @property
    def max_size(self) -> int:
        """The number of classifiers to which the arrays are padded."""
        return self.costs.shape[1]

    @cached_property
    def classifier_mask(self) -> Bools:
        """Whether each entry is a classifier and not padding, (n_scenarios, max_size)."""
        return np.arange(self.max_size) < self.sizes[:, None]

    @cached_property
    def boundary_probabilities(self) -> Floats:
        """The distribution of the boundary of an independent input, such as the first, (n_scenarios, max_size)."""
        return compute_boundary_probabilities(self.success)

    @cached_property
    def pair_frequencies(self) -> Floats:
        """The long-run joint distribution of consecutive boundaries, indexed like `transitions`."""
        if self.known_pair_frequencies is not None:
            return self.known_pair_frequencies
        if self.is_stationary:
            frequencies = self.boundary_probabilities
        else:
            frequencies = compute_long_run_distribution(self.transitions, self.boundary_probabilities, self.sizes)
        return np.einsum("sb,sbj->sbj", np.maximum(frequencies, _MIN_BOUNDARY_FREQUENCY), self.transitions)
