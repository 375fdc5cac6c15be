"""Pools: the subset of a collection that a policy may run. Boundaries are then defined over the pool.

If the total cost of a pool meets a deadline, so does the execution time of every input, exploration included
(Section 5).
"""

from dataclasses import dataclass

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.cascades.deadline import build_deadline_cascades, compute_time_limit
from idkrun.cascades.optbuild import build_optimal_cascades
from idkrun.cascades.pool_search import improve_pools
from idkrun.cascades.scenarios import Scenarios
from idkrun.jit import compile_kernel

_NO_BOUNDARY = -1  # Pads `Pool.boundary_map`.


@dataclass(frozen=True)
class Pool:
    """A subset of the classifiers of each scenario.

    Attributes:
        scenarios: The subsets, as scenarios in their own right.
        boundary_map: The pool's boundary for each boundary of the whole collection, (n_scenarios, max_size). It is
            None if the pool is the whole collection.
    """

    scenarios: Scenarios
    boundary_map: Ints | None = None

    def merge_pair_counts(self, pair_counts: Floats) -> Floats:
        """Convert `pair_counts` (n_scenarios, max_size, max_size) from the collection's boundaries to the pool's."""
        if self.boundary_map is None:
            return pair_counts
        return _merge_pairs(pair_counts, self.boundary_map, self.scenarios.max_size)

    def map_boundaries(self, boundaries: Ints) -> Ints:
        """Convert the streams `boundaries` (n_scenarios, n_inputs) from the collection's boundaries to the pool's."""
        if self.boundary_map is None:
            return boundaries
        return np.take_along_axis(self.boundary_map.astype(boundaries.dtype), boundaries, axis=1)


def restrict_to_pool(collection: Scenarios, member_masks: Bools) -> Pool:
    """Return the pool of the classifiers of `collection` in `member_masks` (n_scenarios, max_size).

    Its Ψ holds the long-run transition frequencies between its own boundaries.
    """
    pool_sizes = np.count_nonzero(member_masks, axis=1)
    max_pool_size = int(pool_sizes.max())
    # A boundary maps to the weakest member that is at least as strong.
    weaker_member_counts = np.cumsum(member_masks, axis=1) - member_masks
    boundary_map = np.minimum(weaker_member_counts, pool_sizes[:, None] - 1)
    boundary_map[~collection.classifier_mask] = _NO_BOUNDARY

    classifier_mask = np.arange(max_pool_size) < pool_sizes[:, None]
    costs = np.zeros(classifier_mask.shape)
    costs[classifier_mask] = collection.costs[member_masks]
    success = np.ones(classifier_mask.shape)
    success[classifier_mask] = collection.success[member_masks]

    pair_frequencies = _merge_pairs(collection.pair_frequencies, boundary_map, max_pool_size)
    row_totals = np.where(classifier_mask, np.einsum("sbj->sb", pair_frequencies), 1.0)
    transitions = pair_frequencies / row_totals[:, :, None]
    return Pool(Scenarios(costs, success, pool_sizes, transitions, pair_frequencies), boundary_map)


def select_static_pool(scenarios: Scenarios, deadline: float | None) -> Bools:
    """Return the mask (n_scenarios, max_size) of the static cascade that meets `deadline`: the paper's pool."""
    if deadline is not None:
        return build_deadline_cascades(scenarios.costs, scenarios.success, scenarios.sizes, deadline)
    independent_distributions = scenarios.boundary_probabilities[:, None, :].copy()
    return build_optimal_cascades(scenarios.costs, scenarios.sizes, independent_distributions)[:, 0]


def select_best_pool(scenarios: Scenarios, static_masks: Bools, deadline: float) -> Bools:
    """Return the mask (n_scenarios, max_size) of the best pool within `deadline` for the dependence of `scenarios`.

    The search starts from `static_masks`, so the result is never worse than the static cascade.
    """
    member_masks = static_masks.copy()
    time_limit = compute_time_limit(scenarios.costs, deadline)
    improve_pools(scenarios.costs, scenarios.sizes, scenarios.pair_frequencies, time_limit, member_masks)
    return member_masks


def _merge_pairs(pairs: Floats, boundary_map: Ints, max_pool_size: int) -> Floats:
    """Return the sums of `pairs` under `boundary_map`, with shape (n_scenarios, max_pool_size, max_pool_size)."""
    merged_pairs = np.zeros((len(pairs), max_pool_size, max_pool_size))
    _accumulate_pairs(pairs, boundary_map, merged_pairs)
    return merged_pairs


@compile_kernel(_nrt=False)
def _accumulate_pairs(pairs: Floats, boundary_map: Ints, merged_pairs: Floats) -> None:
    for scenario in range(len(pairs)):
        size = 0
        for boundary in range(boundary_map.shape[1]):
            if boundary_map[scenario, boundary] != _NO_BOUNDARY:
                size += 1
        for boundary in range(size):
            column = boundary_map[scenario, boundary]
            for previous_boundary in range(size):
                row = boundary_map[scenario, previous_boundary]
                merged_pairs[scenario, row, column] += pairs[scenario, previous_boundary, boundary]
