"""Exact synthesis of the optimal cascade whose worst-case time meets a deadline, for real-valued costs.

This is a resource-constrained shortest path problem. The dynamic program that the paper cites takes Θ(n²D) time and
needs integer costs. Here a labeling algorithm extends suffixes of cascades backwards from the last classifier. It
discards a suffix if another with the same first classifier dominates it in both worst-case and expected time, or if a
Lagrangian lower bound shows that it cannot improve on the best cascade so far. The bounds come from Equation 2 with a
Lagrange multiplier on the worst-case time.

Inside the kernels, index 0 is the paper's dummy classifier K_0, so classifier i has index i + 1.
"""

from heapq import heapify, heappop

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.errors import InputError
from idkrun.jit import compile_kernel

_MAX_STEPS = 1e9  # A few seconds. Hundreds of classifiers usually take milliseconds.
_STEPS_PER_CANDIDATE = 400  # The work of bounding and sorting a candidate suffix, relative to visiting one.
_MAX_COST_DECIMALS = 9  # Costs with at most this many decimals are treated as exact decimal numbers.
_SUM_TOLERANCE = 1e-14  # Relative rounding error of a sum of costs.
_TIE_TOLERANCE = 1e-13  # Expected times within this relative distance differ only by rounding error.
_MAX_MULTIPLIER_ITERATIONS = 12

# The Lagrange multipliers in use, as multiples of the one that gives the tightest bound on the whole problem. A suffix
# that leaves more or less slack than that multiplier implies is bounded more tightly by another.
_LOG_MULTIPLIER_SCALES = [sign * 0.05 * 1.6**power for power in range(12) for sign in (1, -1)]
_MULTIPLIER_SCALES = np.array([1.0, 0.0, *np.exp(_LOG_MULTIPLIER_SCALES)])

# Row i of `prefixes` describes the cascade that ends with classifier i and is optimal for one multiplier.
_PREFIX_FIELD_COUNT = 3
_EXPECTED_TIME, _WORST_CASE, _PREDECESSOR = range(_PREFIX_FIELD_COUNT)

# A suffix is (worst-case time, expected time after its first classifier, its first classifier, index of the remaining
# suffix). It is a plain tuple so that numba's heap orders suffixes by worst-case time and then by expected time.
type Suffix = tuple[float, float, int, int]
_NO_SUFFIX = -1


def compute_time_limit(costs: Floats, deadline: float) -> float:
    """Return `deadline` plus a rounding tolerance, for comparison with sums of `costs`.

    Decimal costs of 0.1 and 0.2 must meet a deadline of 0.3, although their floating-point sum exceeds it.
    """
    with np.errstate(over="ignore"):
        has_decimal_costs = np.array_equal(np.round(costs, _MAX_COST_DECIMALS), costs)
    half_last_decimal = 0.5 * 10.0**-_MAX_COST_DECIMALS
    tolerance = min(deadline * _SUM_TOLERANCE, half_last_decimal) if has_decimal_costs else 0.0
    return deadline + tolerance


def build_deadline_cascades(costs: Floats, success: Floats, sizes: Ints, deadline: float) -> Bools:
    """Return the mask (n_scenarios, max_size) of each scenario's optimal cascade that meets `deadline`.

    `costs`, `success` and `sizes` are as in `Scenarios`. The last classifier of each scenario must meet `deadline`
    by itself.
    """
    cascade_masks = np.zeros(costs.shape, np.bool_)
    is_solved = _solve_scenarios(costs, success, sizes, compute_time_limit(costs, deadline), cascade_masks)
    if not is_solved:
        raise InputError(
            f"deadline={deadline:g}: the search exceeded its step limit, because too many cascades are nearly "
            "optimal. Round the costs to fewer digits, or use fewer classifiers."
        )
    return cascade_masks


@compile_kernel
def _solve_scenarios(costs: Floats, success: Floats, sizes: Ints, time_limit: float, cascade_masks: Bools) -> bool:
    """Fill `cascade_masks` (n_scenarios, max_size). Return False if a search exceeds `_MAX_STEPS`."""
    for scenario in range(len(sizes)):
        padded_costs = np.zeros(sizes[scenario] + 1)
        idk_probabilities = np.ones(sizes[scenario] + 1)
        for i in range(sizes[scenario]):
            padded_costs[i + 1] = costs[scenario, i]
            idk_probabilities[i + 1] = 1.0 - success[scenario, i]
        if not _search_suffixes(padded_costs, idk_probabilities, time_limit, cascade_masks[scenario]):
            return False
    return True


@compile_kernel
def _solve_relaxation(costs: Floats, idk_probabilities: Floats, multiplier: float, prefixes: Floats) -> None:
    """Solve Equation 2 with `multiplier` times the worst-case time added, and fill `prefixes` (size + 1, 3)."""
    lagrangian_costs = np.zeros(len(costs))
    prefixes[0, _EXPECTED_TIME] = 0.0
    prefixes[0, _WORST_CASE] = 0.0
    for i in range(1, len(costs)):
        min_cost = np.inf
        predecessor = 0
        for h in range(i):
            candidate_cost = lagrangian_costs[h] + idk_probabilities[h] * costs[i]
            if candidate_cost < min_cost:
                min_cost = candidate_cost
                predecessor = h
        lagrangian_costs[i] = min_cost + multiplier * costs[i]
        prefixes[i, _EXPECTED_TIME] = prefixes[predecessor, _EXPECTED_TIME] + idk_probabilities[predecessor] * costs[i]
        prefixes[i, _WORST_CASE] = prefixes[predecessor, _WORST_CASE] + costs[i]
        prefixes[i, _PREDECESSOR] = predecessor


@compile_kernel
def _find_lagrange_multiplier(costs: Floats, idk_probabilities: Floats, time_limit: float, prefixes: Floats) -> float:
    """Return the multiplier at which a cascade that meets `time_limit` ties with one that does not.

    On entry `prefixes` must hold the solution for multiplier 0, which is infeasible. It is overwritten.
    """
    infeasible_time = prefixes[-1, _EXPECTED_TIME]
    infeasible_worst_case = prefixes[-1, _WORST_CASE]
    # The deterministic classifier alone is feasible.
    feasible_time = costs[-1]
    feasible_worst_case = costs[-1]
    multiplier = 0.0
    for _ in range(_MAX_MULTIPLIER_ITERATIONS):
        multiplier = max((feasible_time - infeasible_time) / (infeasible_worst_case - feasible_worst_case), 0.0)
        _solve_relaxation(costs, idk_probabilities, multiplier, prefixes)
        expected_time = prefixes[-1, _EXPECTED_TIME]
        worst_case = prefixes[-1, _WORST_CASE]
        if not feasible_worst_case < worst_case < infeasible_worst_case:
            break
        if worst_case > time_limit:
            infeasible_time = expected_time
            infeasible_worst_case = worst_case
        else:
            feasible_time = expected_time
            feasible_worst_case = worst_case
    return multiplier


@compile_kernel
def _join_cascade(
    costs: Floats, prefixes: Floats, prefix_end: int, suffixes: list[Suffix], suffix_index: int, cascade_mask: Bools
) -> float:
    """Set `cascade_mask` to the prefix that ends at `prefix_end` followed by `suffixes[suffix_index]`.

    Return the worst-case time of that cascade.
    """
    for i in range(len(cascade_mask)):
        cascade_mask[i] = False
    worst_case = prefixes[prefix_end, _WORST_CASE]
    classifier = prefix_end
    while classifier > 0:
        cascade_mask[classifier - 1] = True
        classifier = int(prefixes[classifier, _PREDECESSOR])
    while suffix_index != _NO_SUFFIX:
        _, _, classifier, suffix_index = suffixes[suffix_index]
        cascade_mask[classifier - 1] = True
        worst_case += costs[classifier]
    return worst_case


@compile_kernel
def _append_pareto_front(candidates: list[Suffix], suffixes: list[Suffix]) -> None:
    """Move to `suffixes` the `candidates` that are Pareto-optimal in worst-case time and expected time."""
    heapify(candidates)
    min_expected_time = np.inf
    while len(candidates) > 0:
        candidate = heappop(candidates)
        expected_time = candidate[1]
        if expected_time < min_expected_time:
            min_expected_time = expected_time
            suffixes.append(candidate)


@compile_kernel
def _search_suffixes(costs: Floats, idk_probabilities: Floats, time_limit: float, cascade_mask: Bools) -> bool:
    """Write the optimal cascade within `time_limit` into `cascade_mask`. Return False if it exceeds `_MAX_STEPS`.

    `costs` and `idk_probabilities` have shape (size + 1,), and `cascade_mask` has shape (size,).
    """
    last = len(costs) - 1
    prefixes = np.empty((len(_MULTIPLIER_SCALES), last + 1, _PREFIX_FIELD_COUNT))
    suffixes = [(costs[last], 0.0, last, _NO_SUFFIX)]
    _solve_relaxation(costs, idk_probabilities, np.float64(0), prefixes[0])
    if _join_cascade(costs, prefixes[0], last, suffixes, _NO_SUFFIX, cascade_mask) <= time_limit:
        return True  # The unconstrained optimum meets the deadline.

    multiplier = _find_lagrange_multiplier(costs, idk_probabilities, time_limit, prefixes[0])
    for scale_index in range(len(_MULTIPLIER_SCALES)):
        _solve_relaxation(costs, idk_probabilities, multiplier * _MULTIPLIER_SCALES[scale_index], prefixes[scale_index])

    # The first incumbent is the deterministic classifier alone.
    best_time = costs[last]
    for i in range(len(cascade_mask)):
        cascade_mask[i] = i == last - 1
    scratch_mask = np.empty(last, np.bool_)
    # Suffixes sum their costs in reverse order, which rounds differently.
    relaxed_limit = time_limit * (1 + _SUM_TOLERANCE)
    step_count = 0
    for i in range(last - 1, 0, -1):
        candidates = []
        for suffix_index in range(len(suffixes)):
            suffix_worst_case, suffix_time, suffix_start, _ = suffixes[suffix_index]
            suffix_time += idk_probabilities[i] * costs[suffix_start]
            if suffix_worst_case + costs[i] > relaxed_limit:
                continue
            for scale_index in range(len(_MULTIPLIER_SCALES)):
                total_time = prefixes[scale_index, i, _EXPECTED_TIME] + suffix_time
                slack = relaxed_limit - prefixes[scale_index, i, _WORST_CASE] - suffix_worst_case
                lower_bound = total_time - multiplier * _MULTIPLIER_SCALES[scale_index] * slack
                if lower_bound >= best_time * (1 - _TIE_TOLERANCE):
                    break
                if total_time < best_time and slack >= 0:
                    worst_case = _join_cascade(costs, prefixes[scale_index], i, suffixes, suffix_index, scratch_mask)
                    if worst_case <= time_limit:
                        best_time = total_time
                        _join_cascade(costs, prefixes[scale_index], i, suffixes, suffix_index, cascade_mask)
            else:  # No lower bound prunes the extended suffix.
                candidates.append((suffix_worst_case + costs[i], suffix_time, i, suffix_index))
        step_count += len(suffixes) + _STEPS_PER_CANDIDATE * len(candidates)
        _append_pareto_front(candidates, suffixes)
        if step_count > _MAX_STEPS:
            return False
    return True
