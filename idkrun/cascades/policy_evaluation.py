"""The expected cost of a tabular policy: its response time, and the exploration that follows (Algorithm 3, line 8).

After a success, the boundary is in a *gap*: the interval above the last classifier that returned IDK, up to the one
that succeeded. Exploration searches that gap in minimum expected time, given the previous boundary. A *probe* is a
classifier that it runs. The search stops once all remaining boundaries are in one *group*, a run of consecutive
boundaries that have the same next cascade.
"""

from typing import NamedTuple

import numpy as np

from idkrun.arrays import Bools, Floats, Ints
from idkrun.cascades.scenarios import Scenarios
from idkrun.jit import compile_kernel

# The columns of an array of metrics. The execution time is the response time plus the exploration time.
METRIC_COUNT = 3
RESPONSE_TIME, EXECUTION_TIME, MAX_EXECUTION_TIME = range(METRIC_COUNT)
SUMMED_METRICS = slice(RESPONSE_TIME, EXECUTION_TIME + 1)  # These are summed over inputs; the third is a maximum.

NO_PROBE = -1  # Pads a list of probes.
MAX_EXACT_GAP_SIZE = 16  # The exact search takes cubic time, so larger gaps are first split greedily.
_PROBABILITY_FLOOR = 1e-9  # Added for each boundary, so that one with probability 0 is still searched efficiently.


class ExplorationPlan(NamedTuple):
    """The result of `plan_exploration`.

    Attributes:
        metrics: The metrics of the policy, (METRIC_COUNT,).
        probes: The order of exploration after each boundary, padded with `NO_PROBE`, (size, size).
    """

    metrics: Floats
    probes: Ints


class _EvaluationWorkspace(NamedTuple):
    """Scratch buffers for the current scenario and the current group of previous boundaries.

    Attributes:
        group_starts: The first boundary of each boundary's group, which identifies the group.
        boundary_counts: The number of inputs with each boundary.
        cumulative_weights: Entry j is the unnormalized probability, as the policy assumes it, of a boundary below j.
        search_times: Entry [low, high] is the minimum expected time to search that interval.
        first_probes: Entry [low, high] is the first probe of that optimal search.
        interval_ends: For a pending interval that starts at this boundary, its last boundary.
        exploration_times: For a pending interval that starts at this boundary, the time of the probes that lead to it.
            After `_search_gap`, the exploration time of an input with this boundary.
        probes: The order of exploration after each previous boundary, padded with `NO_PROBE`.
    """

    group_starts: Ints
    boundary_counts: Floats
    cumulative_weights: Floats
    search_times: Floats
    first_probes: Ints
    interval_ends: Ints
    exploration_times: Floats
    probes: Ints


def evaluate_table(
    pool: Scenarios, cascade_masks: Bools, assumed_pairs: Floats, pair_counts: Floats, explore_fully: bool = False
) -> Floats:
    """Return the metrics (n_scenarios, METRIC_COUNT) of a tabular policy, with the times summed over `pair_counts`.

    The three arrays have shape (n_scenarios, max_size, max_size).

    Args:
        pool: The classifiers that the policy may run.
        cascade_masks: Entry [scenario, b, i] is whether classifier i is in the cascade after boundary b.
        assumed_pairs: Entry [scenario, b, j] is how often the policy assumes that boundary j follows b. It determines
            the order of exploration.
        pair_counts: Entry [scenario, b, j] is how often boundary j actually follows b.
        explore_fully: Whether exploration identifies the exact boundary, and not only its group.
    """
    workspace = _allocate_workspace(pool.max_size)
    metrics = np.zeros((len(pool), METRIC_COUNT))
    _fill_metrics(pool.costs, pool.sizes, cascade_masks, assumed_pairs, pair_counts, explore_fully, workspace, metrics)
    return metrics


def plan_exploration(pool: Scenarios, cascade_masks: Bools, pair_frequencies: Floats) -> ExplorationPlan:
    """Return the probes that identify the exact boundary, and the resulting metrics, for a `pool` of one scenario.

    `cascade_masks` is as in `evaluate_table`, and `pair_frequencies` serves as both the assumed and the actual pairs.
    """
    workspace = _allocate_workspace(pool.max_size)
    metrics = np.zeros((1, METRIC_COUNT))
    explore_fully = True
    _fill_metrics(
        pool.costs, pool.sizes, cascade_masks, pair_frequencies, pair_frequencies, explore_fully, workspace, metrics
    )
    return ExplorationPlan(metrics[0], workspace.probes)


def _allocate_workspace(max_size: int) -> _EvaluationWorkspace:
    return _EvaluationWorkspace(
        group_starts=np.empty(max_size, np.int64),
        boundary_counts=np.empty(max_size),
        cumulative_weights=np.zeros(max_size + 1),
        search_times=np.empty((max_size, max_size)),
        first_probes=np.empty((max_size, max_size), np.int64),
        interval_ends=np.empty(max_size, np.int64),
        exploration_times=np.empty(max_size),
        probes=np.full((max_size, max_size), NO_PROBE),
    )


@compile_kernel(_nrt=False)
def _fill_metrics(
    costs: Floats,
    sizes: Ints,
    cascade_masks: Bools,
    assumed_pairs: Floats,
    pair_counts: Floats,
    explore_fully: bool,
    workspace: _EvaluationWorkspace,
    metrics: Floats,
) -> None:
    """Write the result of `evaluate_table` into `metrics`, which must be zero on entry."""
    for scenario in range(len(sizes)):
        size = sizes[scenario]
        _find_groups(cascade_masks[scenario], size, explore_fully, workspace.group_starts)
        for previous_boundary in range(size):
            if workspace.group_starts[previous_boundary] != previous_boundary:
                continue  # A group is evaluated once, at its first boundary.
            input_count = _aggregate_group(
                assumed_pairs[scenario], pair_counts[scenario], size, previous_boundary, workspace
            )
            if input_count > 0:
                cascade_mask = cascade_masks[scenario, previous_boundary]
                probes = workspace.probes[previous_boundary]
                _accumulate_cascade_metrics(costs[scenario], cascade_mask, size, workspace, probes, metrics[scenario])


@compile_kernel(inline="always")
def _find_groups(cascade_masks: Bools, size: int, explore_fully: bool, group_starts: Ints) -> None:
    """Fill `group_starts` from one scenario's `cascade_masks`. With `explore_fully`, each boundary is its own group."""
    group_starts[0] = 0
    for boundary in range(1, size):
        is_new_group = explore_fully
        for classifier in range(size):
            is_new_group |= cascade_masks[boundary, classifier] != cascade_masks[boundary - 1, classifier]
        group_starts[boundary] = boundary if is_new_group else group_starts[boundary - 1]


@compile_kernel(inline="always")
def _aggregate_group(
    assumed_pairs: Floats, pair_counts: Floats, size: int, group_start: int, workspace: _EvaluationWorkspace
) -> float:
    """Set `boundary_counts` and `cumulative_weights` for the inputs after a group, and return their number."""
    weights = workspace.cumulative_weights[1:]  # This view holds each boundary's weight until the last loop sums them.
    for boundary in range(size):
        weights[boundary] = assumed_pairs[group_start, boundary]
        workspace.boundary_counts[boundary] = pair_counts[group_start, boundary]
    for previous_boundary in range(group_start + 1, size):
        if workspace.group_starts[previous_boundary] != group_start:
            break
        for boundary in range(size):
            weights[boundary] += assumed_pairs[previous_boundary, boundary]
            workspace.boundary_counts[boundary] += pair_counts[previous_boundary, boundary]

    total_weight = 0.0
    input_count = 0.0
    for boundary in range(size):
        total_weight += weights[boundary]
        input_count += workspace.boundary_counts[boundary]
    cumulative_weight = 0.0
    for boundary in range(size):
        cumulative_weight = weights[boundary] + (cumulative_weight + _PROBABILITY_FLOOR * total_weight)
        weights[boundary] = cumulative_weight
    return input_count


@compile_kernel(inline="always")
def _accumulate_cascade_metrics(
    costs: Floats, cascade_mask: Bools, size: int, workspace: _EvaluationWorkspace, probes: Ints, metrics: Floats
) -> None:
    """Add to `metrics` (METRIC_COUNT,) the inputs in `boundary_counts` under `cascade_mask`, and fill `probes`.

    Each classifier of the cascade is the first to succeed for the gap of boundaries that ends with it.
    """
    total_response_time = metrics[RESPONSE_TIME]
    total_execution_time = metrics[EXECUTION_TIME]
    max_execution_time = metrics[MAX_EXECUTION_TIME]
    low = 0
    response_time = 0.0
    probe_count = 0
    for high in range(size):
        if not cascade_mask[high]:
            continue
        response_time += costs[high]
        needs_exploration = workspace.group_starts[low] != workspace.group_starts[high]
        if needs_exploration:
            probe_count = _search_gap(costs, low, high, workspace, probes, probe_count)
        for boundary in range(low, high + 1):
            input_count = workspace.boundary_counts[boundary]
            exploration_time = workspace.exploration_times[boundary] if needs_exploration else 0.0
            execution_time = response_time + exploration_time
            total_response_time += input_count * response_time
            total_execution_time += input_count * execution_time
            max_execution_time = max(max_execution_time, execution_time if input_count > 0 else 0.0)
        low = high + 1
    metrics[RESPONSE_TIME] = total_response_time
    metrics[EXECUTION_TIME] = total_execution_time
    metrics[MAX_EXECUTION_TIME] = max_execution_time


@compile_kernel(inline="always")
def _search_gap(
    costs: Floats, gap_start: int, gap_end: int, workspace: _EvaluationWorkspace, probes: Ints, probe_count: int
) -> int:
    """Split the gap from `gap_start` to `gap_end`, leftmost interval first, until each interval is within one group.

    Set `exploration_times` for each boundary of the gap, append to `probes[:probe_count]`, and return the new count.
    """
    low = gap_start
    workspace.interval_ends[low] = gap_end
    workspace.exploration_times[low] = 0.0
    solved_end = -1  # `first_probes` is valid for the pending intervals that end at or before this boundary.
    while low <= gap_end:
        high = workspace.interval_ends[low]
        if workspace.group_starts[low] == workspace.group_starts[high]:
            for boundary in range(low + 1, high + 1):
                workspace.exploration_times[boundary] = workspace.exploration_times[low]
            low = high + 1
            continue
        if high > solved_end and high - low < MAX_EXACT_GAP_SIZE:
            _solve_search_trees(costs, low, high, workspace)
            solved_end = high
        is_solved = high <= solved_end
        probe = workspace.first_probes[low, high] if is_solved else _select_greedy_probe(costs, low, high, workspace)
        probes[probe_count] = probe
        probe_count += 1

        # A success leaves the boundaries up to the probe, and IDK leaves those above it.
        workspace.interval_ends[low] = probe
        workspace.interval_ends[probe + 1] = high
        exploration_time = workspace.exploration_times[low] + costs[probe]
        workspace.exploration_times[low] = exploration_time
        workspace.exploration_times[probe + 1] = exploration_time
    return probe_count


@compile_kernel(inline="always")
def _solve_search_trees(costs: Floats, low: int, high: int, workspace: _EvaluationWorkspace) -> None:
    """Fill `search_times` and `first_probes` for every interval within `low` to `high`.

    This is the dynamic program for an optimal binary search tree.
    """
    for start in range(high, low - 1, -1):
        for end in range(start, high + 1):
            min_time = 0.0
            best_probe = start
            if workspace.group_starts[start] != workspace.group_starts[end]:
                min_time = np.inf
                interval_weight = workspace.cumulative_weights[end + 1] - workspace.cumulative_weights[start]
                for probe in range(start, end):
                    time_after_success = workspace.search_times[start, probe]
                    time_after_idk = workspace.search_times[probe + 1, end]
                    search_time = interval_weight * costs[probe] + time_after_success + time_after_idk
                    best_probe = probe if search_time < min_time else best_probe
                    min_time = min(search_time, min_time)
            workspace.search_times[start, end] = min_time
            workspace.first_probes[start, end] = best_probe


@compile_kernel(inline="always")
def _select_greedy_probe(costs: Floats, low: int, high: int, workspace: _EvaluationWorkspace) -> int:
    """Return the probe for the interval from `low` to `high` whose outcome has the highest variance per unit cost."""
    best_score = -1.0
    best_probe = low
    for probe in range(low, high):
        success_weight = workspace.cumulative_weights[probe + 1] - workspace.cumulative_weights[low]
        idk_weight = workspace.cumulative_weights[high + 1] - workspace.cumulative_weights[probe + 1]
        score = success_weight * idk_weight / costs[probe]
        if score > best_score:
            best_score = score
            best_probe = probe
    return best_probe
