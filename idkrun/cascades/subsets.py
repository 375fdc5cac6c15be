"""The optimal cascade of classifiers that need not be contained, as a shortest path over their subsets.

The method is from Abdelzaher et al., "Scheduling IDK classifiers with arbitrary dependences to minimize the expected
time to successful classification", Real-Time Systems, 2023. The inputs that reach a classifier depend on the set of
classifiers before it, and not on their order. So does the worst-case time, which makes a deadline a constraint on the
final set alone.

A set is a bit mask with bit i for classifier i. The *failure set* of an input holds the classifiers that return IDK on
it. The last classifier is deterministic: it ends every cascade and is in no set.
"""

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.jit import compile_kernel

NO_CLASSIFIER = -1  # Pads the order of a cascade.
_NO_SUBSET = -1
# A set must improve on its subsets by more than rounding error, so that no cascade has a redundant classifier.
_IMPROVEMENT_FACTOR = 1 - 1e-12


def encode_failure_sets(success_mask: Bools) -> Ints:
    """Return the failure set of each input, from `success_mask` (..., n_classifiers)."""
    classifier_bits = 1 << np.arange(success_mask.shape[-1])
    return np.einsum("...i,i->...", ~success_mask, classifier_bits)


def find_optimal_orders(costs: Floats, set_counts: Floats, time_limit: float = np.inf) -> Ints:
    """Return the cascade with the lowest mean response time for each row of `set_counts`.

    Args:
        costs: The execution times (n_classifiers,). An infinite last cost means that there is no deterministic
            classifier, so the others must together succeed on every input.
        set_counts: The number of inputs with each failure set, (n_rows, 2**k). Only the first k classifiers and the
            deterministic one are used. This array is overwritten.
        time_limit: The maximum sum of the costs of a cascade.

    Returns:
        The classifiers in execution order (n_rows, n_classifiers), padded with `NO_CLASSIFIER`. A row has only padding
        if no cascade meets `time_limit`.
    """
    row_count, subset_count = set_counts.shape
    searched_count = subset_count.bit_length() - 1
    min_times = np.empty(subset_count)
    last_classifiers = np.empty(subset_count, np.int8)
    orders = np.full((row_count, len(costs)), NO_CLASSIFIER)
    _fill_optimal_orders(costs, set_counts, time_limit, searched_count, min_times, last_classifiers, orders)
    return orders


@compile_kernel(_nrt=False)
def _fill_optimal_orders(
    costs: Floats,
    set_counts: Floats,
    time_limit: float,
    searched_count: int,
    min_times: Floats,
    last_classifiers: Ints,
    orders: Ints,
) -> None:
    """Fill `orders` by dynamic programming over the subsets of the first `searched_count` classifiers.

    The scratch buffers `min_times` and `last_classifiers` (2**searched_count,) hold, for each subset, the total time of
    its best order and the classifier that ends that order.
    """
    deterministic_cost = costs[len(costs) - 1]
    reserved_time = deterministic_cost if deterministic_cost < np.inf else 0.0
    for row in range(len(set_counts)):
        unclassified_counts = set_counts[row]
        _sum_over_supersets(unclassified_counts, searched_count)
        best_time = np.inf
        best_subset = _NO_SUBSET
        for subset in range(1 << searched_count):
            subset_time = np.inf if subset else 0.0
            last_classifier = 0
            worst_case = 0.0
            for classifier in range(searched_count):
                if (subset >> classifier) & 1:
                    prefix = subset - (1 << classifier)
                    candidate_time = min_times[prefix] + unclassified_counts[prefix] * costs[classifier]
                    last_classifier = classifier if candidate_time <= subset_time else last_classifier
                    subset_time = min(subset_time, candidate_time)
                    worst_case += costs[classifier]
            min_times[subset] = subset_time
            last_classifiers[subset] = last_classifier

            total_time = subset_time
            if unclassified_counts[subset] > 0:  # The test avoids 0 * inf if no classifier is deterministic.
                total_time += unclassified_counts[subset] * deterministic_cost
            if total_time < best_time * _IMPROVEMENT_FACTOR and worst_case + reserved_time <= time_limit:
                best_time = total_time
                best_subset = subset
        if best_subset != _NO_SUBSET:
            _write_order(best_subset, searched_count, last_classifiers, orders[row])


@compile_kernel(inline="always")
def _sum_over_supersets(counts: Floats, bit_count: int) -> None:
    """Replace each entry of `counts` (2**bit_count,) by the sum over its supersets (the zeta transform).

    The count of inputs with exactly a given failure set becomes the count on which all of that set return IDK.
    """
    for bit_index in range(bit_count):
        bit = 1 << bit_index
        for block_start in range(0, len(counts), 2 * bit):
            for subset in range(block_start, block_start + bit):
                counts[subset] += counts[subset + bit]


@compile_kernel(inline="always")
def _write_order(subset: int, searched_count: int, last_classifiers: Ints, order: Ints) -> None:
    """Write into `order` the best order of `subset`, by backtracking, followed by the deterministic classifier."""
    length = 0
    for classifier in range(searched_count):
        length += (subset >> classifier) & 1
    order[length] = len(order) - 1
    for position in range(length - 1, -1, -1):
        order[position] = last_classifiers[subset]
        subset -= 1 << order[position]
