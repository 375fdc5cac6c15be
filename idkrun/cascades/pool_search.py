"""Search for the pool that minimizes the long-run response time of `opt`, with total cost within a deadline.

A superset of a pool is never worse: it offers more cascades and distinguishes more boundaries. Only maximal pools,
which have no slack for another classifier, therefore need to be compared.

In the kernels for one scenario, `costs` and `member_mask` have shape (size,), and the last classifier is always a
member. `cumulative_pairs[b, j]` is the long-run fraction of inputs whose previous boundary is below b and whose own
boundary is at least j.
"""

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.jit import compile_kernel

MAX_EXHAUSTIVE_SIZE = 14  # Up to this many classifiers, every maximal pool is evaluated.
_MAX_LOCAL_SEARCH_STEPS = 3e8  # With more classifiers, the local search stops after about this many Equation 2 terms.
# The stride is prime, so every classifier is visited, and a truncated search still samples the whole range.
_CANDIDATE_STRIDE = 7919
# Pools often tie. Rounding error differs between processors, so it must not break the tie.
_IMPROVEMENT_FACTOR = 1 - 1e-9


@compile_kernel
def improve_pools(costs: Floats, sizes: Ints, pair_frequencies: Floats, time_limit: float, member_masks: Bools) -> None:
    """Replace each row of `member_masks` (n_scenarios, max_size) by a pool that is at least as good.

    The total cost of each pool must be within `time_limit` on entry, and remains so. The other arrays are as in
    `Scenarios`.
    """
    max_size = costs.shape[1]
    cumulative_pairs = np.zeros((max_size + 1, max_size + 1))
    for scenario in range(len(sizes)):
        size = sizes[scenario]
        for previous_boundary in range(size):
            tail_sum = 0.0
            for boundary in range(size - 1, -1, -1):
                tail_sum += pair_frequencies[scenario, previous_boundary, boundary]
                cumulative_pairs[previous_boundary + 1, boundary] = (
                    cumulative_pairs[previous_boundary, boundary] + tail_sum
                )
        scenario_costs = costs[scenario, :size]
        member_mask = member_masks[scenario, :size]

        if size > MAX_EXHAUSTIVE_SIZE and _sum_member_costs(scenario_costs, np.ones(size, np.bool_)) > time_limit:
            _run_local_search(scenario_costs, cumulative_pairs, time_limit, member_mask)
        # Make the pool maximal: add each classifier, and keep it if the total cost stays within the limit.
        for classifier in range(size):
            if not member_mask[classifier]:
                member_mask[classifier] = True
                member_mask[classifier] = _sum_member_costs(scenario_costs, member_mask) <= time_limit
        if size <= MAX_EXHAUSTIVE_SIZE and _count_members(member_mask) < size:
            _run_exhaustive_search(scenario_costs, cumulative_pairs, time_limit, member_mask)


@compile_kernel
def _sum_member_costs(costs: Floats, member_mask: Bools) -> float:
    total_cost = 0.0
    for classifier in range(len(member_mask)):
        total_cost += costs[classifier] if member_mask[classifier] else 0.0
    return total_cost


@compile_kernel
def _count_members(member_mask: Bools) -> int:
    member_count = 0
    for is_member in member_mask:
        if is_member:
            member_count += 1
    return member_count


@compile_kernel
def _copy_mask(source: Bools, target: Bools) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@compile_kernel
def _compute_pool_time(costs: Floats, cumulative_pairs: Floats, member_mask: Bools) -> float:
    """Return the long-run response time of `opt` on a pool, by solving Equation 2 after each of its boundaries."""
    members = np.empty(len(member_mask), np.int64)
    member_count = 0
    for classifier in range(len(member_mask)):
        members[member_count] = classifier
        member_count += member_mask[classifier]  # Branch-free, because the masks of a search are unpredictable.

    min_times = np.empty(len(member_mask))  # The f_i of Equation 2, weighted by the previous boundary's frequency.
    total_time = 0.0
    low = 0
    for high in members[:member_count]:
        # The previous boundaries from `low` to `high` of the collection are one boundary of the pool.
        boundary_frequency = cumulative_pairs[high + 1, 0] - cumulative_pairs[low, 0]
        for i in range(member_count):
            min_times[i] = boundary_frequency * costs[members[i]]
        for h in range(member_count - 1):
            idk_frequency = cumulative_pairs[high + 1, members[h] + 1] - cumulative_pairs[low, members[h] + 1]
            for i in range(h + 1, member_count):
                min_times[i] = min(min_times[i], min_times[h] + idk_frequency * costs[members[i]])
        total_time += min_times[member_count - 1]
        low = high + 1
    return total_time


@compile_kernel
def _run_exhaustive_search(costs: Floats, cumulative_pairs: Floats, time_limit: float, member_mask: Bools) -> None:
    """Evaluate every maximal pool within `time_limit`, and overwrite `member_mask` if one is better."""
    optional_count = len(member_mask) - 1
    best_time = _compute_pool_time(costs, cumulative_pairs, member_mask)
    candidate_mask = np.ones(len(member_mask), np.bool_)
    for member_bits in range(1 << optional_count):
        min_excluded_cost = np.inf
        for classifier in range(optional_count):
            candidate_mask[classifier] = (member_bits >> classifier) & 1
            if not candidate_mask[classifier] and costs[classifier] < min_excluded_cost:
                min_excluded_cost = costs[classifier]
        total_cost = _sum_member_costs(costs, candidate_mask)
        if total_cost > time_limit or total_cost + min_excluded_cost < time_limit:
            continue  # The pool is infeasible, or is not maximal.
        candidate_time = _compute_pool_time(costs, cumulative_pairs, candidate_mask)
        if candidate_time < best_time * _IMPROVEMENT_FACTOR:
            best_time = candidate_time
            _copy_mask(candidate_mask, member_mask)


@compile_kernel
def _run_local_search(costs: Floats, cumulative_pairs: Floats, time_limit: float, member_mask: Bools) -> None:
    """Improve `member_mask` in place by hill climbing, until no move helps or the step limit is reached.

    A move adds one classifier, and then removes members greedily until the pool is within `time_limit`.
    """
    size = len(member_mask)
    best_time = _compute_pool_time(costs, cumulative_pairs, member_mask)
    candidate_mask = np.empty(size, np.bool_)
    step_count = 0.0
    iteration = 0
    iterations_without_improvement = 0
    while iterations_without_improvement < size and step_count < _MAX_LOCAL_SEARCH_STEPS:
        added_classifier = iteration * _CANDIDATE_STRIDE % size
        iteration += 1
        iterations_without_improvement += 1
        if member_mask[added_classifier] or costs[added_classifier] + costs[-1] > time_limit:
            continue
        _copy_mask(member_mask, candidate_mask)
        candidate_mask[added_classifier] = True
        candidate_time = _compute_pool_time(costs, cumulative_pairs, candidate_mask)
        member_count = _count_members(candidate_mask)
        step_count += member_count**3 / 2
        while candidate_time < best_time and _sum_member_costs(costs, candidate_mask) > time_limit:
            candidate_time = _remove_member(costs, cumulative_pairs, time_limit, candidate_mask, added_classifier)
            step_count += member_count**4 / 2
        if candidate_time < best_time * _IMPROVEMENT_FACTOR:
            best_time = candidate_time
            iterations_without_improvement = 0
            _copy_mask(candidate_mask, member_mask)


@compile_kernel
def _remove_member(
    costs: Floats, cumulative_pairs: Floats, time_limit: float, member_mask: Bools, protected_classifier: int
) -> float:
    """Remove the member that adds the least response time per unit of excess cost removed, and return the new time.

    `protected_classifier` is removed only if no other member can be. The returned time is then infinite.
    """
    initial_time = _compute_pool_time(costs, cumulative_pairs, member_mask)
    excess_cost = _sum_member_costs(costs, member_mask) - time_limit
    min_loss_rate = np.inf
    removed_classifier = protected_classifier
    resulting_time = np.inf
    for classifier in range(len(member_mask) - 1):
        if member_mask[classifier] and classifier != protected_classifier and costs[classifier] > 0:
            member_mask[classifier] = False
            candidate_time = _compute_pool_time(costs, cumulative_pairs, member_mask)
            member_mask[classifier] = True
            loss_rate = (candidate_time - initial_time) / min(costs[classifier], excess_cost)
            if loss_rate < min_loss_rate:
                min_loss_rate = loss_rate
                removed_classifier = classifier
                resulting_time = candidate_time
    member_mask[removed_classifier] = False
    return resulting_time
