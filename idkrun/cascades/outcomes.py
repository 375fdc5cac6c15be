"""Classifiers described by their outcomes on a sample of inputs. They need not be contained."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.cascades.deadline import compute_time_limit
from idkrun.cascades.subsets import NO_CLASSIFIER, encode_failure_sets, find_optimal_orders
from idkrun.errors import InputError

MAX_OUTCOME_CLASSIFIERS = 25  # Each additional classifier doubles the time and the memory.


@dataclass(frozen=True)
class ClassifierOutcomes:
    """A table of which classifiers succeeded on which inputs.

    Attributes:
        costs: The execution times, (n_classifiers,).
        success_mask: Whether each classifier succeeded, (n_rows, n_classifiers). Every row has at least one success.
        counts: The positive number of inputs that each row represents, (n_rows,).
    """

    costs: Floats
    success_mask: Bools
    counts: Floats

    def __post_init__(self) -> None:
        if len(self.costs) > MAX_OUTCOME_CLASSIFIERS:
            raise InputError(
                f"Planning from outcomes supports up to {MAX_OUTCOME_CLASSIFIERS} classifiers, but "
                f"{len(self.costs):,} were given. Remove classifiers that are nearly redundant."
            )

    @cached_property
    def success_rates(self) -> Floats:
        """The fraction of inputs on which each classifier succeeds. It is exactly 1 only for a deterministic one."""
        idk_rates = np.einsum("r,ri->i", self.counts, ~self.success_mask) / self.counts.sum()
        rates_below_one = np.clip(1 - idk_rates, 0.0, np.nextafter(1, 0))
        return np.where(self.success_mask.all(axis=0), 1.0, rates_below_one)

    @cached_property
    def deterministic_index(self) -> int | None:
        """The cheapest classifier that succeeds on every row. Every cascade ends with it, even if no row reaches it."""
        indices = np.flatnonzero(self.success_rates == 1)
        if len(indices) == 0:
            return None
        return int(indices[self.costs[indices].argmin()])

    @cached_property
    def candidate_indices(self) -> Ints:
        """The classifiers that succeed on some row and cost less than the deterministic classifier."""
        return np.flatnonzero((self.costs < self._deterministic_cost) & self.success_mask.any(axis=0))

    @property
    def _deterministic_cost(self) -> float:
        return np.inf if self.deterministic_index is None else self.costs[self.deterministic_index]

    def find_optimal_order(self, deadline: float | None) -> Ints:
        """Return the cascade with the lowest mean response time that meets `deadline`. It is empty if none does."""
        candidates = self.candidate_indices
        search_costs = np.append(self.costs[candidates], self._deterministic_cost)
        failure_sets = encode_failure_sets(self.success_mask[:, candidates])
        set_counts = np.asarray(np.bincount(failure_sets, self.counts, 1 << len(candidates)), np.float64)
        [search_order] = find_optimal_orders(search_costs, set_counts[None], self.compute_time_limit(deadline))

        # Map the indices of the search back. Its last classifier is a placeholder if none is deterministic.
        last_classifier = NO_CLASSIFIER if self.deterministic_index is None else self.deterministic_index
        classifier_by_search_index = np.append(candidates, last_classifier)
        order = classifier_by_search_index[search_order[search_order != NO_CLASSIFIER]]
        return order[order != NO_CLASSIFIER]

    def compute_time_limit(self, deadline: float | None) -> float:
        """Return `deadline` plus its rounding tolerance for these costs, or infinity if it is None."""
        return np.inf if deadline is None else compute_time_limit(self.costs, deadline)

    def compute_mean_time(self, order: Ints) -> float:
        """Return the mean response time of the cascade `order`, weighted by `counts`."""
        total_time = 0.0
        unclassified_mask = np.ones(len(self.counts), np.bool_)
        for classifier in order:
            total_time += self.costs[classifier] * self.counts.sum(where=unclassified_mask)
            unclassified_mask &= ~self.success_mask[:, classifier]
        return float(total_time / self.counts.sum())

    def compute_worst_case(self, order: Ints, deadline: float | None) -> float:
        """Return the sum of the costs in `order`, clamped to `deadline` if it exceeds that only by rounding error."""
        # Sum in the order that the search uses, so that both round identically: by index, deterministic last.
        summation_order = sorted(order, key=lambda classifier: (classifier == self.deterministic_index, classifier))
        worst_case = float(np.cumsum(self.costs[summation_order])[-1])
        if deadline is not None and worst_case <= self.compute_time_limit(deadline):
            return min(worst_case, float(deadline))
        return worst_case
