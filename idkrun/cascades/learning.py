"""The `learned` policies: `opt` for the maximum-likelihood estimate of Ψ from the stream so far."""

from collections.abc import Iterator

import numpy as np

from idkrun.arrays import Floats
from idkrun.cascades.estimation import fit_transitions
from idkrun.cascades.optbuild import build_optimal_cascades
from idkrun.cascades.policy_evaluation import MAX_EXECUTION_TIME, METRIC_COUNT, SUMMED_METRICS, evaluate_table
from idkrun.cascades.pools import Pool
from idkrun.cascades.simulation import BoundaryStreams

_REPLANNING_FRACTION = 0.5  # The policy replans when new inputs amount to this fraction of its effective sample size.


def _iter_replanning_points(input_count: int, memory: float | None) -> Iterator[int]:
    """Yield the input index at which each plan ends, up to `input_count`.

    The intervals grow geometrically as the estimates converge, until the effective sample size reaches `memory`.
    """
    observed_count = 0
    while observed_count < input_count:
        effective_sample_size = min(observed_count, memory) if memory else observed_count
        interval = max(1, int(_REPLANNING_FRACTION * effective_sample_size))
        observed_count = min(observed_count + interval, input_count)
        yield observed_count


def estimate_replanning_count(input_count: int, memory: float | None) -> float:
    """Return the approximate number of plans that a learned policy with `memory` makes in `input_count` inputs."""
    geometric_phase_count = np.log(input_count) / np.log1p(_REPLANNING_FRACTION)
    constant_phase_count = input_count / max(1, _REPLANNING_FRACTION * memory) if memory else 0
    return geometric_phase_count + constant_phase_count


def evaluate_learned_policy(
    pool: Pool, streams: BoundaryStreams, dependence_model: str, memory: float | None
) -> Floats:
    """Return the metrics (n_scenarios, METRIC_COUNT) of a learned policy, with the times summed over `streams`.

    Estimation needs every boundary, so exploration always identifies it exactly.

    Args:
        pool: The classifiers that the policy may run. Its costs and success probabilities are known, but not its Ψ.
        streams: The streams of boundaries, over the whole collection.
        dependence_model: One of `estimation.DEPENDENCE_MODELS`.
        memory: The time constant of exponential forgetting: an observation from `memory` inputs ago has weight 1/e.
            None disables forgetting.
    """
    scenarios = pool.scenarios
    observed_counts = np.zeros(scenarios.transitions.shape)
    totals = np.zeros((len(scenarios), METRIC_COUNT))
    segment_ends = _iter_replanning_points(streams.input_count, memory)
    for segment_index, collection_counts in enumerate(streams.iter_pair_counts(segment_ends)):
        segment_counts = pool.merge_pair_counts(collection_counts)
        estimated_transitions = fit_transitions(scenarios.success, observed_counts, dependence_model)
        cascade_masks = build_optimal_cascades(scenarios.costs, scenarios.sizes, estimated_transitions)
        metrics = evaluate_table(scenarios, cascade_masks, estimated_transitions, segment_counts, explore_fully=True)
        totals[:, SUMMED_METRICS] += metrics[:, SUMMED_METRICS]
        totals[:, MAX_EXECUTION_TIME] = np.maximum(totals[:, MAX_EXECUTION_TIME], metrics[:, MAX_EXECUTION_TIME])
        if memory:
            segment_length = segment_counts[0].sum()
            observed_counts *= np.exp(-segment_length / memory)
        if segment_index > 0:  # Segment 0 is the first input alone, whose previous boundary is hypothetical.
            observed_counts += segment_counts
    return totals
